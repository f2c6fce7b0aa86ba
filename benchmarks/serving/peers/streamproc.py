"""streamproc as installed: default settings, so with snapshots and the log, and the async SDK as client."""

import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from streamproc._bench.load import Call
from streamproc._bench.scripts import WORKLOADS
from streamproc._bench.target import BenchTarget, caller

TITLE = "streamproc"
REQUIREMENTS = None
ENVIRONMENT: dict[str, str] = {}


def command(workload: str, port: int, folder: Path) -> list[str]:
    return [
        sys.executable,
        "-m",
        "streamproc",
        "serve",
        WORKLOADS[workload][0],
        "--device=cpu",
        f"--port={port}",
        f"--state-dir={folder}",
    ]


@contextlib.asynccontextmanager
async def streams(workload: str, port: int, count: int) -> AsyncIterator[list[Call]]:
    # An open waits for a worker that is still loading.
    async with BenchTarget(f"ws://127.0.0.1:{port}", workload, WORKLOADS[workload][1]).sessions(count) as (
        _,
        sessions,
    ):
        yield [caller(session) for session in sessions]
