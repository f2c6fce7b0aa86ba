"""What a client of the speech handler can rely on."""

import numpy as np
import pytest

import streamproc
from streamproc.media import audio
from streamproc_speech._scheduling.load import WhisperLoad
from tests.speech import by_hand, clips
from tests.speech.clips import SENTENCES, TEXT, TIMES, chunks, pcm, plain, said, sentence, silence, transcribe


@pytest.mark.parametrize("latency", [6, 28])
def test_sentences_become_segments_with_times(client, latency):
    segments = transcribe(client, chunks(pcm(clips.samples()), 16000), latency=latency, words=True)
    assert [plain(segment["text"]) for segment in segments] == SENTENCES
    for segment, (start, end) in zip(segments, TIMES, strict=True):
        assert (segment["start"], segment["end"]) == pytest.approx((start, end), abs=0.3)
        assert segment["paused"]
        assert segment["language"] == "en"
        assert " ".join(word["text"] for word in segment["words"]) == segment["text"]
        times = [time for word in segment["words"] for time in (word["start"], word["end"])]
        assert times == sorted(times)


def test_interims_come_while_speaking_and_the_final_comes_at_the_pause(client):
    with client.session("speech") as session:
        results = [session.submit(chunk).result() for chunk in chunks(pcm(sentence(1), silence(1)), 9600)]
    (at,) = [index for index, result in enumerate(results) if result["final"]]
    assert plain(results[at - 1]["interim"]).startswith("please")
    assert said(results[at]["final"]) == SENTENCES[1]
    assert results[at]["interim"] == ""
    assert session.final == {"final": [], "interim": ""}


def test_a_stream_that_is_behind_gets_finals_and_no_interims(handler):
    stream = by_hand.open_stream(handler)
    stream.backlog = 3
    frames = chunks(pcm(sentence(1), silence(1)), 9600)
    results = [by_hand.finish(handler.process(stream, frame)) for frame in frames]
    assert not any(result["interim"] for result in results)
    assert said(clips.finals(results)) == SENTENCES[1]


def test_a_stream_that_is_behind_does_not_wait_for_a_batch_at_every_frame(handler):
    async def catch_up():
        stream = by_hand.open_stream(handler)
        stream.backlog = 3
        for frame in chunks(pcm(sentence(2)), 640):
            await handler.process(stream, frame)
        return await handler.process(stream, {"flush": True})

    seen = []
    assert said(by_hand.finish_all([catch_up()], seen=seen)[0]["final"]) == SENTENCES[2]
    assert [name for name, _ in seen].count("listen") == 5


@pytest.mark.parametrize("interim", [False, True])
def test_putting_off_the_voice_detector_delays_no_text_or_event(handler, monkeypatch, interim):
    def run():
        stream, seen = by_hand.open_stream(handler, interim=interim, details=True), []
        frames = chunks(pcm(silence(0.3), sentence(2)[:20000], silence(0.7)), 1600)
        results = [by_hand.finish_all([handler.process(stream, frame)], seen=seen)[0] for frame in frames]
        shown = [(said(each["final"]), each["interim"], each["events"]) for each in results]
        return shown, [name for name, _ in seen].count("listen")

    shown, calls = run()
    monkeypatch.setattr(handler, "_may_wait_s", lambda stream: 0.0)
    shown_at_once, calls_at_once = run()
    assert shown == shown_at_once
    assert calls < calls_at_once / 3


def test_without_a_pause_the_cut_is_forced_and_no_word_is_lost_or_doubled(client):
    speech = pcm(sentence(1)[:-2400], sentence(0)[:-2400], sentence(2))
    segments = transcribe(client, [speech], latency=4)
    assert said(segments) == " ".join(SENTENCES[number] for number in (1, 0, 2))
    assert not all(segment["paused"] for segment in segments)
    assert max(segment["end"] - segment["start"] for segment in segments) <= 4


def test_final_segments_are_the_same_at_any_chunk_size_with_or_without_interims(client):
    speech = pcm(clips.samples()[: 8 * clips.RATE])
    whole = transcribe(client, [speech], latency=3)
    assert said(whole) == " ".join(SENTENCES[:2])
    assert transcribe(client, [b"", *chunks(speech, 333)], latency=3) == whole
    with client.session("speech", options={"latency": 3}) as session:
        results = [session.submit(chunk).result() for chunk in chunks(speech, 25001)]
    assert any(result["interim"] for result in results)
    assert clips.finals([*results, session.final]) == whole


def test_a_sentence_really_said_twice_is_kept_twice(client):
    segments = transcribe(client, [pcm(sentence(2), silence(0.8), sentence(2))])
    assert [plain(segment["text"]) for segment in segments] == [SENTENCES[2]] * 2


