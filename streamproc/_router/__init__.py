"""Placement, each stream's log, replay and drain. No I/O; time is passed in."""
