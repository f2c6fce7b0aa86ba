import hashlib
import re
import socket
from contextlib import contextmanager

import pytest
from deepgram import DeepgramClient, DeepgramClientEnvironment
from deepgram.listen.v1.types import ListenV1Metadata, ListenV1Results
from websockets.exceptions import ConnectionClosedError, InvalidStatus

import streamproc
from tests.frontdoor.clients import dial, replies, reply, status
from tests.frontdoor.handlers import SPEECH
from tests.servers import ROOT, eventually

CLOSE = '{"type": "CloseStream"}'


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Deepgram's SDK must never find its own service, nor a proxy."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a client tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr("websockets.sync.client.get_proxy", lambda uri: None)


@contextmanager
def listen(server, key="secret-a", model="nova-3", **parameters):
    urls = DeepgramClientEnvironment(
        base=server.http, production=server.url, agent=server.url, agent_rest=server.http
    )
    with DeepgramClient(api_key=key, environment=urls).listen.v1.connect(model=model, **parameters) as live:
        yield live


def second(text=""):
    return text.encode().ljust(32000, b"\0")


def summary(message):
    """The SDK builds messages unchecked, so check here that each has all that its type requires."""
    ListenV1Results.model_validate(message.model_dump(exclude_unset=True))
    text = message.channel.alternatives[0].transcript
    return text, message.is_final, message.from_finalize, message.start, message.duration


def test_interim_and_final_results_then_metadata(keyed):
    audio = [second("Hello,"), second(), second(" World."), second("And then")]
    with listen(
        keyed, encoding="linear16", sample_rate=16000, interim_results=True, smart_format=True
    ) as live:
        for chunk in audio:
            live.send_media(chunk)
            live.send_keep_alive()
        live.send_close_stream()
        *results, metadata = live
    assert [summary(each) for each in results] == [
        ("Hello,", False, False, 0, 1),
        ("Hello, World.", True, False, 0, 3),
        ("And then", False, False, 3, 1),
        ("And then", True, False, 3, 1),
    ]
    assert [each.speech_final for each in results] == [False, True, False, True]
    words = results[1].channel.alternatives[0].words
    assert [(each.word, each.punctuated_word) for each in words] == [("hello", "Hello,"), ("world", "World.")]
    ListenV1Metadata.model_validate(metadata.model_dump(exclude_unset=True))
    assert (metadata.duration, metadata.sha256) == (4, hashlib.sha256(b"".join(audio)).hexdigest())
    assert metadata.request_id == results[0].metadata.request_id


def test_finalize_is_always_answered_and_the_stream_goes_on(keyed):
    with listen(keyed) as live:
        live.send_media(second("half a"))
        live.send_finalize()
        assert summary(live.recv()) == ("half a", True, True, 0, 1)
        live.send_finalize()
        assert summary(live.recv()) == ("", True, True, 1, 0)
        live.send_media(second("More."))
        assert summary(live.recv()) == ("More.", True, False, 1, 1)


@pytest.mark.parametrize(
    ("parameters", "about", "seconds"),
    [
        ({"encoding": "mulaw", "sample_rate": 8000, "language": "fr"}, "mulaw fr.", 4),
        ({"encoding": "linear32", "channels": 2, "language": "multi"}, "f32le auto.", 0.25),
        # The handler would refuse an option named model.
        ({"model": "../some/folder", "diarize": False}, "s16le en.", 1),
    ],
)
def test_parameters_become_options(keyed, parameters, about, seconds):
    with listen(keyed, **parameters) as live:
        live.send_media(second("about"))
        live.send_close_stream()
        result, metadata = live
    assert (summary(result)[0], metadata.duration) == (about, seconds)


def test_utterance_end_follows_a_gap_once(keyed):
    with listen(keyed, interim_results=True, utterance_end_ms=1500) as live:
        for text in ["One.", "", "Two.", "", "", "", ""]:
            live.send_media(second(text))
        live.send_close_stream()
        messages = list(live)
    assert [each.type for each in messages] == ["Results", "Results", "UtteranceEnd", "Metadata"]
    assert messages[2].last_word_end == 3


