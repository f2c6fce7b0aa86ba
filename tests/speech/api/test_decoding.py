"""An uploaded file is decoded in a child process, which opens nothing else."""

import asyncio
import io
import socket
import tempfile

import numpy as np
import pytest

from streamproc import BadFrame, SetupError, TooLarge
from streamproc.media.sound import AudioSource
from streamproc_speech._api.uploads import decoding
from tests.speech import clips


def decode(data, max_seconds=60, split_channels=False, language=None):
    async def run():
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            async with decoding.decode(file, max_seconds, split_channels, language, []) as (channels, chunks):
                return channels, b"".join([chunk async for chunk in chunks])

    channels, samples = asyncio.run(run())
    return np.frombuffer(samples, "<i2").reshape(-1, channels)


def test_an_m4a_with_its_index_at_the_end(tmp_path):
    data = clips.write(tmp_path / "a.m4a", clips.samples(), "aac", 44100, "stereo").read_bytes()
    assert data.index(b"moov") > data.index(b"mdat")
    for channel in decode(data, split_channels=True, language="de").T[[0, 1]]:
        assert np.corrcoef(channel[:160000], clips.samples()[:160000])[0, 1] > 0.9


def test_a_bad_file_is_refused_with_the_cause(tmp_path):
    wav = clips.write(tmp_path / "a.wav", clips.samples(), "pcm_s16le").read_bytes()
    with pytest.raises(BadFrame, match=r"^the file is empty$"):
        decode(b"")
    with pytest.raises(BadFrame, match=r"cut off after 5\.0 s of 10\.5 s"):
        decode(wav[:160078])
    with pytest.raises(TooLarge, match="limit of 3 s"):
        decode(wav, max_seconds=3)


def test_the_child_waits_for_its_reader_and_ends_when_that_leaves(tmp_path, monkeypatch):
    path = clips.write(tmp_path / "long.flac", clips.silence(300), "flac")
    start, children = asyncio.create_subprocess_exec, []

    async def watched(*command, **arguments):
        children.append(await start(*command, **arguments))
        return children[-1]

    async def leave():
        with path.open("rb") as file:
            async with decoding.decode(file, 600, False, None, []) as (_, chunks):
                assert len(await anext(chunks)) == 128000

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watched)
    asyncio.run(leave())
    assert children[0].returncode == -9


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile secret.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/secret.wav\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nhttp://127.0.0.1:{port}/a.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_strangers_file_cannot_name_another_file_or_a_url(tmp_path, monkeypatch, script):
    clips.write(tmp_path / "secret.wav", clips.sentence(2), "pcm_s16le")
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        file = io.BytesIO(script.format(folder=tmp_path, port=listener.getsockname()[1]).encode())
        file.name = "upload.m3u8" if "#" in script else "upload"
        with pytest.raises(SetupError, match="cannot be read as audio"):
            AudioSource(file)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_strangers_file_gets_only_common_decoders(tmp_path):
    path = clips.write(tmp_path / "a.wav", clips.sentence(2), "adpcm_yamaha")
    with path.open("rb") as file, pytest.raises(SetupError, match="adpcm_yamaha, which is not accepted"):
        AudioSource(file)
