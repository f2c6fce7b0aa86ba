"""Threads that wait inside FFmpeg, and a clean exit of Python while they do.

Such a thread cannot be interrupted, and it calls into Python ten times a second to check its time limit. If
it does so while Python is shutting down, Python stops the thread. If it does so a moment later, the process
dies of a segmentation fault. So the shutdown is made to last until each thread has called once.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable

_NAME = "streamproc-camera"
_PAUSE_SECONDS = 0.2


def start(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=_NAME, daemon=True).start()


class _PauseAtShutdown:
    def __del__(self, sleep: Callable[[float], None] = time.sleep, seconds: float = _PAUSE_SECONDS) -> None:
        sleep(seconds)


@atexit.register
def _pause_if_reading() -> None:
    # A pause here would be too early. Python clears `sys` after it has begun to stop threads.
    if any(thread.name == _NAME for thread in threading.enumerate()):
        vars(sys)["_streamproc_pause"] = _PauseAtShutdown()
