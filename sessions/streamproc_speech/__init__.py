"""Speech to text with Whisper: the `speech` handler and the `transcribe` command."""

import os
from typing import TYPE_CHECKING

__all__ = ["Speech"]

# The hub's client reads this when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from streamproc_speech._handler import Speech
else:

    def __getattr__(name: str) -> type:
        # Only a worker needs torch. A client or a gateway must not load it.
        if name != "Speech":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # OpenMP's own default, which workers otherwise turn off. `_threads.py` says why, and bounds the cost.
        os.environ.setdefault("GOMP_SPINCOUNT", "300000")
        from streamproc_speech._handler import Speech

        return Speech

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
