"""Streams that share batches and cache rows do not affect each other."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamproc
from streamproc_speech import _handler
from tests.speech import by_hand, clips
from tests.speech.clips import SENTENCES, pcm, said, sentence, silence, transcribe

pytestmark = pytest.mark.slow


async def speak(handler, speech):
    stream = by_hand.open_stream(handler, interim=False)
    return clips.finals([await handler.process(stream, speech), await handler.close(stream)])


def test_segments_are_the_same_at_batch_sizes_1_4_and_8(handler):
    def run(batch_size):
        # Loud and quiet neighbours, of several lengths.
        voices = [pcm(silence(0.03 * n), sentence(n % 3) * (1.5 if n % 2 else 0.1)) for n in range(8)]
        seen = []
        results = by_hand.finish_all([speak(handler, voice) for voice in voices], batch_size, seen)
        for method in ("listen", "encode", "step"):
            assert max(size for name, size in seen if name == method) == batch_size
        return results

    alone = run(1)
    assert [said(segments) for segments in alone] == [SENTENCES[n % 3] for n in range(8)]
    assert run(4) == alone
    assert run(8) == alone


def test_a_new_utterance_joins_a_running_batch(handler):
    async def late():
        for _ in range(4):
            await handler.wait_for_row(None)
        return await speak(handler, pcm(sentence(2)))

    seen = []
    first, second = by_hand.finish_all([speak(handler, pcm(sentence(1))), late()], seen=seen)
    assert (said(first), said(second)) == (SENTENCES[1], SENTENCES[2])
    steps = [size for name, size in seen if name == "step"]
    assert steps[0] == 1
    assert 2 in steps


def test_a_frame_that_is_given_up_frees_its_row_and_its_place_in_the_queue(handler):
    streams = [by_hand.open_stream(handler) for _ in range(handler._whisper.rows + 2)]
    for stream in streams:
        stream.backlog = 1
        by_hand.finish(handler.process(stream, pcm(sentence(2))))
    closing = [handler.close(stream) for stream in streams]
    awaited = [coroutine.send(None).method.name for coroutine in closing]
    assert awaited == ["encode"] * handler._whisper.rows + ["wait_for_row"] * 2
    for coroutine in closing:
        coroutine.close()
    assert not handler._rows.held


def test_a_failed_step_rolls_the_stream_back_and_frees_its_row(client, handler, monkeypatch):
    speech = [pcm(sentence(1)), pcm(silence(1))]
    with client.session("speech", options={"interim": False}) as session:
        session.submit(speech[0]).result()
        with monkeypatch.context() as patch:
            patch.setattr(handler._whisper, "step", lambda steps: 1 / 0)
            with pytest.raises(streamproc.Error, match="ZeroDivisionError"):
                session.submit(speech[1]).result()
        assert not handler._rows.held
        assert session.submit(speech[1]).result()["final"] == transcribe(client, speech)


def test_a_batch_that_fails_after_writing_its_cache_is_retried_to_the_same_text(client, handler, monkeypatch):
    speech = [pcm(sentence(1), silence(3), sentence(2), silence(3))]
    step, failed = handler._whisper.step, []

    def short_of_memory(steps):
        outputs = step(steps)
        if len(steps) > 1:
            failed.append(steps)
            raise MemoryError
        return outputs

    monkeypatch.setattr(handler._whisper, "step", short_of_memory)
    assert said(transcribe(client, speech, latency=28)) == " ".join(SENTENCES[1:])
    assert failed


@pytest.mark.parametrize(("device", "background"), [("cpu", False), ("cuda:1", True)])
def test_whisper_runs_in_the_background_only_beside_a_gpu(monkeypatch, device, background):
    whisper = types.SimpleNamespace(vocabulary=None, rows=1, talker_load=0.1)
    monkeypatch.setattr(_handler, "Whisper", lambda *_: whisper)
    speech = _handler.Speech(device)
    assert {each.background for each in (speech.encode, speech.step, speech.wait_for_row)} == {background}


def test_in_the_background_streams_are_heard_during_a_step_and_get_the_same_text(client):
    stepping, go_on, turn = threading.Event(), threading.Event(), threading.Lock()

    def one_at_a_time(call):
        def checked(*arguments):
            assert turn.acquire(blocking=False), "two of Whisper's calls ran at once"
            try:
                stepping.set()
                go_on.wait()
                return call(*arguments)
            finally:
                turn.release()

        return checked

    class Gated(_handler.Speech):
        def __init__(self, device):
            super().__init__(device, clips.MODEL, rows=2)
            self._whisper.encode = one_at_a_time(self._whisper.encode)
            self._whisper.step = one_at_a_time(self._whisper.step)

    voices = [[pcm(sentence(n % 3), silence(1))] for n in range(5)]
    settings = {f"{name}.background": True for name in ("encode", "step", "wait_for_row")}
    with streamproc.local(Gated, device="cpu", settings=settings) as gated, ThreadPoolExecutor(5) as threads:

        def speak(voice):
            with gated.session("gated", options={"interim": False}) as session:
                return clips.finals([*session.map(voice), session.close()])

        try:
            texts = threads.map(speak, voices)
            stepping.wait()
            with gated.session("gated") as quiet:
                assert quiet.submit(pcm(silence(1))).result()["final"] == []
        finally:
            go_on.set()
        assert list(texts) == [transcribe(client, voice) for voice in voices]
