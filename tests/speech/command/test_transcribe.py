"""`streamproc transcribe`, the demo and the examples, run as a user would."""

import json
import os
import pty
import subprocess
import sys
import wave

import numpy as np
import pytest

import streamproc
from streamproc._cli import main
from streamproc_demo._captions import caption, clip
from tests.media.audio.test_tracks import film
from tests.servers import ROOT, cli
from tests.speech import clips
from tests.speech.api.clients import encoded, seconds
from tests.speech.api.handlers import STAND_IN
from tests.speech.clips import MODEL, SENTENCES, TEXT, plain, sentence


@pytest.fixture
def short(tmp_path):
    return clips.write(tmp_path / "short.wav", sentence(2), "pcm_s16le")


def example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_eight_files_finish_on_batches_of_four_and_bad_ones_get_a_line_each(tmp_path):
    good = [clips.write(tmp_path / f"{n}.flac", sentence(n % 3), "flac") for n in range(8)]
    (empty := tmp_path / "empty.wav").touch()
    mute = clips.write(tmp_path / "mute.mp4", None, None, picture=True)
    cut = clips.write(tmp_path / "cut.wav", clips.samples(), "pcm_s16le")
    cut.write_bytes(cut.read_bytes()[: 4 * 32000])
    settings = [f"--set={s}" for s in (f"model={MODEL}", "rows=4", "encode.max_size=4", "step.max_size=4")]
    done = cli("transcribe", empty, cut, *good, mute, "--out", tmp_path / "out", *settings)

    assert done.returncode == 1
    assert [line for line in done.stderr.splitlines() if " -> " not in line] == [
        f"streamproc: {empty}: the file is empty",
        f"streamproc: {mute}: there is no audio in it",
        f"streamproc: {cut}: cut off after 4.0 s of 10.5 s",
    ]
    written = {path.stem: plain(path.read_text()) for path in (tmp_path / "out").iterdir()}
    assert written == {str(n): SENTENCES[n % 3] for n in range(8)} | {"cut": SENTENCES[0]}


def test_standard_input_to_subtitles(server):
    with clip().open("rb") as file:
        done = cli("transcribe", "-", "--format", "srt", "--server", server.url, stdin=file)
    cues = [cue.split("\n", 2) for cue in done.stdout.strip().split("\n\n")]
    assert [(number, plain(text)) for number, _, text in cues] == list(zip("123", SENTENCES, strict=True))
    assert cues[1][1].startswith("00:00:04,")


def test_json_lines_name_their_source_and_silence_is_no_failure(server, short, tmp_path, capsys):
    quiet = clips.write(tmp_path / "quiet.wav", clips.silence(2), "pcm_s16le")
    assert (
        main(["transcribe", str(short), str(quiet), "--format=jsonl", "--words", "--server", server.url]) == 0
    )
    output = capsys.readouterr()
    segment = json.loads(output.out)
    assert (segment["source"], len(segment["words"])) == (str(short), len(SENTENCES[2].split()))
    assert output.err == f"{quiet}: no speech\n"


def test_a_call_is_labelled_by_channel_in_order_of_time(server, tmp_path, capsys):
    left = np.concatenate([sentence(0), clips.silence(3), sentence(1)])
    right = np.concatenate([clips.silence(3.8), sentence(2), clips.silence(9)])[: len(left)]
    with wave.open(str(tmp_path / "call.wav"), "wb") as file:
        file.setparams((2, 2, clips.RATE, 0, "NONE", ""))
        file.writeframes(clips.pcm(np.stack([left, right], axis=1).ravel()))
    assert main(["transcribe", str(tmp_path / "call.wav"), "--split-channels", "--server", server.url]) == 0
    turns = [f"channel {channel} {SENTENCES[number]}" for channel, number in ((0, 0), (1, 2), (0, 1))]
    assert [plain(line) for line in capsys.readouterr().out.splitlines()] == turns


def test_a_track_that_is_left_out_is_named(server, tmp_path, capsys):
    path = film(tmp_path / "call.mkv", [{"sound": {0: sentence(number)}} for number in (2, 1)])
    assert main(["transcribe", str(path), "--server", server.url]) == 0
    output = capsys.readouterr()
    assert plain(output.out) == SENTENCES[2]
    assert output.err == f"{path}: only audio track 0 is heard, and not track 1\n"


def test_a_bad_option_is_reported_once(server, short, capsys):
    assert main(["transcribe", str(short), str(short), "--language", "xx", "--server", server.url]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "language 'xx' is not supported" in line


def test_live_captions_update_in_place_on_a_terminal(serve, tmp_path):
    # The real handler gives no interims while it is short of time.
    url, path = serve(STAND_IN).url, tmp_path / "a.wav"
    path.write_bytes(encoded(seconds("Hello", " there.")))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "streamproc", "transcribe", path, "--live", "--server", url]
    final = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, text=True, check=True).stdout
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        screen = terminal.read(65536).decode()
    assert final == "Hello there.\n"
    assert screen.startswith("\x1b[2mHello")
    assert screen.endswith("\x1b[1F\x1b[J")


def test_the_demo_prints_the_clips_captions(server, capsys):
    with streamproc.connect(server.url) as client:
        caption(client)
    assert plain(" ".join(line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines())) == TEXT


@pytest.mark.slow
def test_the_files_example(short):
    lines = example("transcribe_files.py", short, "gone.wav", "--model", MODEL).splitlines()
    assert plain(lines[1]).endswith(SENTENCES[2])
    assert lines[3].startswith("  failed: gone.wav")


def test_the_voice_client_example(server, short):
    assert plain(example("voice_client.py", short, "--server", server.url)).endswith(f"heard {SENTENCES[2]}")
