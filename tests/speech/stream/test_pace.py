"""Telling a recording from a talker, when both have the default options."""

from types import SimpleNamespace

import pytest

from streamproc._protocol import codec
from streamproc_speech._stream import state as state_module
from tests.speech import by_hand

SECOND = bytes(32000)


@pytest.fixture
def hear(handler, monkeypatch):
    """Each call is a second of audio, after a pause and with a backlog. Gives whether it is real-time."""
    stream = by_hand.open_stream(handler, interim=False)
    clock = SimpleNamespace(now=stream.state.began)
    monkeypatch.setattr(state_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def hear(pause, backlog=0, restored=False):
        if restored:
            made = stream.state.began
            stream.state = handler.restore(codec.decode(codec.encode(handler.snapshot(stream.state))))
            stream.state.began += clock.now - made
        clock.now, stream.backlog = clock.now + pause, backlog
        by_hand.finish(handler.process(stream, SECOND))
        return handler.is_real_time(stream)

    return hear


def test_a_long_latency_is_a_file_from_the_start(handler):
    streams = [by_hand.open_stream(handler, latency=latency) for latency in (6, 14)]
    assert list(map(handler.is_real_time, streams)) == [True, False]
    assert handler.expected_load > 0


def test_a_talker_that_catches_up_after_a_crash_is_still_one(hear):
    assert all(hear(1) for _ in range(5))
    assert hear(0, backlog=10, restored=True)
    assert all(hear(0.1, backlog) for backlog in range(9, -1, -1))


def test_a_recording_stays_one_when_it_is_held_back_or_restored(hear):
    assert not hear(0, backlog=63)
    assert not any(hear(100, backlog=63, restored=restored) for restored in (False, True, False))


def test_a_talker_whose_first_audio_was_buffered_is_soon_one_again(hear):
    assert not any(hear(0, backlog) for backlog in range(4, -1, -1))
    assert [hear(1) for _ in range(6)][-1]
