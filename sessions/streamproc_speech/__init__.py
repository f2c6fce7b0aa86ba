"""Speech to text with Whisper: the `speech` handler and the `transcribe` command."""

import os
from typing import TYPE_CHECKING

__all__ = ["Speech"]

if TYPE_CHECKING:
    from streamproc_speech._handler import Speech
else:

    def __getattr__(name: str) -> type:
        # Only a worker needs torch. A client or a gateway must not load it.
        if name != "Speech":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Let OpenMP's threads spin, which workers otherwise turn off. `_scheduling/threads.py` says why.
        os.environ.setdefault("GOMP_SPINCOUNT", "300000")
        from streamproc_speech._handler import Speech

        return Speech

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
