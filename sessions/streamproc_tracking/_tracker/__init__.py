"""The tracker: boxes in, boxes with lasting IDs out. Stored pickles name `Tracker` in this module."""

from streamproc_tracking._tracker.tracker import Tracker, Tracks, Wanted

__all__ = ["Tracker", "Tracks", "Wanted"]
