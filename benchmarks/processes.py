"""What a server costs, read from outside it, and how to stop it. Linux only."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path


def tree(pid: int) -> list[int]:
    """The process and all its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time of all their threads."""
    # The kernel's ID for a process's CPU clock, which counts nanoseconds where /proc counts 10 ms ticks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def memory_bytes(pids: Iterable[int]) -> int:
    """Resident memory, with each shared page split between the processes that map it."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def listens(port: int) -> bool:
    """Whether something listens on 127.0.0.1 at this port, found without disturbing it."""
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return any(row[1].endswith(f"0100007F:{port:04X}") and row[3] == "0A" for row in rows)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that is still running, and its descendants."""
    if process.poll() is None:
        for pid in tree(process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.wait()
