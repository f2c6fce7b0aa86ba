import json

import httpx
import pytest
from openai import APIError, AuthenticationError, BadRequestError, NotFoundError

from tests.gateway.clients import bearer
from tests.speech.api.clients import KEY, checked, encoded, openai, seconds, stereo

TALK = encoded(seconds("Hello there.", "", "", "<b> & bye"))
TEXT = "Hello there. <b> & bye"


@pytest.fixture(scope="module")
def client(server):
    with openai(server) as client:
        yield client


def transcribe(client, file=TALK, **fields):
    return client.audio.transcriptions.create(model="whisper-1", file=("a.wav", file), **fields)


def test_json_and_text(client):
    answer = checked(transcribe(client, include=["logprobs"]))
    assert (answer.text, answer.usage.seconds, answer.languages[0].code) == (TEXT, 4, "en")
    assert "".join(each.token for each in answer.logprobs) == TEXT
    assert answer.logprobs[0].logprob == pytest.approx(-0.693, abs=0.001)
    assert transcribe(client, response_format="text") == TEXT + "\n"


def test_verbose_json_has_segment_and_word_times(client):
    granularities = ["word", "segment"]
    answer = checked(
        transcribe(client, response_format="verbose_json", timestamp_granularities=granularities)
    )
    assert (answer.text, answer.language, answer.duration) == (TEXT, "english", 4)
    segments = [(each.id, each.text, each.start, each.end, each.avg_logprob) for each in answer.segments]
    assert segments == [(0, " Hello there.", 0, 1, -0.7), (1, " <b> & bye", 3, 4, -0.7)]
    assert [(each.word, each.start, each.end) for each in answer.words[:2]] == [
        ("Hello", 0, 0.5),
        ("there.", 0.5, 1),
    ]
    assert transcribe(client, response_format="verbose_json").words is None


def test_subtitles(client):
    srt, vtt = (transcribe(client, response_format=format) for format in ("srt", "vtt"))
    assert srt.startswith("1\n00:00:00,000 --> ") and "\nHello there.\n\n2\n00:00:03,000 --> " in srt
    assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> ") and vtt.endswith("\n&lt;b&gt; &amp; bye\n\n")


def test_silence_is_an_empty_transcript(client):
    silence = encoded(seconds(""))
    assert checked(transcribe(client, silence, response_format="verbose_json")).segments == []
    assert [each.text for each in transcribe(client, silence, stream=True)] == [""]


def test_a_streams_deltas_add_up_to_its_text(client):
    file = encoded(seconds("One.", "Two.", "你好。", "再见。"))
    *deltas, done = map(checked, transcribe(client, file, stream=True))
    assert [each.delta for each in deltas] == ["One.", " Two.", " 你好。", "再见。"]
    assert (done.type, done.text) == ("transcript.text.done", "One. Two. 你好。再见。")


def test_a_stream_fails_with_a_status_before_its_first_words_and_with_an_event_after(client):
    with pytest.raises(BadRequestError, match="'xx'"):
        transcribe(client, stream=True, language="xx")
    events = transcribe(client, encoded(seconds("One.", *[""] * 8, "fail")), stream=True)
    assert next(events).delta == "One."
    with pytest.raises(APIError, match="the model broke"):
        next(events)


def test_split_channels_are_labelled(client):
    call = encoded(stereo(seconds("Hi.", "", "", "Bye."), seconds("", "Yes.", "No.", "")), layout="stereo")
    split = {"extra_body": {"split_channels": True}}
    answer = transcribe(client, call, response_format="verbose_json", **split)
    assert answer.text == "[Channel 0] Hi.\n[Channel 1] Yes. No.\n[Channel 0] Bye."
    assert [each.channel for each in answer.segments] == [0, 1, 1, 0]
    assert "<v Channel 1>Yes." in transcribe(client, call, response_format="vtt", **split)


def test_fields_become_options(client):
    file = encoded(seconds("options"))
    strategy = {"type": "server_vad", "threshold": 0.25, "silence_duration_ms": 300}
    fields = {
        "prompt": "Größe.",
        "keywords": ["Ada", "Bo"],
        "temperature": 0.2,
        "chunking_strategy": strategy,
    }
    options = json.loads(transcribe(client, file, languages=["de"], **fields).text)
    wanted = {"language": "de", "prompt": "Größe. Ada, Bo", "vad_threshold": 0.25}
    assert options.items() >= wanted.items()
    answer = checked(client.audio.translations.create(model="any", file=file, response_format="verbose_json"))
    assert json.loads(answer.text).items() >= {"task": "translate", "language": "auto"}.items()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"known_speaker_names": ["Ada"]}, "known_speaker_names"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"prompt": "a" * 70_000}, "prompt"),
        ({"keywords": ["a"] * 1001}, "keywords"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_parameter(client, fields, param):
    with pytest.raises(BadRequestError) as refused:
        transcribe(client, **fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")


def part(name, value, more=b""):
    return b'--B\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n' % (name, more, value)


def post(server, body, content_type="multipart/form-data; boundary=B"):
    headers = bearer(KEY) | {"Content-Type": content_type}
    return httpx.post(f"{server.http}/v1/audio/transcriptions", content=body, headers=headers, verify=False)


@pytest.mark.parametrize(
    "name",
    ["Größe 你好.wav".encode(), b"caf\xe9.wav", b"a;b;c.wav", b"C:\\calls\\", b'say "hi".wav', b"../x", b""],
)
def test_the_files_name_and_its_place_in_the_form_do_not_matter(server, name):
    fields = part(b"language", b"") + part(b"response_format", b"text")
    answer = post(server, part(b"file", TALK, b'; filename="%s"' % name) + fields + b"--B--\r\n")
    assert answer.text == TEXT + "\n"


@pytest.mark.parametrize(
    ("body", "content_type", "words"),
    [
        (b"{}", "application/json", "must be multipart/form-data"),
        (b"--B--\r\n", "multipart/form-data", "not valid multipart"),
        (b"", None, "not valid multipart"),
        (b"x" * 2**20, None, "not valid multipart"),
        (part(b"file", TALK)[:9000], None, "cut short"),
        (part(b"prompt", b"\xff") + b"--B--\r\n", None, "UTF-8"),
        (part(b"model", b"any") + b"--B--\r\n", None, "no field 'file'"),
        (part(b"file", TALK) * 2 + b"--B--\r\n", None, "one file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_form_is_refused(server, body, content_type, words):
    answer = post(server, body, *filter(None, [content_type]))
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]


def test_models_and_keys(server, client):
    assert [checked(each).id for each in client.models.list()] == ["speech", "whisper-1"]
    assert client.models.retrieve("whisper-1").id == "whisper-1"
    with pytest.raises(NotFoundError, match="no model 'a/b'"):
        client.models.retrieve("a/b")
    with pytest.raises(AuthenticationError) as refused:
        openai(server, "wrong").models.list()
    assert refused.value.code == "invalid_api_key"
