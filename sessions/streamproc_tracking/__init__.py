"""Multi-object tracking: the `tracking` handler."""

import os

from streamproc_tracking._arrays import TrackArrays, to_arrays
from streamproc_tracking._handler import Tracking

__all__ = ["TrackArrays", "Tracking", "to_arrays"]

# Both libraries read these when they are imported, which is not before a detector loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
