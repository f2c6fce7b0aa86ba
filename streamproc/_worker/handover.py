"""Whether new code can carry on the streams of the worker that it is to replace.

These run at start-up, while the old worker can still be kept.
"""

import re

from streamproc._protocol import link
from streamproc.errors import SetupError
from streamproc.handler import Handler


def check_traits(handler: Handler, handover: link.Handover) -> None:
    if handler.max_streams and handler.max_streams < handover.streams:
        raise SetupError(
            f"it has to hold {handover.streams} streams, and max_streams is {handler.max_streams}"
        )
    if handover.trial and not handler.recoverable:
        raise SetupError("it is not recoverable, so it would lose the open streams")


def trial_failure(trial: list[link.Command], events: list[link.Event]) -> link.StartFailed | None:
    """What went wrong as the worker ran the trial's commands, if anything did."""
    had_results = {each.seq for each in trial if isinstance(each, link.RunFrame) and not each.abort}
    for event in events:
        if isinstance(event, link.FrameFailed) and event.seq in had_results:
            cause = f"frame {event.seq} failed in a replay: {event.message or event.code}"
        elif isinstance(event, link.StreamLost) and event.code != "overloaded":
            cause = event.message
        else:
            continue
        places = re.findall(r'^  File "(.*)", (line \d+)', event.trace, re.MULTILINE)
        where = f" ({', '.join(places[-1])})" if places else ""
        return link.StartFailed(f"it cannot carry on a stream: {cause}{where}", event.trace)
    return None
