import pickle
import random
import zlib
from pathlib import Path

import av
import numpy as np
import pytest

from streamproc import BadFrame
from streamproc._protocol import codec
from streamproc.media import Decoder, packets
from streamproc.media._decoding import gop
from streamproc.media._decoding.picture import DisplayTransform, Picture
from tests.media.clips import KINDS, image_file, number_in, numbers, picture, write

WAITING = "waiting for a keyframe"


def run(frames, restore_every=None):
    """Each frame's picture or None, with a worker's roll-back after a failure."""
    decoder, pictures = Decoder(), []
    for index, frame in enumerate(frames):
        before = pickle.dumps(decoder)
        if restore_every and index % restore_every == 0:
            decoder = pickle.loads(before)
        try:
            picture = decoder.decode(frame)
            # Holding pictures changes which of its buffers FFmpeg uses again.
            pictures.append(picture if restore_every else picture.rgb())
        except BadFrame:
            decoder = pickle.loads(before)
            pictures.append(None)
    return [each.rgb() if restore_every and each else each for each in pictures]


@pytest.mark.parametrize("kind", KINDS)
def test_a_restore_before_any_frame_gives_the_same_pixels(clip, kind):
    frames = list(packets(clip(kind)))
    np.testing.assert_array_equal(run(frames, restore_every=1), run(frames))


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_holds_about_one_group(clip, kind):
    decoder, held = Decoder(), []
    for frame in packets(clip(kind)):
        decoder.decode(frame)
        held.append(len(decoder.snapshot()["group"]["packets"]))
    assert max(held) < 20


def test_a_snapshot_is_plain_and_later_frames_leave_it_alone(clip):
    frames, decoder = list(packets(clip("open"))), Decoder()
    numbers(frames[:9], decoder)
    snapshot = decoder.snapshot()
    numbers(frames[9:], decoder)
    for stored in (snapshot, snapshot, codec.decode(codec.encode(snapshot))):
        assert numbers(frames[9:], Decoder.restore(stored)) == list(range(9, 30))
    with pytest.raises(ValueError, match="version 2, not 1"):
        Decoder.restore(snapshot | {"version": 2})


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_of_the_state_opens_whole_and_carries_on(kind):
    """The release wrote the fixture in mid-group, with the frames that follow and its pixels' checksums."""
    stored = pickle.loads((Path(__file__).parent / "decoder-state-1.pickle").read_bytes())[kind]
    for decoder in stored["decoder"], Decoder.restore(stored["snapshot"]):
        assert decoder.snapshot() == stored["snapshot"]
        pictures = [decoder.decode(frame) for frame in stored["frames"]]
        assert [zlib.crc32(each.luma().tobytes()) for each in pictures] == stored["checksums"]
        assert [number_in(np.rot90(each.rgb(), -1)) for each in pictures] == list(range(13, 24))
        assert b"streamproc.media._" not in pickle.dumps(decoder)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("missing", [slice(0, 3), slice(3, 4)], ids=["join", "hole"])
def test_after_missing_frames_it_goes_on_from_the_next_keyframe(clip, kind, missing):
    frames = list(packets(clip(kind)))
    keyframe = next(index for index in range(4, 30) if frames[index]["keyframe"])
    seen = numbers(frames[: missing.start] + frames[missing.stop :])
    seen[missing.start : missing.start] = [WAITING] * (missing.stop - missing.start)
    assert all(each.startswith(WAITING) for each in seen[missing.start : keyframe])
    assert seen[keyframe:10] == [10] * (10 - keyframe)  # the stand-ins of an open group
    whole = 20 if kind == "intra-refresh" else 10
    assert seen[whole:] == list(range(whole, 30))


@pytest.mark.parametrize("kind", ["camera", "b-frames", "hevc"])
def test_damage_stays_in_its_group_and_is_the_same_after_a_restore(clip, kind):
    frames = list(packets(clip(kind)))[:13]
    clean, harmed = run(frames), 0
    for seed in range(25):
        dice, damaged = random.Random(seed), list(frames)
        at = dice.randrange(1, 6)
        data = bytearray(frames[at]["packets"][0])
        data[dice.randrange(4, len(data))] = dice.randrange(256)
        damaged[at] = frames[at] | {"packets": [bytes(data)]}
        pictures = run(damaged)
        assert all(map(np.array_equal, pictures, run(damaged, restore_every=3)))
        np.testing.assert_array_equal(pictures[10:], clean[10:])
        harmed += not all(map(np.array_equal, pictures, clean))
    assert harmed > 10


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"codec": "vp9"}, "the codec is 'vp9'; packets must be h264 or hevc"),
        ({"codec": "hevc"}, "hevc"),
        ({"packets": [b"hello"]}, "not h264 video"),
        ({"packets": [b"\0\0\1hello"]}, "h264"),
        ({"packets": []}, "no packets"),
        ({"packets": "text"}, r"\$.packets"),
        ({"delay": 10**6}, r"\$.delay"),
        ({"skip": 5}, "gave no h264 picture"),
        ({"size": [9000, 9000]}, "9000 x 9000 pixels; the limit is 40,000,000"),
    ],
)
def test_a_bad_keyframe_is_refused_with_the_reason(clip, change, reason):
    frames, decoder = list(packets(clip())), Decoder()
    with pytest.raises(BadFrame, match=reason):
        decoder.decode(frames[0] | change)
    assert numbers(frames[10:12], decoder) == [10, 11]


