"""Speech's threads spin, so a call gets no more of them than can have a core each."""

import os
import sys

import pytest
import torch

from streamproc_speech._scheduling import threads
from streamproc_speech._scheduling.threads import FreeCores, ThreadBudget
from tests.speech import by_hand
from tests.speech.clips import pcm, sentence


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_a_call_gets_the_free_cores_and_gives_them_back(four_threads):
    now, free, counts = 0.0, [9.0, 2.8, 0.1, -0.3, 3.9], []
    threads = ThreadBudget(lambda: free.pop(0), lambda: now)
    while free:
        now += 1
        with threads.lent():
            counts.append(torch.get_num_threads())
        assert torch.get_num_threads() == 4
    assert counts == [4, 3, 1, 1, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_only_other_processes_on_its_own_cores_take_them_away(tmp_path, monkeypatch):
    counters, second = tmp_path / "stat", os.sysconf("SC_CLK_TCK")

    def after(seconds, own, *cores):
        lines = [f"cpu{n} {user * second} {nice * second} 0 0" for n, (user, nice) in enumerate(cores)]
        counters.write_text("\n".join(["cpu  999 0 0 0", *lines, "intr 5", ""]))
        patch.setattr(threads.time, "monotonic", lambda: seconds)
        patch.setattr(threads.time, "process_time", lambda: own)

    with monkeypatch.context() as patch:
        patch.setattr(threads, "_COUNTERS", counters)
        patch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
        after(0, 0, (0, 0), (0, 0), (0, 0), (0, 0))
        free = FreeCores()
        after(10, 10, (10, 0), (5, 0), (0, 10), (10, 0))
        assert free() == 2.5


def test_where_the_system_does_not_tell_every_core_counts_as_free(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_COUNTERS", tmp_path / "missing")
    assert FreeCores()() == os.cpu_count()


def test_listening_to_one_stream_takes_one_thread_and_whisper_the_rest(handler, four_threads, monkeypatch):
    counts = {"listen": set(), "step": set()}

    def counted(name, call):
        return lambda items: counts[name].add(torch.get_num_threads()) or call(items)

    monkeypatch.setattr(handler, "_threads", ThreadBudget(lambda: 4))
    monkeypatch.setattr(handler, "_vad", counted("listen", handler._vad))
    monkeypatch.setattr(handler._whisper, "step", counted("step", handler._whisper.step))
    stream = by_hand.open_stream(handler, interim=False)
    by_hand.finish(handler.process(stream, pcm(sentence(0))[:32000]))
    by_hand.finish(handler.close(stream))
    assert counts == {"listen": {1}, "step": {4}}
