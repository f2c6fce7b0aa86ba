"""Loops that Numba compiles. On a frame's few boxes, each call into numpy costs more than its arithmetic.

A kernel does not check its indices, so it clamps any that come from data. Numba's cache notices a change only
to the kernel's own file, so a kernel calls no function and reads no constant of another file.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba.extending
from numba import types

_Function = TypeVar("_Function", bound=Callable[..., Any])


def reads(dtype: str, dimensions: int, layout: str = "A") -> Any:
    """The type of an array that a kernel only reads. The layout "C" is faster, and must be contiguous."""
    return types.Array(getattr(types, dtype), dimensions, layout, readonly=True)


def writes(dtype: str, dimensions: int, layout: str = "A") -> Any:
    return types.Array(getattr(types, dtype), dimensions, layout)


INT, FLOAT, BOOL = types.intp, types.float64, types.boolean
VECTOR, TABLE, INDICES = reads("float64", 1), reads("float64", 2), reads("intp", 1)
GREY, IMAGE = reads("uint8", 2, "C"), reads("uint8", 3)


def kernel(*arguments: Any, nogil: bool = False) -> Callable[[_Function], _Function]:
    """Compile for these argument types now, or load from the cache, so that no frame waits for the compiler.

    `nogil` is for work on pixels. After a few microseconds' work, getting the GIL back would cost more.
    """

    def compiled(function: _Function) -> _Function:
        options = {"nogil": nogil, "error_model": "numpy"}
        try:
            result = numba.njit(arguments, cache=True, **options)(function)
        except (RuntimeError, OSError):  # No folder for the cache is writable.
            result = numba.njit(arguments, **options)(function)
        if any(result.stats.cache_misses.values()):
            _explain_wait()
        return cast(_Function, result)

    return compiled


@functools.cache
def _explain_wait() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("Compiling the tracker (first use only)...", file=sys.stderr, flush=True)


def inner(function: _Function) -> _Function:
    """A function that the kernels of its file call. From Python, it runs as it is written."""
    return cast(_Function, numba.extending.register_jitable(error_model="numpy")(function))
