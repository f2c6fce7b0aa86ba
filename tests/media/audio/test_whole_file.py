"""All of a file is heard, on its own clock, however it was saved or joined."""

import io
import os
import re
import struct
import threading
import wave

import av
import numpy as np
import pytest

from streamproc import SetupError
from streamproc.media.sound import AudioSource
from tests.media.audio.test_tracks import pitch, tone
from tests.speech import clips
from tests.speech.clips import RATE

ID3 = b"ID3\4\0\0\0\0\x20\0" + np.random.default_rng(0).bytes(4096)
TAGS = {
    "ID3v2 with a picture": ID3,
    "ID3v1": b"TAG" + b"Title".ljust(125, b"\0"),
    "Lyrics3": b"LYRICSBEGININD0000200EAL00005Album000034LYRICS200TAG" + bytes(125),
    "APE": b"APETAGEX\xd0\x07\0\0" + np.random.default_rng(1).bytes(900),
    "padding": bytes(3000),
    "erased flash memory": b"\xff" * 3000,
    "line end": b"\r\n",
}


def encoded(samples, format, codec, rate=RATE, layout="mono", **options):
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout, bit_rate=128000)
        container.mux(stream.encode(clips.frame(samples)) + stream.encode(None))
    return file.getvalue()


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.reshape(len(samples), -1).shape[1], 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def stating(size, data):
    at = data.index(b"data") + 4
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


def everything(source):
    with AudioSource(source) as opened:
        return np.frombuffer(b"".join(opened.chunks(1)), "<i2"), opened.warnings


@pytest.fixture(params=["upload", "file", "pipe"])
def read(request, tmp_path):
    def read(data):
        if request.param == "pipe":
            os.mkfifo(tmp_path / "a")
            threading.Thread(target=(tmp_path / "a").write_bytes, args=(data,)).start()
        elif request.param == "file":
            (tmp_path / "a").write_bytes(data)
        samples, warnings = everything(io.BytesIO(data) if request.param == "upload" else tmp_path / "a")
        assert warnings == []
        (tmp_path / "a").unlink(missing_ok=True)
        return samples

    return read


@pytest.mark.parametrize("size", [0, 1001, 32000, 2**32 - 1])
def test_a_wav_file_is_read_to_its_end_whatever_its_header_states(read, size):
    assert np.array_equal(read(stating(size, wav(clips.sentence(0)))), clips.sentence(0))


@pytest.mark.parametrize("size", [None, 0, 2**32 - 1])
def test_joined_wav_files_give_their_samples_and_nothing_else(read, size):
    tags = b"LIST\x0c\0\0\0INFOISFT\0\0\0\0id3 " + struct.pack("<I", len(ID3)) + ID3
    pieces = [wav(part) for part in np.array_split(clips.sentence(0), 5)]
    data = b"".join((piece if size is None else stating(size, piece)) + tags for piece in pieces)
    assert np.array_equal(read(data), clips.sentence(0))


@pytest.mark.parametrize("trailer", [b"regn\3\0\0\0abc\0cue \4\0\0\0\0\0\0\0", ID3, TAGS["ID3v1"]], ids=len)
def test_what_editors_put_after_a_wav_files_samples_is_not_sound(trailer):
    assert np.array_equal(everything(io.BytesIO(wav(tone(400)) + trailer))[0], tone(400))


def test_a_wav_header_with_a_nameless_chunk_is_still_read():
    data = wav(tone(400))
    assert np.array_equal(everything(io.BytesIO(data[:36] + bytes(8) + data[36:]))[0], tone(400))


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        *[("wav", "pcm_s24le"), ("mp3", "libmp3lame"), ("adts", "aac"), ("flac", "flac"), ("ogg", "libopus")],
        *[("webm", "libopus"), ("ipod", "aac"), ("aiff", "pcm_s16be"), ("mpegts", "mp2")],
        *[("mpegts", "aac"), ("flv", "aac"), ("asf", "wmav2"), ("wav", "adpcm_ms"), ("wav", "adpcm_ima_wav")],
    ],
)
def test_joined_files_may_change_their_rate_and_channels(format, codec):
    parts = [(300, 48000, "mono"), (500, 24000, "stereo"), (700, 48000, "mono")]
    data = b"".join(encoded(tone(hertz, 2), format, codec, *shape) for hertz, *shape in parts)
    samples, warnings = everything(io.BytesIO(data))
    assert (len(samples) / RATE, warnings) == (pytest.approx(6, abs=0.25), [])
    assert [pitch(samples[int(at_s * RATE) :]) for at_s in (0.5, 2.5, 4.5)] == [300, 500, 700]