@pytest.mark.parametrize(
    ("parameters", "code", "words"),
    [
        ({"key": "wrong"}, 401, "API key"),
        ({"diarize": True, "redact": "pci", "callback": "x"}, 400, "callback, diarize, redact"),
        ({"encoding": "opus"}, 400, "'opus'"),
        ({"encoding": "é\r\nX: y"}, 400, "not supported"),
        ({"sample_rate": 0}, 400, "sample_rate"),
        ({"utterance_end_ms": 1000}, 400, "interim_results"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(keyed, parameters, code, words):
    with pytest.raises(InvalidStatus) as refused, listen(keyed, **parameters):
        pass
    answer = refused.value.response
    assert answer.status_code == code and "X" not in answer.headers
    assert words in answer.headers["dg-error"] and words.encode() in answer.body


@pytest.mark.parametrize(
    ("query", "audio", "code", "words"),
    [
        ("language=xx", None, 1008, "language 'xx'"),
        ("", b"\x1a\x45\xdf\xa3 and so on", 1008, "WebM audio is not supported"),
        ("", b"fail", 1011, "the model broke"),
    ],
)
def test_a_later_refusal_is_in_the_close_frame(keyless, query, audio, code, words):
    with dial(keyless, f"/v1/listen?{query}") as live:
        if audio:
            live.send(audio)
        assert words in reply(live)["description"]
        with pytest.raises(ConnectionClosedError, match=f"{code}.*{words}"):
            live.recv()
    eventually(lambda: not status(keyless)["handlers"]["speech"]["streams"])


def test_stray_messages_cost_no_words(keyless):
    with dial(keyless, "/v1/listen") as live:
        for message in [b"Kept", '{"type": "Configure"}', "not JSON", CLOSE]:
            live.send(message)
        unknown, garbled, result, _ = replies(live)
    assert "'Configure' is not supported" in unknown["description"] and garbled["type"] == "Error"
    assert result["channel"]["alternatives"][0]["transcript"] == "Kept"


def test_a_browser_presents_its_key_as_deepgram_does(keyed):
    with dial(keyed, "/v1/listen", subprotocols=["token", "secret-a"]) as live:
        live.send(CLOSE)
        assert live.subprotocol == "token"
        assert reply(live)["request_id"] == live.response.headers["dg-request-id"]


def test_keep_alive_holds_off_the_idle_limit(serve):
    server = serve(SPEECH, "--idle-seconds", 1)
    with listen(server) as kept:
        kept.send_finalize()
        kept.recv()
        with dial(server, "/v1/listen") as silent:
            eventually(lambda: kept.send_keep_alive() or silent.close_code)
            assert reply(silent)["variant"] == "idle"
        kept.send_media(second("Here."))
        assert summary(kept.recv())[0] == "Here."


def test_the_manuals_example(keyless, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(from deepgram.*?)```", (ROOT / "docs/other-clients.md").read_text(), re.S)[
        1
    ]
    (tmp_path / "speech.raw").write_bytes(second("It works"))
    monkeypatch.chdir(tmp_path)
    exec(code.replace(":8765", f":{keyless.port}"), {})
    assert capsys.readouterr().out == "It works\n"


def test_real_speech_matches_the_native_protocol(serve):
    server = serve("speech", "--set", "speech.model=openai/whisper-tiny")
    audio = list(streamproc.media.audio(ROOT / "sessions/streamproc_speech/sample.ogg"))
    with (
        streamproc.connect(server.url) as client,
        client.session("speech", options={"language": "en"}) as session,
    ):
        native = [each for result in session.map([*audio, {"flush": True}]) for each in result["final"]]
    with listen(server, encoding="linear16", sample_rate=16000, interim_results=True) as live:
        live.send_media(b"".join(audio)[:96000])
        first = live.recv()  # the first sentence is not over, and even a busy model owes an interim
        assert summary(first)[0] and not first.is_final
        live.send_media(b"".join(audio)[96000:])
        live.send_finalize()
        live.send_close_stream()
        *results, _ = live
    finals = [each.channel.alternatives[0] for each in results if each.is_final]
    text = " ".join(each["text"] for each in native)
    assert len(text.split()) > 10
    assert " ".join(each.transcript for each in finals).strip() == text
    assert " ".join(word.punctuated_word for each in finals for word in each.words) == text
    assert [each.from_finalize for each in results].count(True) == 1