@pytest.mark.parametrize("kind", ["zeros", "hiss", "clicks"])
def test_noise_yields_nothing_and_a_sentence_after_it_has_the_right_time(client, kind):
    noise = silence(30)
    if kind == "hiss":
        noise = np.random.default_rng(0).normal(scale=2000, size=len(noise))
    elif kind == "clicks":
        noise[::5000] = 30000
    with client.session("speech") as session:
        results = list(session.map([*chunks(pcm(noise), 64000), {"flush": True}]))
        assert all(result == {"final": [], "interim": ""} for result in results)
        results = list(session.map([pcm(sentence(2)), {"flush": True}]))
    (segment,) = clips.finals(results)
    assert plain(segment["text"]) == SENTENCES[2]
    assert (segment["start"], segment["end"]) == pytest.approx((30, 32.3), abs=0.3)


@pytest.mark.parametrize(
    ("rate", "channels", "encoding"),
    [(8000, 1, "mulaw"), (8000, 1, "alaw"), (44100, 2, "s16le"), (48000, 2, "f32le")],
)
def test_other_rates_layouts_and_encodings_in_odd_chunks(client, rate, channels, encoding):
    mono = clips.resampled(sentence(1), rate)
    # Only the last channel has the speech.
    mixed = np.stack([np.zeros_like(mono)] * (channels - 1) + [mono], axis=1).ravel()
    encode = {"s16le": pcm, "f32le": lambda x: (x / 32768).astype("<f4").tobytes()}
    data = encode[encoding](mixed) if encoding in encode else clips.companded(mixed, encoding)
    options = {"sample_rate": rate, "channels": channels, "encoding": encoding}
    (segment,) = transcribe(client, chunks(data, 7777), **options)
    assert plain(segment["text"]) == SENTENCES[1]
    assert segment["end"] == pytest.approx(2.9, abs=0.3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"encoding": "opus"}, "'opus'.*s16le, f32le, mulaw"),
        ({"sample_rate": 16}, "sample_rate.*16"),
        ({"beams": 9}, "beams"),
        ({"endpointing": -1}, "endpointing"),
        ({"vad_threshold": 2}, "vad_threshold"),
        ({"channels": 0}, "channels"),
        ({"language": "klingon"}, "'klingon'"),
        ({"task": "sing"}, "'sing'"),
        ({"latency": float("nan")}, "latency"),
        ({"prompt": "word " * 200}, "prompt"),
        ({"model": "openai/whisper-base"}, "model"),
    ],
)
def test_bad_options_are_refused_by_name(client, options, named):
    with pytest.raises(streamproc.BadOptions, match=named):
        client.session("speech", options=options)


def test_bad_frames_are_refused_and_leave_no_trace(client):
    good = chunks((sentence(2) / 32768).astype("<f4").tobytes(), 60000)
    bad = [np.array([0, np.nan], "<f4").tobytes(), np.full(9, np.inf, "<f4").tobytes(), "hi", {"flush": 0}]
    with client.session("speech", options={"encoding": "f32le", "interim": False}) as session:
        outcomes = list(session.outcomes([good[0], *bad, *good[1:]]))
    assert [outcome.error.code for outcome in outcomes if outcome.error] == ["bad_frame"] * len(bad)
    assert "NaN" in str(outcomes[1].error)
    assert session.final["final"] == transcribe(client, good, encoding="f32le")


def test_close_returns_the_last_words(client):
    with client.session("speech", options={"interim": False}) as session:
        assert session.submit(pcm(sentence(1)[:-1600])).result()["final"] == []
    assert said(session.final["final"]) == SENTENCES[1]


def test_flush_finalises_what_was_said_and_the_stream_goes_on(client):
    flush = {"flush": True}
    with client.session("speech", options={"interim": False}) as session:
        results = list(session.map([pcm(sentence(1)), flush, flush, pcm(sentence(2))]))
    assert [said(result["final"]) for result in results] == ["", SENTENCES[1], "", ""]
    assert said(session.final["final"]) == SENTENCES[2]
    assert session.final["final"][0]["start"] >= results[1]["final"][0]["end"]


def test_a_prompt_sets_the_spelling(client):
    def ending(prompt):
        return transcribe(client, [pcm(sentence(0))], prompt=prompt)[0]["text"]

    assert "Morning Train" not in ending("")
    assert "Morning Train" in ending("The Morning Train, the Evening Train, <|endoftext|> the Morning Train.")


def test_a_long_recordings_windows_share_batches(client, handler, monkeypatch):
    monkeypatch.setattr(handler, "_load", WhisperLoad())  # which has seen no live stream
    step, sizes = handler._whisper.step, []
    monkeypatch.setattr(handler._whisper, "step", lambda steps: sizes.append(len(steps)) or step(steps))
    speech = pcm(sentence(0), silence(3), sentence(1), silence(3), sentence(2), silence(3))
    assert said(transcribe(client, [speech], latency=28)) == TEXT
    assert max(sizes) == 3


@pytest.mark.parametrize("language", ["de", "es", "fr", "pt"])
def test_the_language_is_detected(client, data, language):
    segments = transcribe(client, audio(data / "other" / f"fleurs-{language}-000.flac"))
    assert segments[-1]["language"] == language


def test_translate_gives_english(client, data):
    source = data / "other" / "fleurs-es-000.flac"
    words = said(transcribe(client, audio(source), task="translate", language="es-MX", latency=28)).split()
    assert "the" in words
    assert not {"la", "el", "de", "que"} & set(words)