def test_joined_films_are_heard_whole_and_a_cover_picture_is_no_film(tmp_path):
    cover = b"\0\0\0\x18ftypavif" + bytes(2000)
    film = clips.write(tmp_path / "a.mp4", tone(400, 2), "aac", picture=True).read_bytes()
    samples, warnings = everything(
        io.BytesIO((film + struct.pack(">I4s", 8 + len(cover), b"free") + cover) * 2)
    )
    assert (len(samples) / RATE, warnings) == (pytest.approx(4, abs=0.15), [])


def test_an_ogg_file_is_read_past_a_long_hole_and_its_padding_is_no_damage():
    data = bytearray(encoded(tone(400, 12), "ogg", "libopus", 48000))
    assert everything(io.BytesIO(data + bytes(200_000)))[1] == []
    pages = [found.start() for found in re.finditer(b"OggS", data)]
    data[pages[4] : pages[10]] = bytes(200_000)
    samples, (warning,) = everything(io.BytesIO(data))
    assert len(samples) / RATE == pytest.approx(12, abs=0.05)
    assert re.fullmatch(r"(5\.9|6\.0)\d s of sound is missing at 2\.0 s", warning)


@pytest.mark.parametrize("tag", TAGS)
def test_tags_and_padding_among_mp3_frames_are_neither_damage_nor_time(read, tag):
    bare = encoded(tone(400, 2), "mp3", "libmp3lame", 44100, write_xing="0", id3v2_version="0")
    assert len(read(bare + TAGS[tag] + bare + TAGS[tag])) == len(read(bare * 2)) > 4 * RATE


def test_an_mp3_that_ends_inside_a_frame_may_be_followed_by_another(read):
    data = encoded(tone(400, 2), "mp3", "libmp3lame", 44100)
    assert len(read(data[:-100] + data)) / RATE == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(("format", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
def test_damage_between_frames_is_named_and_keeps_its_length(format, codec):
    data = bytearray(encoded(np.concatenate([tone(400, 4), clips.silence(0.5)]), format, codec, 44100))
    at = len(data) // 4
    data[at : 2 * at] = bytes(at)
    got = []
    with pytest.raises(SetupError, match=r"damaged .*at 1\.\d s"), AudioSource(io.BytesIO(data)) as source:
        got.extend(source.chunks(1))
    assert np.flatnonzero(np.frombuffer(b"".join(got), "<i2") > 4000)[-1] / RATE == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(("page", "at_s"), [(2, "0.0"), (3, "1.0")])
def test_a_damaged_ogg_page_is_named_and_keeps_its_length(page, at_s):
    data = bytearray(clean := encoded(clips.sentence(0), "ogg", "libopus", 48000))
    data[list(re.finditer(b"OggS", clean))[page].start() + 300] ^= 1
    (got, (warning,)), (wanted, _) = (everything(io.BytesIO(each)) for each in (data, clean))
    assert re.fullmatch(rf"(0\.99|1\.0\d) s of sound is missing at {at_s} s", warning)
    assert len(got) == pytest.approx(len(wanted), abs=200)


@pytest.mark.parametrize("count", [3, 4, 6, 8, 12])
def test_every_microphone_of_a_recorder_is_mixed_in_alike(count):
    samples = np.kron(np.eye(count), tone(400, 0.25)[:, None])
    peaks = everything(io.BytesIO(wav(samples)))[0].reshape(count, -1).max(axis=1)
    assert peaks == pytest.approx([8000 / count] * count, rel=0.02)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s24le"), ("flac", "flac")])
def test_a_recorders_fourth_channel_is_heard_though_the_file_calls_it_a_subwoofer(format, codec):
    samples = np.zeros((RATE, 6), "<i2")
    samples[:, 3] = tone(400)
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", "5.1")
    frame.rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate=RATE, layout="5.1")
        container.mux(stream.encode(frame) + stream.encode(None))
    assert everything(io.BytesIO(file.getvalue()))[0].max() == pytest.approx(8000 / 6, rel=0.02)
