"""Video without keyframes, joined midway."""

import av
import numpy as np
import pytest

from streamproc import SetupError
from streamproc.media import Decoder, packets, video
from tests.media.cameras import Rtsp, rtp, take
from tests.media.clips import number_in, numbers, picture, write

both = pytest.mark.parametrize("read", [video, packets])
IMAGES = [picture(number, (256, 96)) for number in range(110)]


def joined(source, start):
    """Raw video from that packet on, with the parameter sets."""
    with av.open(str(source)) as container:
        coded = [bytes(packet) for packet in container.demux(video=0)]
        header = container.streams[0].codec_context.extradata
    (path := source.with_stem("joined")).write_bytes(header + b"".join(coded[start:]))
    return path


@both
@pytest.mark.parametrize("start", [10, 14])
@pytest.mark.parametrize("params", ["bframes=0", "bframes=0:repeat-headers=1", "bframes=2"])
def test_h265_gives_whole_pictures_after_a_sweep(tmp_path, read, start, params):
    path = joined(write(tmp_path / "a.hevc", "hevc", IMAGES[:60], params=f"intra-refresh=1:{params}"), start)
    decoder = Decoder()
    shown = [decoder.decode(frame).rgb() for frame in read(path, quality=None)]
    assert len(shown) >= 60 - start - 30
    assert list(map(number_in, shown)) == list(range(60 - len(shown), 60))
    assert np.abs(np.array(shown, int) - IMAGES[60 - len(shown) : 60]).mean(axis=(1, 2, 3)).max() < 6


@both
def test_a_camera_whose_h264_does_not_mark_its_sweeps(camera, tmp_path, read):
    path = write(tmp_path / "a.ts", "intra-refresh", IMAGES)
    without_markers = rtp(path, 10).replace(b"\x06\x06\x02", b"\x06\x05\x02")
    source = read(f"rtsp://{camera(Rtsp, without_markers).address}/live")
    seen = numbers(take(source, 8))
    assert seen == list(range(seen[0], seen[0] + 8))


def test_packets_are_sent_again_from_a_keyframe(tmp_path):
    refreshed = joined(
        write(tmp_path / "a.hevc", "hevc", IMAGES[:60], params="intra-refresh=1:bframes=0"), 10
    )
    keyed = write(tmp_path / "b.hevc", "hevc", IMAGES[60:70])
    (path := tmp_path / "both.hevc").write_bytes(refreshed.read_bytes() + keyed.read_bytes())
    frames = list(packets(path, fps=1))
    assert len(frames) > 35 and numbers(frames) == list(range(70 - len(frames), 70))
    assert ["packets" in frame for frame in frames[-11:]] == [False] + [True] * 10
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(1)


@both
@pytest.mark.parametrize(("kind", "suffix"), [("camera", "h264"), ("b-frames", "h264"), ("hevc", "hevc")])
@pytest.mark.parametrize("dawn", [0, 1], ids=["steady light", "rising light"])
def test_ordinary_video_that_lacks_its_keyframe_gives_no_grey_pictures(tmp_path, read, kind, suffix, dawn):
    texture = np.random.default_rng(0).integers(0, 100, (48, 64, 1), np.uint8).repeat(2, 0).repeat(2, 1)
    images = [texture.repeat(3, 2) + np.uint8(dawn * number) for number in range(40)]
    path = joined(write(tmp_path / f"a.{suffix}", kind, images, params="keyint=99"), 5)
    with pytest.raises(SetupError, match="none of its frames can be decoded"):
        list(read(path))
