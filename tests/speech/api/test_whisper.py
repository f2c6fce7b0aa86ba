"""Each protocol against the real handler, which the stand-in only imitates."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.clients import status
from tests.servers import ROOT
from tests.speech.api.clients import KEY, checked, encoded, listen, openai, stereo
from tests.speech.clips import SENTENCES, TEXT, TIMES, chunks, pcm, plain, resampled, samples, silence

AGENTS = [
    "livekit-plugins-deepgram~=1.8.9",
    "livekit-plugins-openai~=1.8.9",
    "pipecat-ai[deepgram,openai]~=1.15.0",
]


def test_a_file_with_word_times_and_a_long_prompt(whisper):
    answer = openai(whisper).audio.transcriptions.create(
        model="whisper-1",
        file=encoded(pcm(samples()), "ipod", "aac", rate=44100),
        prompt="The passengers were waiting at the station. " * 40,
        response_format="verbose_json",
        timestamp_granularities=["word"],
    )
    assert plain(checked(answer).text) == plain(" ".join(each.word for each in answer.words)) == TEXT
    assert answer.language == "english" and answer.duration == pytest.approx(len(samples()) / 16000, abs=0.1)
    assert (answer.words[0].start, answer.words[-1].end) == pytest.approx(
        (TIMES[0][0], TIMES[-1][1]), abs=0.3
    )
    assert all(-1 < each.avg_logprob < 0 for each in answer.segments)


def test_a_live_deepgram_client_is_told_of_damage_and_goes_on(whisper):
    data = bytearray(encoded(pcm(samples()[:64000]), "ogg", "libopus", rate=48000))
    data[list(re.finditer(b"OggS", data))[3].start()] ^= 1
    with listen(whisper) as live:
        live.send_media(bytes(data))
        live.send_close_stream()
        first, *_, metadata = map(checked, live)
    assert [each["message"] for each in first.warnings] == ["the audio is damaged from 0.992 s to 1.992 s"]
    assert metadata.duration == pytest.approx(4, abs=0.05)


def test_realtime_turns(whisper):
    with openai(whisper).realtime.connect(extra_query={"intent": "transcription"}) as live:
        for chunk in chunks(pcm(resampled(samples(), 24000), silence(2)), 24000):
            live.input_audio_buffer.append(audio=base64.b64encode(chunk).decode())
        live.input_audio_buffer.clear()
        events = []
        while (event := checked(live.recv())).type != "input_audio_buffer.cleared":
            events.append(event)
    assert [plain(each.transcript) for each in events if each.type.endswith("completed")] == SENTENCES
    starts = [each.audio_start_ms / 1000 + 0.3 for each in events if each.type.endswith("started")]
    assert starts == pytest.approx([start for start, _ in TIMES], abs=0.3)


def test_a_call_in_webm_with_its_channels_apart(whisper):
    left, right = pcm(samples()[:64000], silence(4)), pcm(silence(4), samples()[64000:128000])
    call = encoded(stereo(left, right), "webm", "libopus", "stereo", 48000)
    with listen(whisper, multichannel=True, vad_events=True) as live:
        for chunk in chunks(call, 4000):
            live.send_media(chunk)
        live.send_close_stream()
        *messages, metadata = map(checked, live)
    assert [each.channel for each in messages if each.type == "SpeechStarted"] == [[0, 2], [1, 2]]
    results = [(each, each.channel.alternatives[0]) for each in messages if each.type == "Results"]
    # A turn ends on its words' result or on an empty one after it, which depends on the backlog.
    assert [each.channel_index for each, _ in results if each.speech_final] == [[0, 2], [1, 2]]
    heard = [(each.channel_index, plain(best.transcript)) for each, best in results if best.transcript]
    assert heard == [([0, 2], SENTENCES[0]), ([1, 2], SENTENCES[1])]
    assert all(0.5 < best.confidence < 1 for _, best in results if best.transcript)
    assert metadata.duration == pytest.approx(8, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [("webm", "libopus"), ("mp3", "libmp3lame")])
def test_compressed_audio_goes_on_through_a_workers_death(whisper, kind):
    audio = encoded(pcm(samples()), *kind, rate=48000)
    middle = len(audio) // 2

    def hear(kill):
        with listen(whisper) as live:
            for chunk in chunks(audio[:middle], 999):
                live.send_media(chunk)
            messages = [live.recv()]
            if kill:
                os.kill(status(whisper, KEY)["workers"][0]["pid"], signal.SIGKILL)
            for chunk in chunks(audio[middle:], 999):
                live.send_media(chunk)
            live.send_close_stream()
            *results, metadata = [*messages, *live]
        said = [(each.start, each.channel.alternatives[0].transcript) for each in results]
        # A turn ends on an empty result only if its words have left already, which depends on the backlog.
        return [(start, text) for start, text in said if text], metadata.duration

    said, seconds = hear(kill=True)
    assert plain(" ".join(text for _, text in said)) == TEXT
    assert (said, seconds) == hear(kill=False)


@pytest.mark.slow
def test_the_manuals_examples(whisper, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/speech-clients.md").read_text(), re.S)
    first = samples()[:64000]
    (tmp_path / "talk.m4a").write_bytes(encoded(pcm(first), "ipod", "aac"))
    (tmp_path / "talk.webm").write_bytes(encoded(pcm(first), "webm", "libopus", rate=48000))
    (tmp_path / "talk.pcm").write_bytes(pcm(resampled(first, 24000)))
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks:
        exec(code.replace(":8765", f":{whisper.port}").replace('"KEY"', repr(KEY)), names)
        assert SENTENCES[0] in plain(capsys.readouterr().out), code
    assert len(blocks) == 4


@pytest.mark.slow
@pytest.mark.timeout(900)  # Most of it is the install.
def test_livekit_and_pipecat(whisper, tmp_path):
    """They take 700 MB. STREAMPROC_AGENTS_PYTHON names the Python of a venv that has them already."""
    if not (python := os.environ.get("STREAMPROC_AGENTS_PYTHON")):
        python = tmp_path / "venv/bin/python"
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *AGENTS], check=True)
    (tmp_path / "speech.pcm").write_bytes(pcm(samples()))
    # Nothing is inherited, so that they find no real key, proxy or collector.
    env = {
        "HOME": str(tmp_path),
        "ORT_DISABLE_TELEMETRY": "1",
        "OTEL_SDK_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
    }
    command = [python, "-P", Path(__file__).with_name("agents.py"), whisper.http, KEY, "speech.pcm", "door"]
    heard = json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))
    assert len(heard) == 8
    assert {name: plain(each["text"]) for name, each in heard.items()} == dict.fromkeys(heard, TEXT)
    for name in ("livekit deepgram live", "livekit openai live"):
        turns = heard[name]["turns"]
        assert len(turns) >= 6 and turns == ["start_of_speech", "end_of_speech"] * (len(turns) // 2)
