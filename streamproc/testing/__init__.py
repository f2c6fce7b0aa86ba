"""Checks for the authors of handlers."""

from streamproc.testing._check import CheckFailed, check_handler

__all__ = ["CheckFailed", "check_handler"]
