import base64
import json
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosedError

import streamproc
from tests.gateway.clients import dial, reply
from tests.speech.api.clients import KEY, checked, openai, seconds

MANUAL = {"turn_detection": None}
INTENT = {"intent": "transcription"}
ITEM = ["committed", "added", "delta", "completed"]


@pytest.fixture(scope="module")
def client(server):
    with openai(server) as client:
        yield client


@contextmanager
def session(client, **input):
    with client.realtime.connect(extra_query=INTENT) as live:
        assert checked(live.recv()).type == "session.created"
        assert update(live, **input).type == "session.updated"
        yield live


def update(live, **input):
    live.session.update(session={"type": "transcription", "audio": {"input": input}}, event_id="mine")
    return checked(live.recv())


def say(live, *texts, size=48000):
    live.input_audio_buffer.append(audio=base64.b64encode(seconds(*texts, size=size)).decode())


def until(live, last="completed"):
    events = [checked(live.recv())]
    while not events[-1].type.endswith(last):
        assert events[-1].type != "error", events[-1]
        events.append(checked(live.recv()))
    return events


def kinds(events):
    return [each.type.rpartition(".")[2] for each in events]


def test_each_commit_is_an_item_whatever_pauses_it_has(client):
    with session(client, **MANUAL) as live:
        say(live, "One.", "", "", "Two")
        live.input_audio_buffer.commit()
        say(live, "")
        live.input_audio_buffer.commit()
        first, second = until(live), until(live)
    assert kinds(first) == ["committed", "added", "delta", "delta", "completed"]
    assert [each.delta for each in first[2:4]] == ["One.", " Two"]
    assert (first[-1].transcript, first[-1].usage.seconds) == ("One. Two", 4)
    assert {first[1].item.id, *(each.item_id for each in first[2:])} == {first[0].item_id}
    assert (first[0].previous_item_id, second[0].previous_item_id) == (None, first[0].item_id)
    assert (second[-1].transcript, second[-1].usage.seconds) == ("", 1)


@pytest.mark.parametrize("at_once", [False, True])
def test_server_vad_commits_each_turn(client, at_once):
    audio = ["", "One", "", " two", "", "", "Three", "", ""]
    turns = {"type": "server_vad", "silence_duration_ms": 1500, "prefix_padding_ms": 200}
    with session(client, turn_detection=turns) as live:
        for texts in [audio] if at_once else zip(audio):
            say(live, *texts)
        first, second = until(live), until(live)
    assert kinds(first) == kinds(second) == ["speech_started", "speech_stopped", *ITEM]
    heard = [(each[0].audio_start_ms, each[1].audio_end_ms, each[-1].transcript) for each in (first, second)]
    assert heard == [(800, 5500, "One two"), (5800, 8500, "Three")]
    assert first[0].item_id == first[-1].item_id != second[0].item_id


def test_a_commit_within_a_turn_makes_one_item(client):
    with session(client) as live:
        say(live, "One")
        live.input_audio_buffer.commit()
        live.input_audio_buffer.clear()
        assert kinds(until(live, "cleared")) == ["speech_started", "speech_stopped", *ITEM, "cleared"]


def test_cleared_audio_is_forgotten_and_an_empty_commit_is_an_error(client):
    with session(client, **MANUAL) as live:
        say(live, "Secret.", "More")
        live.input_audio_buffer.clear()
        assert live.recv().type == "input_audio_buffer.cleared"
        live.input_audio_buffer.commit(event_id="empty")
        error = checked(live.recv()).error
        assert (error.code, error.event_id) == ("input_audio_buffer_commit_empty", "empty")
        say(live, "Kept")
        live.input_audio_buffer.commit()
        assert until(live)[-1].transcript == "Kept"


def test_a_streaming_model_gets_deltas_before_its_commit(client):
    with session(client, transcription={"model": "gpt-realtime-whisper"}) as live:
        say(live, "One.", "")
        assert live.recv().delta == "One."
        live.input_audio_buffer.commit()
        assert kinds(until(live)) == ["committed", "added", "completed"]


