"""Whether new code can carry on the streams of the worker that it is to replace."""

import contextlib

from streamproc._protocol import link
from streamproc._worker import pickling
from streamproc._worker.faults import HANDLER_FAULTS, locate
from streamproc.errors import Overloaded, SetupError
from streamproc.handler import Handler


def check_inheritance(handler: Handler, inheritance: link.Inheritance) -> None:
    """Raise now, while the old worker can still be kept."""
    if handler.max_streams and handler.max_streams < inheritance.streams:
        raise SetupError(
            f"it has to hold {inheritance.streams} streams, and max_streams is {handler.max_streams}"
        )
    if not inheritance.snapshot:
        return
    if not handler.recoverable:
        raise SetupError("it is not recoverable, so it would lose the open streams")
    try:
        with contextlib.suppress(Overloaded):
            handler.release(pickling.restore(handler, inheritance.snapshot))
    except HANDLER_FAULTS as error:
        raise SetupError(f"it cannot carry on an open stream: {locate(error)}") from error
