"""Settings of the process itself: the event loop, the allocator and the scheduler."""

import asyncio
import contextlib
import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def allow_many_sockets() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(soft, 2**16 if hard < 0 else min(hard, 2**20)), hard)
            )


def keep_large_buffers() -> None:
    """Make glibc reuse frame-sized buffers: fresh ones cost a page fault every 4 kB.

    Only for processes that are ours, never for one that merely imports the SDK.
    """
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def return_free_memory() -> None:
    """Make glibc give back the memory that it keeps for reuse, once states have gone to the store."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def take_turns() -> None:
    """Use SCHED_BATCH, under which waking does not preempt another process, so batches grow larger.

    The process keeps its share of the processor. A policy that the operator chose is left alone.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
