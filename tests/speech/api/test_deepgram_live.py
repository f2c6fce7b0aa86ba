import hashlib
import json

import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tests.gateway.clients import dial, replies, reply, status
from tests.servers import eventually
from tests.speech.api.clients import KEY, checked, listen, seconds, stereo
from tests.speech.api.handlers import STAND_IN

CLOSE = '{"type": "CloseStream"}'


def text(message):
    return checked(message).channel.alternatives[0].transcript


def summary(message):
    return text(message), message.is_final, message.from_finalize, message.start, message.duration


def story(message):
    if checked(message).type != "Results":
        return message.type
    return (
        text(message)
        + (" <end>" if message.speech_final else "")
        + ("" if message.is_final else " <interim>")
    )


def play(server, chunks, **parameters):
    with listen(server, **parameters) as live:
        for chunk in chunks:
            live.send_media(seconds(chunk) if isinstance(chunk, str) else chunk)
            live.send_keep_alive()
        live.send_close_stream()
        return list(live)


def test_interim_and_final_results_then_metadata(server):
    audio = ["Hello", " World.", "", "And then"]
    *results, metadata = play(server, audio, encoding="linear16", sample_rate=16000, interim_results=True)
    assert [(*summary(each), each.speech_final) for each in results] == [
        ("Hello", False, False, 0, 1, False),
        ("Hello World.", True, False, 0, 2, False),
        ("", True, False, 2, 0, True),
        ("And then", False, False, 2, 2, False),
        ("And then", True, False, 3, 1, True),
    ]
    best = results[1].channel.alternatives[0]
    words = [(each.word, each.punctuated_word, each.start, each.confidence) for each in best.words]
    assert words == [("hello", "Hello", 0, 0.5), ("world", "World.", 1, 0.5)] and best.confidence == 0.5
    assert results[0].channel.alternatives[0].words[0].word == "hello"
    assert (checked(metadata).duration, metadata.sha256) == (4, hashlib.sha256(seconds(*audio)).hexdigest())
    assert metadata.request_id == results[0].metadata.request_id


def test_finalize_is_always_answered_and_the_stream_goes_on(server):
    with listen(server) as live:
        live.send_media(seconds("half a"))
        live.send_finalize()
        assert summary(live.recv()) == ("half a", True, True, 0, 1)
        live.send_finalize()
        assert summary(live.recv()) == ("", True, True, 1, 0)
        live.send_media(seconds("More."))
        assert summary(live.recv()) == ("More.", True, False, 1, 1)


@pytest.mark.parametrize(
    ("parameters", "size", "options"),
    [
        ({"encoding": "mulaw", "sample_rate": 8000, "language": "fr"}, 8000, {"language": "fr"}),
        ({"encoding": "alaw", "sample_rate": 8000}, 8000, {"encoding": "alaw", "sample_rate": 8000}),
        ({"encoding": "linear32", "language": "multi"}, 64000, {"encoding": "f32le", "language": "auto"}),
        ({"model": "../folder", "diarize": False, "query": {"filler_words": "true"}}, 32000, {"model": None}),
        ({"endpointing": 300}, 32000, {"endpointing": 0.3, "prompt": None}),
        (
            {"keyterm": ["Ada Lovelace", "10:30"], "keywords": ["Zoë:1.5", "um:-2", "Bo"]},
            32000,
            {"prompt": "Ada Lovelace, 10:30, Zoë, Bo", "trim_prompt": True},
        ),
    ],
)
def test_parameters_become_options(server, parameters, size, options):
    given = json.loads(text(play(server, [seconds("options", size=size)], **parameters)[0]))
    assert {name: given.get(name) for name in options} == options


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        # A sound without words is ended too, or LiveKit would take its user to be speaking for good.
        ({"vad_events": True}, "SpeechStarted|One <end>|SpeechStarted|Two <end>|SpeechStarted| <end>"),
        ({"endpointing": 2000}, "One Two <end>"),
        ({"endpointing": False}, "One|Two"),
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
def test_turns_are_marked_however_the_audio_is_chunked(server, parameters, expected, at_once):
    audio = ["One", "", " Two", "", "", "~", "", ""]
    *messages, _ = play(server, [seconds(*audio)] if at_once else audio, **parameters)
    assert "|".join(map(story, messages)) == expected


