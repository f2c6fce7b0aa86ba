"""Every speaker is written down, once, in the right language and at the right time."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from streamproc.media import audio
from streamproc_speech import _transcriber
from streamproc_speech._segmenting.windows import SpeechWindow
from streamproc_speech._whisper.search import BeamSearch
from tests.speech import clips
from tests.speech.clips import RATE, SENTENCES, pcm, said, sentence, silence, transcribe


def reading(data, name, start, end, gain=None):
    whole = np.frombuffer(b"".join(audio(data / "english" / f"ls-{name}.flac")), "<i2")
    part = whole[int(start * RATE) : int(end * RATE)]
    return part if gain is None else part / part.std() * 2300 * gain


def words(segments):
    return [word for segment in segments for word in segment["words"]]


def test_a_voice_that_whisper_skips_is_heard_again_and_keeps_its_time(client, monkeypatch):
    speech = [pcm(sentence(1), silence(0.25), sentence(2) * 0.1)]
    segments = transcribe(client, speech, latency=28, words=True)
    assert said(segments) == f"{SENTENCES[1]} {SENTENCES[2]}"
    count, change_s = len(SENTENCES[1].split()), len(sentence(1)) / RATE
    assert words(segments)[count - 1]["end"] < change_s + 0.1 < words(segments)[count]["start"]
    monkeypatch.setattr(_transcriber, "_MOST_ROUNDS", 0)
    assert said(transcribe(client, speech, latency=28)) == SENTENCES[1], "this clip no longer tests anything"


@pytest.mark.parametrize("latency", [6, 28])
def test_three_readers_in_a_row_are_all_written_down_where_they_speak(client, data, latency):
    parts = [("3080-5032", 0, 4.7, 1), ("1688-142285", 0, 6.2, 0.25), ("1998-15444", 0, 6.9, 0.5)]
    speech = [pcm(*(reading(data, *part) for part in parts))]
    timed = words(transcribe(client, speech, latency=latency, words=True))
    starts = {clips.plain(word["text"]): word["start"] for word in timed}
    assert starts["lady"] < 4.7 < starts["blood"] < 10.9 < starts["medical"]
    assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(timed))
    assert 40 < len(timed) < 56


def test_the_last_word_of_a_phrase_is_timed_before_the_pause(client, data):
    timed = words(transcribe(client, [pcm(reading(data, "1688-142285", 0, 12))], latency=28, words=True))
    (blood,) = [word for word in timed if "blood" in word["text"]]
    assert (blood["start"], blood["end"]) == pytest.approx((2.64, 2.9), abs=0.25)


def test_a_short_reply_in_a_meeting_gets_words_of_its_own(client, data):
    meeting = b"".join(audio(data / "meetings" / "dev01.flac"))
    segments = transcribe(client, [meeting], latency=28, words=True)
    reply = [word["text"] for word in words(segments) if 21.3 < word["start"] < 22.4]
    assert "username" in clips.plain(" ".join(reply))


@pytest.mark.parametrize(
    ("voiced", "no_speech", "believed"),
    [(b"\0\1\0", 0.5, True), (b"\0\1\0", 0.7, False), (b"\1\1\0", 0.5, False)],
)
def test_a_reply_between_pauses_is_believed_sooner_than_a_words_tail(voiced, no_speech, believed):
    retry = object.__new__(BeamSearch)
    retry.request = SimpleNamespace(window=SpeechWindow(0, b"", voiced, paused=True))
    retry.probe, retry.loops = SimpleNamespace(no_speech=no_speech), 0
    retry._ended = [SimpleNamespace(tokens=(1,), total=-0.9)]
    assert _transcriber._is_believed(retry) == believed


def test_a_sentence_that_sounds_foreign_by_chance_keeps_its_language(client, data):
    segments = transcribe(client, [pcm(np.zeros(34400 // 3), reading(data, "3080-5032", 0, 15))])
    assert {segment["language"] for segment in segments} == {"en"}
    assert "the worst of her" in said(segments)


def test_a_files_first_mutter_takes_the_language_of_what_follows_in_any_chunks(client, data):
    meeting = b"".join(audio(data / "meetings" / "trn05.flac"))[: 32000 * 16]
    whole = transcribe(client, [meeting], latency=28)
    assert whole[0]["start"] < 2
    assert {segment["language"] for segment in whole} == {"en"}
    with client.session("speech", options={"latency": 28, "interim": False}) as session:
        results = [session.submit(chunk).result() for chunk in clips.chunks(meeting, 32000)]
    assert clips.finals([*results, session.final]) == whole


def test_a_files_first_words_wait_only_so_long_for_more(client):
    with client.session("speech", options={"latency": 28, "interim": False}) as session:
        assert session.submit(pcm(sentence(2), silence(5))).result()["final"] == []
        assert said(session.submit(pcm(silence(15))).result()["final"]) == SENTENCES[2]