@pytest.mark.parametrize("kind", ["camera", "hevc"])
@pytest.mark.parametrize("limit", [1000, 640 * 480 - 1])
def test_a_picture_past_the_limit_is_refused_whatever_size_it_claims(tmp_path, kind, limit):
    frame = next(packets(write(tmp_path / "a.mp4", kind, [picture(0, (640, 480))]))) | {"size": [8, 8]}
    with pytest.raises(BadFrame, match=f"640 x 480 pixels; the limit is {limit:,}"):
        Decoder(limit).decode(frame)
    assert Decoder(640 * 480).decode(frame).size == (640, 480)


@pytest.mark.parametrize("limit", ["MAX_PACKETS", "MAX_BYTES"])
def test_a_group_that_goes_on_too_long_is_refused_until_the_next(clip, monkeypatch, limit):
    frames = list(packets(clip()))
    four = [frame["packets"][0] for frame in frames[:4]]
    monkeypatch.setattr(gop, limit, 4 if limit == "MAX_PACKETS" else sum(map(len, four)))
    seen = numbers(frames[:12])
    assert seen[:4] + seen[10:] == [0, 1, 2, 3, 10, 11]
    assert "past the limit" in seen[4] and all(each.startswith(WAITING) for each in seen[5:10])


def test_check_refuses_without_changing_anything(clip):
    frames, decoder = list(packets(clip())), Decoder()
    decoder.decode(frames[0])
    before = decoder.snapshot()
    decoder.check(frames[1])
    for frame, reason in [(frames[2], WAITING), (b"jpeg", "a map with packets or an image")]:
        with pytest.raises(BadFrame, match=reason):
            decoder.check(frame)
    assert decoder.snapshot() == before


@pytest.mark.parametrize("kind", ["camera", "hevc"])
def test_skipping_the_deblocking_filter_survives_a_restore(tmp_path, kind):
    frames = list(packets(write(tmp_path / "a.mp4", kind, params="crf=35")))[:6]
    rough, exact = Decoder(deblock=False), Decoder()
    assert numbers(frames[:5], rough) == numbers(frames[:5], exact)
    restored = pickle.loads(pickle.dumps(rough))
    pixels = rough.decode(frames[5]).rgb()
    assert np.array_equal(pixels, restored.decode(frames[5]).rgb())
    assert not np.array_equal(pixels, exact.decode(frames[5]).rgb())


@pytest.mark.parametrize("kind", ["camera", "hevc"])
def test_the_deblocking_filter_comes_on_for_good_where_keyframes_are_far_apart(tmp_path, kind):
    images = [picture(number % 50) for number in range(90)]
    frames = list(packets(write(tmp_path / "a.mp4", kind, images, params="crf=35:keyint=80")))
    rough, exact, same = Decoder(deblock=False), Decoder(), []
    for number, frame in enumerate(frames):
        if number in (30, 70):
            rough = pickle.loads(pickle.dumps(rough))
        same.append(np.array_equal(rough.decode(frame).rgb(), exact.decode(frame).rgb()))
    assert not any(same[:60]) and all(same[64:])


def test_images_are_decoded_too():
    frames = [{"image": image} for image in (image_file(picture(3)), picture(4), b"junk", np.zeros(3))]
    three, four, junk, flat = numbers(frames)
    assert (three, four) == (3, 4) and "not a JPEG" in junk and "height x width x 3" in flat
    assert "the limit is 100" in numbers(frames[:1], Decoder(100))[0]


def test_a_jpeg_that_lacks_only_its_end_marker_is_decoded():
    jpeg = image_file(picture(3))
    whole, unended = (Decoder().decode({"image": data}).rgb() for data in (jpeg, jpeg[:-2]))
    assert np.array_equal(whole, unended)


def test_a_picture_scales_and_gives_its_brightness(clip):
    frame = next(packets(clip())) | {"turns": 1}
    shown = Decoder().decode(frame)
    assert shown.size == (96, 160) and number_in(np.rot90(shown.rgb(), -1)) == 0
    assert shown.rgb((48, 40)).shape == (40, 48, 3)
    assert shown.rgb((48, 40))[35, 14] == pytest.approx([250, 90, 90], abs=6)
    assert int(shown.grey((24, 40))[0, 0]) == pytest.approx(60, abs=2)
    np.testing.assert_allclose((shown.luma(4) - 16.0) * 255 / 219, shown.grey()[::4, ::4], atol=2)
    assert not shown.luma().flags.writeable


@pytest.mark.parametrize("size", [(52, 30), (33, 19), (7, 1), (127, 72), (400, 20)])
@pytest.mark.parametrize(
    ("pixels", "matrix", "levels"),
    [
        ("yuv420p", "ITU601", "MPEG"),
        ("yuv420p", "ITU709", "MPEG"),
        ("yuv420p", "ITU709", "JPEG"),
        ("yuvj420p", "ITU601", "JPEG"),
    ],
)
def test_a_much_smaller_picture_keeps_its_colours_and_averages_thin_lines(size, pixels, matrix, levels):
    image = np.full((144, 250, 3), (200, 70, 40), np.uint8)
    image[::2] += 30
    frame = av.VideoFrame.from_ndarray(image).reformat(
        format=pixels, dst_colorspace=matrix, dst_color_range=levels
    )
    shown = Picture(frame, DisplayTransform(), {})
    for convert in shown.rgb, shown.grey:
        small = convert(size)
        assert small.shape[:2] == size[::-1]
        assert np.abs(small - convert().mean(axis=(0, 1))).max() <= 6  # 15 without averaging
    y, u, v, to_rgb = shown.planes()
    assert to_rgb @ (y.mean(), u.mean(), v.mean(), 1) == pytest.approx(shown.rgb().mean(axis=(0, 1)), abs=2)
    assert (y.shape, u.shape, v.flags.writeable) == ((144, 250), (72, 125), False)
    assert Picture(frame.reformat(format="yuv444p"), DisplayTransform(), {}).planes() is None
