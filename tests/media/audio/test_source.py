"""Reading audio."""

import functools
import http.server
import threading
import tracemalloc

import numpy as np
import pytest

from streamproc import SetupError
from streamproc.media import audio
from tests.speech import clips

KINDS = [
    ("wav", "pcm_s16le", 44100),
    ("flac", "flac", 16000),
    ("mp3", "libmp3lame", 44100),
    ("mkv", "libopus", 48000),
    ("mp4", "aac", 48000),
]


def read(source):
    return np.frombuffer(b"".join(audio(source)), "<i2")


@pytest.mark.parametrize(("suffix", "codec", "rate"), KINDS)
def test_any_container_gives_16_khz_mono_and_a_cut_off_one_says_so(tmp_path, suffix, codec, rate):
    wanted = clips.sentence(0)
    path = clips.write(tmp_path / f"a:b.{suffix}", wanted, codec, rate, "stereo", picture=suffix == "mp4")
    got = read(path)
    assert len(got) == pytest.approx(len(wanted), abs=800)
    assert np.corrcoef(got[:40000], wanted[:40000])[0, 1] > 0.9

    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    before = []
    with pytest.raises(SetupError, match=rf"a:b\.{suffix}: .*(cut off|cannot be read)"):
        for chunk in audio(path):
            before.append(chunk)
    # An MP4's index is at its end, so nothing of it can be read.
    assert len(b"".join(before)) > 32000 or suffix == "mp4"


def test_sources_without_sound_are_named(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.mp3").write_text("not audio")
    clips.write(tmp_path / "mute.mp4", None, None, picture=True)
    messages = {
        "empty.wav": "empty",
        "notes.mp3": "cannot be read",
        "mute.mp4": "no audio",
        "gone": "No such",
    }
    for name, message in messages.items():
        with pytest.raises(SetupError, match=f"{name}: .*{message}"):
            read(tmp_path / name)


def test_a_url_is_read_and_its_secrets_stay_out_of_errors(tmp_path):
    clips.write(tmp_path / "a.wav", clips.sentence(2), "pcm_s16le")
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        try:
            address = f"127.0.0.1:{web.server_port}"
            assert np.array_equal(read(f"http://{address}/a.wav"), clips.sentence(2))
            with pytest.raises(SetupError, match=rf"^http://{address}/b\.wav: .*404") as error:
                read(f"http://me:secret@{address}/b.wav?key=secret")
            assert "secret" not in str(error.value)
        finally:
            web.shutdown()


def test_a_long_file_is_never_held_whole(tmp_path):
    path = clips.write(tmp_path / "long.wav", clips.silence(600), "pcm_s16le")
    next(audio(path))  # The first reading imports modules, which would be counted.
    tracemalloc.start()
    try:
        assert sum(len(chunk) for chunk in audio(path)) == 600 * 32000
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
