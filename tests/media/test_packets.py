"""What `packets` makes of each kind of file, as a `Decoder` sees it."""

import av
import numpy as np
import pytest

from streamproc._protocol import codec
from streamproc.media import Decoder, packets, video
from streamproc.media._decoding import gop
from tests.media.clips import KINDS, numbers, picture, remux, without_vui, write


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [(kind, suffix) for kind in KINDS for suffix in ("mp4", "ts")]
    + [("b-frames", "avi"), ("b-frames", "mkv"), ("open", "h264"), ("hevc-open", "hevc")],
)
def test_each_frame_gives_the_picture_and_time_that_video_does(clip, kind, suffix):
    frames, decoder = list(packets(clip(kind, suffix))), Decoder()
    assert all("packets" in frame for frame in frames)
    assert numbers(frames) == list(range(30))
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(0.04)
    for frame, plain in zip(frames, video(clip(kind, suffix), quality=None), strict=True):
        assert frame["time"] == pytest.approx(plain["time"])
        np.testing.assert_array_equal(decoder.decode(frame).rgb(), plain["image"])


def test_the_frames_are_hardly_larger_than_the_file(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
    path = write(tmp_path / "a.mp4", "b-frames", noise)
    assert sum(len(codec.encode(frame)) for frame in packets(path)) < 1.05 * path.stat().st_size


@pytest.mark.parametrize("kind", KINDS)
def test_a_recording_that_starts_in_mid_group_begins_at_its_first_whole_picture(tmp_path, clip, caplog, kind):
    def cut(all_packets):
        all_packets[4].is_keyframe = True  # Else the muxer would leave the broken start out.
        return all_packets[4:]

    seen = numbers(packets(remux(clip(kind, "ts"), tmp_path / "a.ts", cut)))
    assert seen == list(range(seen[0], 30))
    assert caplog.text.count("a.ts has pictures that cannot be decoded") == 1
    assert 10 < seen[0] < 20 if kind == "intra-refresh" else seen[0] == 10


@pytest.mark.parametrize("kind", ["b-frames", "hevc-open"])
def test_what_an_edit_list_cuts_is_not_shown(tmp_path, clip, kind):
    def start_earlier(all_packets):
        for packet in all_packets:
            ticks = int(0.04 * 13 / packet.time_base)
            packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return all_packets

    frames = list(packets(remux(clip(kind), tmp_path / "a.mp4", start_earlier)))
    assert numbers(frames) == list(range(13, 30)) and frames[0]["time"] == 0


@pytest.mark.parametrize(("kind", "params"), [("mpeg4", ""), ("b-frames", "interlaced=1")])
def test_video_that_does_not_suit_goes_as_jpegs(tmp_path, kind, params):
    frames = list(packets(write(tmp_path / "a.mkv", kind, params=params)))
    assert all(set(frame) == {"image", "time"} for frame in frames)
    assert numbers(frames) == list(range(30))


@pytest.mark.parametrize("kind", ["b-frames", "hevc"])
def test_the_rest_of_a_group_that_is_too_long_goes_as_jpegs(clip, monkeypatch, caplog, kind):
    monkeypatch.setattr(gop, "MAX_PACKETS", 6)
    frames = list(packets(clip(kind)))
    assert ["packets" in frame for frame in frames] == ([True] * 4 + [False] * 6) * 3
    assert numbers(frames) == list(range(30))
    assert caplog.text.count("keyframes more often") == 1


def test_b_frames_that_come_late_and_unannounced_are_never_out_of_order(tmp_path):
    with av.open(str(tmp_path / "a.ts"), "w") as container:
        options = {"x264-params": "keyint=10:scenecut=0:b-adapt=0:bframes=3:crf=12"}
        stream = container.add_stream("libx264", 25, options, width=160, height=96)
        for number in range(60):
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            if number < 30 and number % 10:
                frame.pict_type = av.video.frame.PictureType.P
            for old in stream.encode(frame) + (stream.encode(None) if number == 59 else []):
                new = av.Packet(without_vui(bytes(old)))
                new.pts, new.dts, new.time_base, new.stream = old.pts, old.dts, old.time_base, stream
                container.mux(new)
    frames = list(packets(tmp_path / "a.ts"))
    assert numbers(frames) == [*range(31), 34, *range(38, 60)]
    assert [frame["time"] * 25 for frame in frames] == pytest.approx(numbers(frames))


def test_ten_bit_video(tmp_path):
    path = write(tmp_path / "a.mp4", "hevc", [picture(number) for number in range(5)], pixels="yuv420p10le")
    assert numbers(packets(path)) == [0, 1, 2, 3, 4]
    assert int(Decoder().decode(next(packets(path))).luma()[0, 0]) == pytest.approx(60, abs=2)
