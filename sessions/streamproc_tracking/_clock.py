"""Stored pickles of a version 1 tracker name this module and class."""


class Clock:
    """Only holds the attributes that were pickled, for `_tracker/migrations.py` to read."""
