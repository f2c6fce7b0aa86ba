"""The cores and the memory that this machine, or this container, has for the server."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    quota, _, period = _cgroup_limit("cpu.max").partition(" ")
    return min(len(_own_cores()), math.ceil(int(quota) / int(period))) if quota else len(_own_cores())


class Machine:
    def __init__(self) -> None:
        psutil.cpu_times_percent(percpu=True)

    def free_cores(self, used: float) -> float:
        """Since the last call. The server itself has `used` so many, which count against a quota."""
        times, own = psutil.cpu_times_percent(percpu=True), _own_cores()
        idle = sum(each.idle + getattr(each, "iowait", 0) for at, each in enumerate(times) if at in own) / 100
        return min(idle, cores() - used)

    def has_memory_for_another(self, worker_pid: int, all_pids: list[int]) -> bool:
        """Loading a model can take twice the memory that running it does."""
        free = psutil.virtual_memory().available
        if limit := _cgroup_limit("memory.max"):
            free = min(free, int(limit) - sum(map(_resident, [os.getpid(), *all_pids])))
        return free > 2 * _resident(worker_pid)


def _own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cgroup_limit(name: str) -> str:
    """Empty if there is none."""
    with contextlib.suppress(OSError):
        return "" if (text := (_CGROUP / name).read_text().strip()).startswith("max") else text
    return ""


def _resident(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0
