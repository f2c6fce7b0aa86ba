"""How long a detector takes on this machine."""

import contextlib
import hashlib
import math
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

#: The height and width of the picture that detectors are timed on, before it is scaled for the model.
CAMERA = (1080, 1920)
_MOST_CALLS, _ENOUGH_SECONDS = 5, 1.0
#: N threads are taken to be at least N to this power times as fast as one.
_SCALING = 0.8


def cores() -> int:
    """This worker's share of the cores. ONNX Runtime by itself would count the whole host's."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    if share.isdecimal() and int(share):
        return int(share)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def time_call(call: Callable[[], object], threads: int | None) -> float:
    """The seconds that `call` takes on an idle machine. `threads` is None if a device does the work.

    Other processes, such as workers that are starting too, add to a call's wall time but not to its CPU time.
    So the CPU time gives an upper limit.
    """
    best, spent = math.inf, 0.0
    for calls in range(1, _MOST_CALLS + 1):
        began, cpu_before = time.perf_counter(), time.process_time()
        call()
        wall, cpu = time.perf_counter() - began, time.process_time() - cpu_before
        best, spent = min(best, wall, cpu / threads**_SCALING if threads else wall), spent + wall
        # The first call may be slow, because it allocates.
        if calls > 1 and spent > _ENOUGH_SECONDS:
            break
    return best


def remembered_seconds(model: Path, size: tuple[int, int], measure: Callable[[], float]) -> float:
    """The first time that was measured for this file, input size, processor and number of threads.

    It is kept beside the file, so that all workers act on the same figure, and a restart spends no time.
    """
    machine = hashlib.sha256(_processor().encode()).hexdigest()[:8]
    path = model.with_name(f"{model.stem}-{size[1]}x{size[0]}-{machine}-{cores()}.seconds")
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    seconds = measure()
    # In a read-only cache, each start measures again.
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (written := Path(folder, path.name)).write_text(repr(seconds))
        with contextlib.suppress(FileExistsError):  # Another worker was first, and its figure holds.
            os.link(written, path)
        return float(path.read_text())
    return seconds


def _processor() -> str:
    """A cache may be shared between machines, or built into an image."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return repr(re.findall(r"^(?:cpu family|model|model name|CPU part)\s*:.*", first, re.MULTILINE))
    return platform.machine()
