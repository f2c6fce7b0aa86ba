"""The right track of a file, in its place in time."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from streamproc import SetupError
from streamproc.media import audio
from streamproc.media.sound import AudioSource, Mixer
from tests.speech.clips import RATE, sentence


def tone(hertz, seconds=1.0):
    return (8000 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE)).astype("<i2")


def pitch(samples):
    return round(np.abs(np.fft.rfft(samples[:RATE], RATE)).argmax(), -1)


def film(path, tracks, codec="flac", picture_s=0):
    """Each track has `sound`, as {second: samples}, and may have a `language` and a `disposition`."""
    with av.open(str(path), "w") as container:
        packets = []
        video = container.add_stream("mpeg4", rate=2, width=32, height=32) if picture_s else None
        streams = []
        for track in tracks:
            layout = "stereo" if next(iter(track["sound"].values())).ndim == 2 else "mono"
            streams.append(stream := container.add_stream(codec, rate=RATE, layout=layout))
            stream.metadata["language"] = track.get("language", "und")
            stream.disposition = track.get("disposition", 0)
        container.start_encoding()
        for stream, track in zip(streams, tracks, strict=True):
            for at_s, samples in track["sound"].items():
                frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", stream.layout.name)
                frame.rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), round(at_s * RATE)
                packets += stream.encode(frame)
            packets += stream.encode(None)
        if video:
            for number in range(2 * picture_s):
                frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
                frame.pts = number
                packets += video.encode(frame)
            packets += video.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return path


def read(path, **choices):
    with AudioSource(path, **choices) as source:
        return np.frombuffer(b"".join(source.chunks(0.5)), "<i2").reshape(-1, source.channels).squeeze()


def test_the_default_track_is_played_unless_the_user_chooses(tmp_path):
    tracks = [
        {"sound": {0: tone(300)}, "language": "spa"},
        {"sound": {0: tone(500)}, "language": "eng", "disposition": Disposition.default},
        {"sound": {0: tone(700)}, "language": "ger"},
    ]
    path = film(tmp_path / "a.mkv", tracks)
    assert pitch(read(path)) == 500
    assert [pitch(read(path, track=track)) for track in (0, "2", "ger", "de", "ES")] == [300, *[700] * 3, 300]
    assert [pitch(read(path, language=code)) for code in ("de-AT", "fr", "auto")] == [700, 500, 500]
    assert pitch(read(path, language="de", track=0)) == 300
    with pytest.raises(SetupError, match=r"no audio track 'fr', only 0 \(spa\), 1 \(eng\), 2 \(ger\)"):
        list(audio(path, track="fr"))


def test_tracks_that_are_left_out_are_named_unless_one_was_chosen(tmp_path, caplog):
    path = film(
        tmp_path / "a.mkv", [{"sound": {0: tone(300)}, "language": code} for code in ("und", "ger", "und")]
    )
    list(audio(path, track=1))
    list(audio(path))
    assert caplog.messages == [f"{path}: only audio track 0 is heard, and not track 1 (ger), 2"]


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mkv", "flac"), ("mkv", "aac"), ("mp4", "aac"), ("ts", "mp2")]
)
@pytest.mark.parametrize("delay_s", [0, 0.2, 4.9])
def test_a_late_or_short_track_is_whole_and_keeps_its_place(tmp_path, suffix, codec, delay_s):
    path = film(tmp_path / f"a.{suffix}", [{"sound": {delay_s: tone(400)}}], codec, picture_s=12)
    loud = np.flatnonzero(np.abs(read(path)) > 4000) / RATE
    assert (loud[0], loud[-1]) == pytest.approx((delay_s, delay_s + 1), abs=0.07)


def test_holes_become_silence_however_late_the_sound_resumes(tmp_path):
    sound = dict.fromkeys([0, 1.3, 700], tone(400))
    loud = np.flatnonzero(np.abs(read(film(tmp_path / "a.mkv", [{"sound": sound}], "pcm_s16le"))) > 4000)
    assert loud[1:][np.diff(loud) > 100] / RATE == pytest.approx([1.3, 700], abs=0.01)


def test_a_film_that_is_cut_off_says_so_even_after_its_sound_has_ended(tmp_path):
    path = film(tmp_path / "a.mkv", [{"sound": {0: tone(400, 0.1)}}], picture_s=60)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(SetupError, match=r"cut off after 0\.1 s of 60\.0 s"):
        read(path)


def test_inverted_stereo_is_heard_and_channels_can_stay_apart(tmp_path):
    voice = sentence(0)
    stereo = np.stack([voice, -voice], axis=1)
    path = film(tmp_path / "a.wav", [{"sound": {0: stereo}}], "pcm_s16le")
    assert np.array_equal(read(path)[4000:], voice[4000:])
    assert np.array_equal(read(path, split_channels=True), stereo)


def test_the_mix_is_the_mean_except_while_that_cancels_whatever_the_chunks():
    one, other = (np.float32(sentence(number)[:32000]) for number in (0, 1))
    right = np.concatenate([other, -0.8 * one, one, one])
    stereo = np.stack([np.tile(one, 4), right], axis=1)
    mixed = Mixer(RATE).mix(stereo)
    assert np.array_equal(mixed[:32000], (one + other) / 2)
    assert np.array_equal(mixed[56000:64000], one[24000:])
    mixer = Mixer(RATE)
    parts = [mixer.mix(stereo[a:b]) for a, b in itertools.pairwise([0, 1, 1, 777, 40001, 50000, len(right)])]
    assert np.array_equal(np.concatenate(parts), mixed)
