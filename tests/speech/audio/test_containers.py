"""Compressed audio in a live stream."""

import contextlib
import functools
import io
import itertools
import re
import struct

import av
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioGap
from streamproc_speech._audio.intake import AudioIntake
from tests.speech import clips
from tests.speech.clips import SENTENCES, chunks, pcm, said, sentence, transcribe

KINDS = {
    "webm": ("webm", "libopus", 48000, "mono"),
    "ogg": ("ogg", "libopus", 48000, "stereo"),
    "wav": ("wav", "pcm_s16le", 48000, "stereo"),
    "wav of 24 bits": ("wav", "pcm_s24le", 44100, "5.1"),
    "wav of 8 bits": ("wav", "pcm_u8", 8000, "mono"),
    "wav of floats": ("wav", "pcm_f32le", 16000, "mono"),
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "mp3 at a low rate": ("mp3", "libmp3lame", 16000, "mono"),
    "flac": ("flac", "flac", 44100, "stereo"),
    "aac": ("adts", "aac", 24000, "mono"),
}


class Pipe(io.BytesIO):
    """A recorder cannot go back to fill in sizes."""

    def seekable(self):
        return False


@functools.cache
def recording(format, codec, rate=48000, layout="mono", file=Pipe, seconds=11):
    with av.open(out := file(), "w", format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux(stream.encode(clips.frame(clips.samples()[: seconds * 16000])) + stream.encode(None))
    return out.getvalue()


def heard(frames, restoring=False, sizes=None):
    intake, parts = AudioIntake("s16le", 16000, 1, split=False), [np.zeros(0, np.int16)]
    for frame in frames:
        parts += clips.decode(intake, frame)
        if restoring:
            intake = msgspec.msgpack.decode(saved := msgspec.msgpack.encode(intake), type=AudioIntake)
            sizes.append(len(saved))
    return np.concatenate(parts + clips.decode(intake, b"", flush=True))


def likeness(got, wanted):
    """The correlation, after a delay of up to a tenth of a second."""
    delay = np.correlate(np.float32(got[8000:13600]), np.float32(wanted[8000:12000])).argmax()
    size = min(len(got) - delay, len(wanted))
    return np.corrcoef(got[delay:][:size], wanted[:size])[0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_samples_are_right_and_the_same_in_any_chunks_and_after_any_restore(kind):
    data, sizes = recording(*KINDS[kind]), []
    whole = heard([data])
    assert len(whole) == pytest.approx(len(clips.samples()), abs=2400)
    assert likeness(whole, clips.samples()) > 0.97
    assert np.array_equal(heard([*chunks(data[:300], 1), *chunks(data[300:], 1777)]), whole)
    assert np.array_equal(heard(chunks(data, len(data) // 9), True, sizes), whole)
    assert max(sizes) < 100_000


@pytest.mark.parametrize("kind", ["webm", "ogg", "wav", "mp3", "flac"])
def test_one_saved_file_may_follow_another(kind):
    data = recording(*KINDS[kind], file=io.BytesIO, seconds=2)
    twice = heard(chunks(data * 2, 999))
    assert len(twice) == pytest.approx(64000, abs=2400)
    assert np.corrcoef(twice[:30000], clips.samples()[:30000])[0, 1] > 0.97


def test_a_wav_header_that_states_too_little_and_an_mp3_joined_midway():
    short = recording("wav", "pcm_s16le", 16000, file=io.BytesIO, seconds=1)
    assert np.array_equal(heard([short, pcm(clips.samples()[16000:])]), clips.samples())
    mp3 = recording(*KINDS["mp3"])
    assert len(heard(chunks(mp3[len(mp3) // 2 + 7 :], 500))) == pytest.approx(
        len(clips.samples()) / 2, rel=0.1
    )


def damaged(data, how, at):
    data = bytearray(data)
    if how == "flipped":
        data[at] ^= 1
    else:
        data[at : at + 900] = {
            "zeroed": bytes(900),
            "noise": np.random.default_rng(0).bytes(900),
            "cut": b"",
        }[how]
    return bytes(data)


def assert_same_clock(data, clean):
    """Returns the gaps that were reported."""
    got, wanted = heard(chunks(data, 1500)), heard([clean])
    assert len(got) == pytest.approx(len(wanted), abs=500)
    assert np.corrcoef(got[-8000:], wanted[-8000:])[0, 1] > 0.9
    intake = AudioIntake("s16le", 16000, 1, split=False)
    return [each for each in intake.decode(intake.unpack(data, flush=True)) if isinstance(each, AudioGap)]


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *itertools.product(["webm", "ogg", "flac", "mp3"], ["zeroed", "noise"]),
        *itertools.product(["webm", "ogg", "flac"], ["cut"]),
    ],
)
def test_damage_is_reported_and_does_not_move_the_clock(kind, how):
    clean = recording(*KINDS[kind])
    gaps = assert_same_clock(data := damaged(clean, how, len(clean) // 5), clean)
    assert gaps and sum(gap.seconds for gap in gaps) < 2.1
    assert np.array_equal(heard(chunks(data, 777), True, []), heard([data]))


@pytest.mark.parametrize(
    ("page", "byte"), [(2, 0), *((4, byte) for byte in (0, 5, 7, 15, 18, 23, 26, 30, 200))]
)
def test_a_flipped_bit_anywhere_in_an_ogg_page(page, byte):
    clean = recording(*KINDS["ogg"])
    at = list(re.finditer(b"OggS", clean))[page].start() + byte
    assert assert_same_clock(damaged(clean, "flipped", at), clean)


def test_damage_that_hides_a_webm_clusters_time_is_made_good_at_the_next_cluster():
    clean = recording(*KINDS["webm"])
    at = list(re.finditer(b"\x1f\x43\xb6\x75", clean))[1].start()
    assert assert_same_clock(damaged(clean, "zeroed", at - 300), clean)


def test_a_result_says_what_was_lost_and_later_words_keep_their_time(client):
    clean = recording(*KINDS["ogg"])
    data = damaged(clean, "flipped", list(re.finditer(b"OggS", clean))[3].start())
    with client.session("speech", options={"interim": False, "language": "en"}) as session:
        results = [*session.map(chunks(data, 3000)), session.close()]
    assert [span for each in results for span in each.get("lost", [])] == [
        pytest.approx({"start": 1, "end": 2}, abs=0.03)
    ]
    assert clips.finals(results)[-1]["start"] == pytest.approx(clips.TIMES[2][0], abs=0.15)


@pytest.mark.parametrize("kind", ["webm", "ogg", "mp3", "flac"])
def test_endless_damage_is_refused(kind):
    data = recording(*KINDS[kind])
    at = len(data) // 5
    with pytest.raises(BadFrame, match=r"not in the format|damaged"):
        heard([data[:at], *[bytes(50000)] * 30])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (
            lambda: recording("ipod", "aac", file=io.BytesIO, seconds=1),
            "MP4 cannot be decoded as a live stream",
        ),
        (lambda: recording("aiff", "pcm_s16be", seconds=1), "AIFF"),
        (lambda: recording("mpegts", "mp2", seconds=1), "MPEG-TS"),
        (lambda: recording("matroska", "flac", seconds=1), "must hold Opus; this has 'A_FLAC'"),
        (lambda: recording("ogg", "flac", seconds=1), "must hold Opus"),
        (lambda: recording("wav", "adpcm_ms", seconds=1), "must hold PCM"),
        (lambda: recording(*KINDS["webm"])[5001:], "middle of a compressed stream"),
        (lambda: recording("wav", "pcm_u8", 4000, seconds=1), "4000 Hz"),
        (lambda: b"#EXTM3U\n#EXTINF:1,\nother.ts\n", "playlist"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name_and_changes_nothing(data, cause):
    intake = AudioIntake("s16le", 16000, 1, split=False)
    with pytest.raises(BadFrame, match=cause):
        intake.unpack(data())
    assert intake == AudioIntake("s16le", 16000, 1, split=False)


@settings(max_examples=150, deadline=None)
@given(
    st.sampled_from(list(KINDS)), st.lists(st.tuples(st.integers(4, 900), st.integers(0, 255)), max_size=8)
)
def test_a_damaged_header_gives_sound_or_a_refusal_and_never_another_error(kind, changes):
    data = bytearray(recording(*KINDS[kind])[:10000])
    for at, value in changes:
        data[at] = value
    with contextlib.suppress(BadFrame):
        assert heard(chunks(bytes(data), 700)).dtype == np.int16


def test_bare_samples_that_look_like_mp3_headers_are_bare_samples():
    data = struct.pack("<4h", -1025, 0x0094, 0, 0) * 4000
    assert data.startswith(b"\xff\xfb\x94")
    assert heard([data]).tobytes() == data


def test_no_chunk_of_a_refused_file_is_heard_and_good_audio_then_is(client):
    refused = chunks(recording("ipod", "aac", file=io.BytesIO), 9000)[:4]
    with client.session("speech", options={"interim": False}) as session:
        assert [outcome.error.code for outcome in session.outcomes(refused)] == ["bad_frame"] * 4
        session.submit(pcm(sentence(2))).result()
    assert said(session.final["final"]) == SENTENCES[2]


def test_a_container_overrides_the_options_for_bare_samples(client):
    data = recording(*KINDS["wav"], seconds=4)
    assert said(transcribe(client, [data], encoding="mulaw", sample_rate=8000)) == SENTENCES[0]
