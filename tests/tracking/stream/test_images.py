import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import streamproc
from streamproc import BadFrame
from streamproc.media import read_image
from tests.tracking.scenes import Squares, boxes, clip, encode, ids, photo, scene


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(image), "JPEG", quality=95, exif=exif)


def png_header(width, height, depth=8, rows=b""):
    def chunk(name, body):
        return struct.pack("!I", len(body)) + name + body + struct.pack("!I", zlib.crc32(name + body))

    head = chunk(b"IHDR", struct.pack("!IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_png(image):
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in image)
    return png_header(image.shape[1], image.shape[0], 16, rows)


VARIANTS = {
    "rotated jpeg": turned,
    "progressive jpeg": lambda image: encode(image, "JPEG", quality=95, progressive=True),
    "cmyk jpeg": lambda image: encode(Image.fromarray(image).convert("CMYK"), "JPEG", quality=95),
    "alpha png": lambda image: encode(Image.fromarray(image).convert("RGBA")),
    "palette png": lambda image: encode(Image.fromarray(image).quantize(8), transparency=b"\xff" * 8),
    "16-bit png": deep_png,
    "webp": lambda image: encode(image, "WEBP", quality=95),
    "avif": lambda image: encode(image, "AVIF", quality=95, speed=10, subsampling="4:4:4"),
    "bmp": lambda image: encode(image, "BMP"),
    "array": lambda image: image,
    "rgba array": lambda image: np.dstack([image, image[..., 0]]),
    "16-bit array": lambda image: image.astype(np.uint16) * 257,
    "base64": lambda image: {"image": base64.b64encode(encode(image)).decode()},
}


@pytest.fixture(scope="module")
def client():
    with streamproc.local(Squares, settings={"max_pixels": 100_000, "max_boxes": 50}) as client:
        yield client


def run(client, frames, **options):
    with client.session("squares", "camera", options=options) as session:
        return list(session.map(frames))


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_images_give_the_clean_result(client, variant):
    clean = run(client, clip(10))
    results = run(client, [VARIANTS[variant](scene(index)) for index in range(10)])
    assert ids(results) == ids(clean) and len(results[-1]["tracks"]) == 2
    np.testing.assert_allclose(boxes(results[-1]), boxes(clean[-1]), atol=1.1)


@pytest.mark.parametrize(
    "save", [lambda grey: encode(grey, "JPEG", quality=98), lambda grey: encode(grey.astype(np.uint16) * 257)]
)
def test_grey_images_keep_their_shades(save):
    grey = scene(8)[..., 0]
    np.testing.assert_allclose(read_image(save(grey), 10**6), np.dstack([grey] * 3), atol=4)


def test_an_avif_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(np.rot90(scene(8)), "AVIF", quality=95, speed=10, exif=exif)
    assert np.abs(read_image(data, 10**6).astype(int) - scene(8)).mean() < 2


@pytest.mark.parametrize("how", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(how):
    data = encode(photo(size=(64, 48)), "JPEG", **how)
    whole = read_image(data, 10**6)
    for missing in 1, 2:
        np.testing.assert_array_equal(read_image(data[:-missing], 10**6), whole)
    with pytest.raises(BadFrame, match="the limit is"):
        read_image(data[:-2], 100)
    # Every shorter length, but for the last two bytes of pixels, which hold one block's finest detail.
    for length in range(data.index(b"\xff\xda"), len(data) - 4):
        with pytest.raises(BadFrame):
            read_image(data[:length], 10**6)


def test_bgr_applies_to_arrays_and_not_to_files(client):
    clean = run(client, clip(10))
    assert run(client, [scene(index)[..., ::-1] for index in range(10)], bgr=True) == clean
    assert run(client, clip(10), bgr=True) == clean


def test_a_change_of_size_keeps_ids_and_answers_in_the_new_pixels(client):
    clean = run(client, clip(14))
    results = run(client, clip(9) + [scene(index).repeat(2, 0).repeat(2, 1) for index in range(9, 14)])
    assert ids(results) == ids(clean)
    np.testing.assert_allclose(boxes(results[-1]), 2 * boxes(clean[-1]), atol=0.02)


BOX = [10, 10, 30, 30, 0.9, 0]
BAD = {
    "cut off or damaged": encode(scene(0), "JPEG")[:-200],
    "not a JPEG": b"hello",
    "these 0 bytes": b"",
    "400 x 300 pixels; the limit is 100,000": png_header(400, 300),
    "more pixels than the limit": png_header(60_000, 60_000),
    "0 x 5 pixels": np.zeros((5, 0, 3), np.uint8),
    "of float32": np.zeros((8, 8, 3), np.float32),
    "send boxes as": np.array([BOX]),
    "not str": "photo.jpg",
    "base64": {"image": "photo.jpg"},
    "neither an image nor detections": {"picture": b""},
    "box 1 is not finite": {"detections": [BOX, [np.nan, *BOX[1:]]]},
    "box 0 is inverted": {"detections": [[30, 10, 10, 30, 0.9, 0]]},
    "beyond": {"detections": [[0, 0, 1e200, 1e200, 0.9, 0]]},
    "whole number": {"detections": [[10, 10, 30, 30, 1, 0.9]]},
    "51 boxes; the limit is 50": {"detections": [BOX] * 51},
    "not 1 x 5": {"detections": [BOX[:5]]},
    "N x 6 numbers": {"detections": [BOX, ["a"]]},
    "time must be": {"detections": [BOX], "time": float("inf")},
    "item 1 of the list": [encode(scene(5)), b"hello"],
    "257 items": [{"detections": []}] * 257,
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_frame_says_why_and_leaves_no_trace(client, reason):
    frames = clip(10)
    with client.session("squares", "camera") as session:
        outcomes = list(session.outcomes([*frames[:5], BAD[reason], *frames[5:]]))
    error = outcomes.pop(5).error
    assert isinstance(error, BadFrame) and reason in str(error)
    assert [outcome.result for outcome in outcomes] == run(client, frames)