def test_utterance_end_follows_a_gap_once(server):
    audio = ["One.", "", "Two.", "~", "", "", "", ""]
    messages = play(server, audio, interim_results=True, utterance_end_ms=1500)
    ends = [at for at, each in enumerate(messages) if each.type == "UtteranceEnd"]
    assert [checked(messages[at]).last_word_end for at in ends] == [3]


def test_each_channel_has_its_own_results(server):
    with listen(server, channels=2, multichannel=True, vad_events=True) as live:
        live.send_media(stereo(seconds("Left", ""), seconds("", "Right")))
        live.send_finalize()
        live.send_close_stream()
        *messages, metadata = live
    assert [(each.channel, each.timestamp) for each in messages if each.type != "Results"] == [
        ([0, 2], 0),
        ([1, 2], 1),
    ]
    results = [
        (each.channel_index, text(each), each.from_finalize) for each in messages if each.type == "Results"
    ]
    assert results == [([0, 2], "Left", False), ([0, 2], "", True), ([1, 2], "Right", True)]
    assert metadata.channels == 2


def test_a_detected_language_is_named(server):
    best = play(server, ["Hallo."], language="multi")[0].channel.alternatives[0]
    assert best.languages == ["de"] and best.words[0].language == "de"


@pytest.mark.parametrize(
    ("parameters", "code", "words"),
    [
        ({"key": "wrong"}, 401, "API key"),
        ({"diarize": True, "redact": "pci", "callback": "x"}, 400, "callback, diarize, redact"),
        ({"encoding": "speex"}, 400, "'speex'"),
        ({"encoding": "é\r\nX: y"}, 400, "not supported"),
        ({"sample_rate": 0}, 400, "sample_rate"),
        ({"endpointing": "soon"}, 400, "endpointing"),
        ({"utterance_end_ms": 1000}, 400, "interim_results"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, parameters, code, words):
    with pytest.raises(InvalidStatus) as refused, listen(server, **parameters):
        pass
    answer = refused.value.response
    assert answer.status_code == code and "X" not in answer.headers
    assert words in answer.headers["dg-error"] and words.encode() in answer.body


@pytest.mark.parametrize(
    ("query", "audio", "code", "words"),
    [
        ("language=xx", None, 1008, "language 'xx'"),
        ("encoding=opus", b"\x78\x01 a bare packet", 1008, "WebM or Ogg"),
        ("", seconds("fail"), 1011, "the model broke"),
    ],
    ids=["options", "audio", "handler"],
)
def test_a_later_refusal_is_in_the_close_frame(server, query, audio, code, words):
    with dial(server, f"/v1/listen?{query}", KEY) as live:
        if audio:
            live.send(audio)
        assert words in reply(live)["description"]
        with pytest.raises(ConnectionClosedError, match=f"{code}.*{words}"):
            live.recv()
    eventually(lambda: not status(server, KEY)["handlers"]["speech"]["streams"])


def test_stray_messages_cost_no_words(server):
    with dial(server, "/v1/listen", KEY) as live:
        for message in [seconds("Kept"), '{"type": "Configure"}', "not JSON", CLOSE]:
            live.send(message)
        unknown, garbled, result, _ = replies(live)
    assert "'Configure' is not supported" in unknown["description"] and garbled["type"] == "Error"
    assert result["channel"]["alternatives"][0]["transcript"] == "Kept"


def test_a_browser_presents_its_key_as_deepgram_does(server):
    offers = ["token", KEY, "x-deepgram-session-id", "0c7d3a52-5c41-4f0b-9d57-1f2f6f0a8e11"]
    with dial(server, "/v1/listen", subprotocols=offers) as live:
        live.send(CLOSE)
        assert live.subprotocol == "token"
        assert reply(live)["request_id"] == live.response.headers["dg-request-id"]


def test_keep_alive_holds_off_the_idle_limit(serve):
    server = serve(STAND_IN, "--idle-seconds", 3)
    with listen(server) as kept:
        kept.send_finalize()
        kept.recv()
        with dial(server, "/v1/listen") as silent:
            eventually(lambda: kept.send_keep_alive() or silent.close_code)
            assert reply(silent)["variant"] == "idle"
        kept.send_media(seconds("Here."))
        assert text(kept.recv()) == "Here."
