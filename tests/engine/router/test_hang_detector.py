"""Which long calls count as hung by default, on a fake clock."""

import pytest

from streamproc._protocol import link
from streamproc._router.hangs import BusyStream, HangDetector
from streamproc._router.limits import Limits
from streamproc._router.placement import WorkerPool

HOUR = 3600


def watch(longest, waiting_from=0, computing=False, partial_every=HOUR, key=1, queued=0):
    """After how many seconds a call is reported, and its worker killed. None for not within an hour."""
    pool = WorkerPool("h", Limits())
    slot, detector, reported = pool.add_slot("h-0", "cpu", print), HangDetector(pool, 20), None
    if longest is not None:
        slot.note_batch(link.BatchRan("step", 1, longest, 0))
    slot.note_batch(link.BatchRan("another", 1, HOUR, 0))
    for now in range(1, HOUR):
        step = link.Step(link.BATCH, key, 2, now, now % partial_every, link.method_number("step"))
        busy = [BusyStream(1, "own", 2, 1), BusyStream(2, "neighbour", 2, 1 + queued)][
            : 1 + (now > waiting_from)
        ]
        if hang := detector.look(slot, link.Activity([step], computing=computing), busy):
            slot.hang, reported = hang.description, reported or now
            if hang.kill:
                return reported, now
    return reported, None


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"longest": 0.1}, (20, 80)),
        ({"longest": 0.1, "computing": True}, (20, 600)),
        ({"longest": 0.1, "waiting_from": 1000}, (1020, 1080)),
        ({"longest": 0.1, "key": link.SEVERAL}, (20, 600)),
        ({"longest": 0.1, "key": link.SEVERAL, "queued": 1}, (20, 80)),
        ({"longest": 0.1, "key": 3, "waiting_from": HOUR}, (20, 80)),
        ({"longest": 60}, (600, 2400)),
        ({"longest": None}, (300, 1200)),
        ({"longest": 0.1, "waiting_from": HOUR}, (None, None)),
        ({"longest": 0.1, "partial_every": 15}, (None, None)),
    ],
)
def test_a_call_is_judged_by_its_own_methods_past_and_by_who_waits(call, expected):
    assert watch(**call) == expected
