"""What is kept for exports is bounded, and shared fairly."""

from msgspec import Raw

from streamproc._protocol import wire
from streamproc._router.history import KEEP_SECONDS, History
from streamproc._router.log import Log
from streamproc._router.record import Identity, StreamName
from streamproc._router.segment import Segment
from streamproc._router.stream_stats import StreamStats

MIB = 2**20


def add(history, id, space="", position=0, code=None, size=MIB, keep=KEEP_SECONDS):
    log, stats = Log([b"state"], position, 0), StreamStats(0)
    entry = log.append(wire.Frame(position, Raw(bytes(size))), 0, False)
    if code:
        log.void(entry, code, failure := wire.error(code, "", position))
        stats.count_failure(failure, 0)
    identity = Identity(StreamName(space, "handler", id), id, "", b"", False, b"", False)
    history.add(Segment.of(identity, None, log, position + 1, position + 1), stats, keep)
    return identity, stats, keep


def kept(history):
    return [(each.identity.uid, each.position) for each in history.segments(lambda name: True)]


def test_one_keys_failures_displace_only_its_own():
    history = History(8 * MIB, lambda: 0)
    add(history, "quiet", "a", code="handler_error")
    for number in range(20):
        add(history, f"loud {number}", "b", code="handler_error")
        add(history, f"healthy {number}", "a", size=MIB // 4)
        assert history.size <= 8 * MIB
    assert {"quiet", "loud 19"} <= dict(kept(history)).keys()


def test_a_flood_of_bad_frames_does_not_displace_a_crash():
    history = History(64 * MIB, lambda: 0)
    add(history, "stream", code="worker_crashed")
    for position in range(1, 100):
        add(history, "stream", position=position, code="bad_frame")
    assert [position for _, position in kept(history)] == [0, 97, 98, 99]


def test_nothing_outlasts_its_time_and_only_failures_outlast_their_session():
    now = 0
    history = History(64 * MIB, lambda: now)
    history.leave(*add(history, "closed"), ended=True)
    history.leave(*add(history, "failed", code="handler_error"), ended=True)
    add(history, "private", code="handler_error", keep=5)
    assert dict(kept(history)).keys() == {"failed", "private"}
    now = 6
    history.expire()
    assert dict(kept(history)).keys() == {"failed"}
    now = KEEP_SECONDS + 1
    history.expire()
    assert (history.size, history.failed) == (0, {})


def test_a_log_keeps_only_so_many_results_and_failed_frames():
    log = Log([], 0, 0)
    for seq in range(40):
        log.append(wire.Frame(seq, Raw(bytes(MIB if seq % 2 else 1))), 0, False)
        entry = log.settle(seq)
        log.void(entry, "bad_frame", wire.error("bad_frame", "")) if seq % 2 else log.keep_result(
            entry, bytes(MIB), 3 * MIB
        )
    assert (log.size, log.result_bytes) == (4 * MIB + 20, 3 * MIB)
    log.cut([], 40, 0)
    assert (log.size, log.result_bytes) == (0, 0)


def test_streams_share_the_memory_for_results():
    history = History(64 * MIB, lambda: 0)
    history.weigh_results([1] * 16)
    assert (history.result_allowance, history.size) == (MIB / 2, 16)
    assert History(0, lambda: 0).result_allowance == 0


def test_failed_streams_are_listed_without_any_memory_for_exports_and_only_so_many():
    history = History(0, lambda: 0)
    for number in range(1100):
        history.leave(
            *add(history, str(number), "loud" if number else "quiet", code="bad_frame", size=1), True
        )
    assert len(history.failed) == 1001 and StreamName("quiet", "handler", "0") in history.failed


def test_many_small_streams_are_bounded_by_their_number():
    history = History(2**40, lambda: 0)
    for number in range(2000):
        add(history, str(number), size=1)
    assert len(kept(history)) == 1024
