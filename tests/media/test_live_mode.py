"""Which frames of video the SDK and the worker drop. No I/O."""

import pytest

from streamproc._client.core import SessionCore
from streamproc._protocol import codec, link, shedding, wire
from streamproc._worker.frame_queue import FrameQueue


def frames(pattern, fps=6):
    """K is a keyframe, p another picture, and a dot an ordinary frame. P and ! are kept."""
    for number, letter in enumerate(pattern):
        video = {"packets": [b""], "keyframe": letter == "K"} if letter.isalpha() else {"keyframe": False}
        yield codec.encode(video | {"time": number / fps if fps else None}), letter in "P!"


def in_worker(pattern, **timing):
    jobs = FrameQueue(live=True, start_decoding=None)
    for seq, (data, keep) in enumerate(frames(pattern, **timing)):
        jobs.add(link.RunFrame(0, seq, memoryview(data), 0, keep, "", None, 0))
        if seq == 0:
            jobs.take()
    return pattern[0] + "".join("-" if job.abort else pattern[job.frame.seq] for job in jobs.queue)


def open_session(core):
    core.connected()
    core.receive(wire.encode(wire.Opened("token", "uid", 0, 1, 2**20, None)))
    return core


def in_sdk(pattern, **timing):
    core, replies = open_session(SessionCore(wire.NIL, live=True, reopen=False)), []
    for data, keep in frames(pattern, **timing):
        replies.append(core.submit(data, None, keep))
    dropped = [reply.done for reply in replies]
    core.submit(b"\xc0", None, True)
    for seq in range(dropped.count(False)):
        core.receive(wire.encode(wire.Result(seq, wire.NIL)))
    assert [reply.seq for reply in replies if not reply.error] == list(range(dropped.count(False)))
    skipped = [wire.from_client(message).skipped for message in core.outgoing[1:]]
    assert "".join("-" * count + "+" for count in skipped)[:-1] == "".join("+-"[each] for each in dropped)
    return "".join("-" if gone else letter for letter, gone in zip(pattern, dropped, strict=True))


both = pytest.mark.parametrize("queue", [in_worker, in_sdk])


@both
@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("Kpppppppppp", "Kpppppppppp"),
        ("KpppKpp", "KpppKpp"),
        ("KpppppppKp", "K-------Kp"),
        ("KpppKpppKp", "K-------Kp"),
        ("KppPpppppppK", "KppP-------K"),
        ("Kpp!p.pppKp", "K--!-----Kp"),
        ("K..pp", "K--pp"),
    ],
)
def test_only_the_stale_end_of_a_group_is_dropped(queue, pattern, left):
    assert queue(pattern) == left


@both
def test_without_times_each_keyframe_drops_what_waits(queue):
    assert queue("KppKp", fps=None) == "K--Kp"


@both
def test_a_full_queue_drops_the_rest_of_the_group(queue, monkeypatch):
    monkeypatch.setattr(shedding, "MAX_WAITING", 3)
    assert queue("Kpppppp") == "Kppp---"
    assert queue("KppppppKp", fps=100) == "K------Kp"


def test_waiting_video_does_not_make_the_sender_wait():
    core = open_session(SessionCore(wire.NIL, live=True, reopen=False))
    for data, keep in frames("K" + "p" * 300):
        assert core.has_room(len(data))
        core.submit(data, None, keep)


def test_a_reopened_session_starts_at_a_keyframe():
    core = open_session(SessionCore(wire.NIL, live=True, reopen=True))
    sent = list(frames("KpppKp"))
    replies = [core.submit(data, None, keep) for data, keep in sent[:3]]
    core.receive(wire.encode(wire.error("session_lost", "gone")))
    open_session(core)
    replies += [core.submit(data, None, keep) for data, keep in sent[3:]]
    assert [reply.seq for reply in replies if not reply.done] == [0, 1]
    assert [reply.done for reply in replies] == [True] * 4 + [False] * 2
