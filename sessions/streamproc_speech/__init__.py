"""Speech to text with Whisper: the `speech` handler."""

import os

# The hub's client reads this when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from streamproc_speech._handler import Speech

__all__ = ["Speech"]
