"""Whether new code can carry on the streams of the worker that it is to replace."""

import contextlib

from streamproc._protocol import link
from streamproc._worker import snapshots
from streamproc._worker.faults import HANDLER_FAULTS, locate
from streamproc.errors import Overloaded, SetupError
from streamproc.handler import Handler


def check_handover(handler: Handler, handover: link.Handover) -> None:
    """Raise SetupError if it cannot. This runs at start-up, while the old worker can still be kept."""
    if handler.max_streams and handler.max_streams < handover.streams:
        raise SetupError(
            f"it has to hold {handover.streams} streams, and max_streams is {handler.max_streams}"
        )
    if not handover.snapshot:
        return
    if not handler.recoverable:
        raise SetupError("it is not recoverable, so it would lose the open streams")
    try:
        with contextlib.suppress(Overloaded):
            handler.release(snapshots.restore(handler, handover.snapshot))
    except HANDLER_FAULTS as error:
        raise SetupError(f"it cannot carry on an open stream: {locate(error)}") from error