def test_an_update_loses_no_audio_and_keeps_what_it_does_not_name(client):
    with session(client, transcription={"language": "fr", "prompt": "Ada"}, **MANUAL) as live:
        say(live, "Before")
        change = {"format": {"type": "audio/pcmu"}, "transcription": {"languages": ["de"]}}
        live.session.update(session={"type": "transcription", "audio": {"input": change}})
        say(live, "options", size=8000)
        live.input_audio_buffer.commit()
        updated, *_, done = until(live)
    assert updated.session.audio.input.format.type == "audio/pcmu" and done.usage.seconds == 2
    options = json.loads(done.transcript.removeprefix("Before "))
    assert options.items() >= {"encoding": "mulaw", "language": "de", "prompt": "Ada"}.items()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"transcription": {"language": "xx"}}, "language 'xx'"),
        ({"format": {"type": "audio/speex"}}, "audio/speex"),
        ({"turn_detection": {"type": "server_vad", "threshold": 2}}, "threshold"),
        ({"transcription": {"prompt": "a" * 70_000}}, "65536 bytes"),
    ],
)
def test_a_refused_update_changes_nothing(client, change, words):
    with session(client, **MANUAL) as live:
        say(live, "Before")
        error = update(live, **change).error
        assert words in error.message and error.event_id == "mine"
        say(live, " after")
        live.input_audio_buffer.commit()
        assert until(live)[-1].transcript == "Before after"


def test_the_beta_dialect(server, client):
    client = client.with_options(websocket_base_url=f"{server.url}/v1")
    with client.beta.realtime.connect(model="any", extra_query=INTENT) as live:
        assert live.recv().type == "transcription_session.created"
        settings = {"input_audio_format": "g711_alaw", "turn_detection": {"type": "semantic_vad"}}
        live.transcription_session.update(
            session=settings | {"include": ["item.input_audio_transcription.logprobs"]}
        )
        updated = live.recv()
        assert (updated.type, updated.session.input_audio_format) == (
            "transcription_session.updated",
            "g711_alaw",
        )
        say(live, "Hello.", "", size=8000)
        events = until(live)
    assert "conversation.item.created" in [each.type for each in events]
    assert (events[-1].transcript, events[-1].logprobs[0].token) == ("Hello.", "Hello.")


def test_stray_events_get_errors_and_a_failure_ends_the_session(server):
    offers = ["realtime", f"openai-insecure-api-key.{KEY}"]
    with dial(server, "/v1/realtime?model=any", subprotocols=offers) as live:
        assert live.subprotocol == "realtime" and reply(live)["type"] == "session.created"
        for message, words in [
            (b"\0\xff", "an event is JSON"),
            ('{"type": "input_audio_buffer.append", "audio": "*"}', "base64"),
            ('{"type": "input_audio_buffer.append"}', "no audio"),
            ('{"type": "response.create"}', "'response.create' is not supported"),
            ('{"type": "session.update"}', "must be an object"),
            ('{"type": "session.update", "session": {"audio": 7}}', "not valid"),
            ('{"type": "session.update", "session": {"type": "realtime"}}', "only transcribes"),
        ]:
            live.send(message)
            assert words in reply(live)["error"]["message"]
        audio = base64.b64encode(seconds("fail", size=48000)).decode()
        live.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        assert reply(live)["error"]["type"] == "server_error"
        with pytest.raises(ConnectionClosedError, match=r"1011.*the model broke"):
            live.recv()


def test_an_update_reopens_the_same_id_and_so_keeps_its_place_on_a_full_server(server, client):
    with streamproc.connect(server.url, api_key=KEY) as native, session(client) as live:
        (before,) = [each for each in native.streams("speech") if each["id"] == update(live).session.id]
        assert update(live, transcription={"language": "de"}).type == "session.updated"
        (after,) = [each for each in native.streams("speech") if each["id"] == before["id"]]
    assert after["uid"] != before["uid"]
