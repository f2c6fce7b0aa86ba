"""One module for each server that is measured. To add one, write the module and list it in `NAMES`.

A module has:

    TITLE: str
    REQUIREMENTS: list[str] | None
        What pip installs into the peer's own venv, or None to run in the project's.
    def command(workload, port, folder) -> list[str]
        Called in that venv. Returns the command that serves on 127.0.0.1; `folder` is for its files.
    ENVIRONMENT: dict[str, str]
        Added to the server's environment.
    def streams(workload, port, count)
        An async context manager that waits for the server and gives `count` functions, each of which sends
        one frame of its own stream and returns the reply as an array.

It must import without its requirements, so those are imported inside the functions.
"""

import importlib
from types import ModuleType

NAMES = ("streamproc", "connection_each", "yardstick", "triton")

#: Keeps glibc from handing each large buffer back to the kernel, and faulting its pages in again.
KEEP_LARGE_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20)}
#: Every client gets the same tuning.
CLIENT_ENVIRONMENT = KEEP_LARGE_BUFFERS | {"OMP_NUM_THREADS": "1"}


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
