"""What voice protocols and calls need: turns, confidence, channels and languages."""

import shutil
import subprocess

import numpy as np
import pytest

from streamproc.media import audio
from streamproc_speech._text import joined
from tests.speech import by_hand, clips
from tests.speech.clips import SENTENCES, chunks, pcm, said, sentence, silence, transcribe


def results(handler, frames, **options):
    stream = by_hand.open_stream(handler, **{"interim": False} | options)
    return [by_hand.finish(handler.process(stream, frame)) for frame in [*frames, {"flush": True}]]


def test_a_turn_starts_at_once_and_ends_with_its_text_after_the_endpointing(handler):
    speech = pcm(silence(1), sentence(2), silence(2))
    got = results(handler, chunks(speech, 3200), details=True, endpointing=1.2)
    (start, started), (end, ended) = [(each["seconds"], event) for each in got for event in each["events"]]
    assert (started["type"], ended["type"]) == ("speech_started", "speech_ended")
    assert (started["time"], ended["time"]) == pytest.approx((1, 3.2), abs=0.2)
    assert start - started["time"] < 0.25
    assert end - ended["time"] == pytest.approx(1.25, abs=0.07)
    assert said(clips.finals(each for each in got if each["seconds"] <= end)) == SENTENCES[2]
    assert (got[-1]["seconds"], got[-1]["channels"]) == (5.3, 1)


def test_confidence_falls_with_noise(handler):
    noise = np.random.default_rng(0).normal(scale=2000, size=len(sentence(1)))
    clean, noisy = (
        clips.finals(results(handler, [pcm(sentence(1) / 2 + added)], details=True, words=True))[0]
        for added in (0, noise)
    )
    assert 1 > clean["confidence"] > max(0.7, noisy["confidence"])
    assert 0 > clean["avg_logprob"] > noisy["avg_logprob"]
    assert 0 < clean["no_speech_prob"] < 0.5
    assert len({word["confidence"] for word in clean["words"]}) > 3


def test_each_channel_is_heard_by_itself(handler):
    left, right = (np.append(sentence(number), silence(1))[:52000] for number in (1, 2))
    frames = chunks(pcm(np.stack([left, right], axis=1).ravel()), 80001)
    got = results(handler, frames, channels=2, split_channels=True, interim=True)
    for channel, number in enumerate((1, 2)):
        assert said(each for each in clips.finals(got) if each["channel"] == channel) == SENTENCES[number]
    assert [each["channel"] for each in got[1]["interims"]] == [0, 1]
    for index, result in enumerate(got):
        assert all(each["start"] >= result["settled"] for each in clips.finals(got[index + 1 :]))


def test_inverted_stereo_is_heard(handler):
    stereo = np.stack([sentence(2), -sentence(2)], axis=1).ravel()
    assert said(clips.finals(results(handler, [pcm(stereo)], channels=2))) == SENTENCES[2]


def test_the_voice_detector_can_be_strict_or_off(handler):
    speech = [pcm(silence(1), sentence(2), silence(1))]
    assert clips.finals(results(handler, speech, vad_threshold=1)) == []
    hiss = pcm(np.random.default_rng(0).normal(scale=300, size=32000))
    off = results(handler, [hiss, {"flush": True}, *speech], vad_threshold=0, details=True)
    assert off[0]["events"] == [{"type": "speech_started", "time": 0.0}]
    assert said(clips.finals(off)) == SENTENCES[2]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_whisper_is_heard(client, tmp_path):
    text = "The weather will be cold and wet for the rest of the week."
    subprocess.run(["espeak-ng", "-ven-us+whisperf", "-s140", "-w", tmp_path / "a.wav", text], check=True)
    assert "rest of the week" in said(transcribe(client, audio(tmp_path / "a.wav")))


def test_a_long_prompt_can_keep_its_end(handler):
    prompt = handler.open(prompt="early " * 2000 + "Zürich 東京", trim_prompt=True).options.prompt
    assert prompt.endswith("early Zürich 東京")
    assert 140 < len(handler._vocabulary.encode(prompt)) <= 160


def test_texts_are_joined_as_their_script_wants():
    assert joined(["One.", "", "Two.", "会议。", "开会", "ok"]) == "One. Two. 会议。开会 ok"


@pytest.mark.parametrize("latency", [6, 28])
@pytest.mark.slow
def test_a_change_of_language_is_followed_there_and_back(client, data, latency):
    spanish = b"".join(audio(data / "other" / "fleurs-es-000.flac"))[55000:300000]
    speech = pcm(sentence(0), silence(0.6)) + spanish + pcm(silence(0.6), sentence(1))
    segments = transcribe(client, [speech], latency=latency)
    assert said(each for each in segments if each["language"] == "en") == " ".join(SENTENCES[:2])
    assert "a los viajeros" in said(each for each in segments if each["language"] == "es")


def test_a_given_language_is_kept(client, data):
    spanish = b"".join(audio(data / "other" / "fleurs-es-000.flac"))[55000:170000]
    assert {each["language"] for each in transcribe(client, [spanish], language="pt", beams=1)} == {"pt"}


def test_an_interim_gives_way_to_a_final(handler):
    talking, finishing = by_hand.open_stream(handler), by_hand.open_stream(handler, interim=False)
    by_hand.finish(handler.process(finishing, pcm(sentence(2))))

    async def flush_soon():
        for _ in range(4):
            await handler.wait_for_row(None)
        return await handler.process(finishing, {"flush": True})

    seen = []
    guess, final = by_hand.finish_all([handler.process(talking, pcm(sentence(1))), flush_soon()], seen=seen)
    assert (guess["interim"], said(final["final"])) == ("", SENTENCES[2])
    assert [size for name, size in seen if name == "step"].count(2) == 0
    assert by_hand.finish(handler.process(talking, pcm(silence(0.1))))["interim"].startswith("Please")
