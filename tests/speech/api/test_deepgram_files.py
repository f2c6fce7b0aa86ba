import hashlib

import pytest
from deepgram.core.api_error import ApiError

from tests.speech.api.clients import checked, deepgram, encoded, seconds, stereo


def transcribe(server, file, **parameters):
    return checked(deepgram(server).listen.v1.media.transcribe_file(request=file, **parameters))


def test_a_transcript_with_utterances_and_paragraphs(server):
    file = encoded(seconds("Hallo you.", "Hallo again.", "", "", "Bye."))
    chunks = iter([file[:99], file[99:]])
    answer = transcribe(server, chunks, smart_format=True, utterances=True, detect_language=True)
    assert (answer.metadata.duration, answer.metadata.sha256) == (5, hashlib.sha256(file).hexdigest())
    (channel,) = answer.results.channels
    (best,) = channel.alternatives
    assert (best.transcript, best.confidence) == ("Hallo you. Hallo again. Bye.", 0.5)
    assert channel.detected_language == "de" and (best.words[-1].word, best.words[-1].start) == ("bye", 4)
    utterances = [(each.transcript, each.start, each.end) for each in answer.results.utterances]
    assert utterances == [("Hallo you. Hallo again.", 0, 2), ("Bye.", 4, 5)]
    sentences = [[each.text for each in paragraph.sentences] for paragraph in best.paragraphs.paragraphs]
    assert sentences == [["Hallo you.", "Hallo again."], ["Bye."]]


def test_bare_samples_with_their_channels_apart(server):
    query = {"additional_query_parameters": {"sample_rate": 16000, "channels": 2}}
    call = stereo(seconds("", ""), seconds("", "Right."))
    answer = transcribe(server, call, encoding="linear16", multichannel=True, request_options=query)
    assert [each.alternatives[0].transcript for each in answer.results.channels] == ["", "Right."]
    assert answer.metadata.channels == 2 and answer.results.utterances is None


@pytest.mark.parametrize(
    ("file", "parameters", "words"),
    [
        (b"", {}, "the file is empty"),
        (b"RIFF", {"diarize": True, "summarize": "v2"}, "summarize, diarize"),
        (b"RIFF", {"utt_split": -1}, "utt_split"),
    ],
)
def test_refusals_name_their_cause(server, file, parameters, words):
    with pytest.raises(ApiError) as refused:
        transcribe(server, file, **parameters)
    assert refused.value.status_code == 400 and words in refused.value.headers["dg-error"]


def test_a_url_is_refused_by_name(server):
    with pytest.raises(ApiError) as refused:
        deepgram(server).listen.v1.media.transcribe_url(url=f"{server.http}/healthz")
    assert refused.value.status_code == 400 and '"url" is not supported' in refused.value.body["err_msg"]
