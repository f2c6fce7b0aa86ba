"""An image file of any ordinary kind, as upright 8-bit RGB."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamproc._extras import needs_extra
from streamproc.errors import BadFrame
from streamproc.media._decoding.packet_frame import check_size

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL import Image

Pixels = NDArray[np.uint8]

# Pillow reads more formats, but for some of those it starts outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PROGRESSIVE_FRAME, _SCAN_START = b"\xff\xc2", b"\xff\xda"

# A file of a few kilobytes can take 300 MB to decode, and malloc keeps that much for each thread that has
# done so. Huge images are therefore decoded on two threads of their own.
_HUGE_PIXELS = 16_000_000
_HUGE_DECODERS = ThreadPoolExecutor(2, "huge-images")


def read_image(data: bytes, max_pixels: int = 40_000_000) -> Pixels:
    """An image file's bytes as an upright RGB array. Raises `BadFrame`."""
    with needs_extra("media"):
        from PIL import Image, UnidentifiedImageError

    try:
        with open_image(data) as image:
            check_size(*image.size, max_pixels)
            if image.width * image.height > _HUGE_PIXELS:
                return _HUGE_DECODERS.submit(_decode_file, data, image).result()
            return _decode_file(data, image)
    except BadFrame:
        raise
    except UnidentifiedImageError:
        raise BadFrame(
            f"these {len(data)} bytes are not a JPEG, PNG, WebP, AVIF, BMP, TIFF or GIF image"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadFrame(f"the image has more pixels than the limit of {max_pixels:,}") from None
    except Exception as error:  # Pillow's decoders raise anything from OSError to SyntaxError.
        raise BadFrame(f"the image is cut off or damaged: {error}") from None


def as_frame(image: Any, max_pixels: int) -> VideoFrame:
    """An image file's bytes or an RGB array, upright. Raises `BadFrame`."""
    with needs_extra("media"):
        import av

    if isinstance(image, bytes | bytearray | memoryview):
        image = read_image(bytes(image), max_pixels)
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise BadFrame("an image is a file's bytes, or a height x width x 3 array of uint8")
    if not image.size:
        raise BadFrame("the image has no pixels")
    check_size(image.shape[1], image.shape[0], max_pixels)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")


@contextlib.contextmanager
def open_image(file: bytes | Path) -> Iterator[Image.Image]:
    with needs_extra("media"):
        from PIL import Image

    # Given a path, Pillow would map an uncompressed TIFF into memory, and garble one that has to be turned.
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened:
        yield Image.open(opened, formats=_FORMATS)


def _decode_file(data: bytes, image: Image.Image) -> Pixels:
    try:
        return upright_rgb(image)
    except OSError:
        if data.startswith(_JPEG_START) and (whole := _decode_unended(data, image)) is not None:
            return whole
        raise


def upright_rgb(image: Image.Image) -> Pixels:
    """The pixels of an open image, which is turned in place."""
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255.
        return np.dstack([(np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)] * 3)
    if image.mode == "P":
        return np.asarray(image.convert("RGBA"))[..., :3]
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_unended(jpeg: bytes, header: Image.Image) -> Pixels | None:
    """The pixels of a JPEG that lacks only its end marker, as some cameras send it. None if it lacks more.

    Given the marker, the decoder would also accept a file that is cut short, and fill the rest with grey.
    So the file is decoded with three different paddings instead. Only a whole picture is the same with each.
    """
    jpeg, end = jpeg.removesuffix(_JPEG_END[:1]), b""
    if header.info.get("progressive"):
        if not _has_last_scan(jpeg, len(header.getbands())):
            return None
        end = _JPEG_END  # Without it, the decoder waits for another scan.
    pictures = []
    for byte in b"\x00", b"\x55", b"\xe7":
        try:
            with open_image(jpeg + byte * 8 + end) as image:  # The decoder reads up to 8 bytes ahead.
                pictures.append(upright_rgb(image))
        except OSError:
            return None
    return pictures[0] if all(np.array_equal(pictures[0], other) for other in pictures[1:]) else None


def _has_last_scan(jpeg: bytes, channels: int) -> bool:
    """Whether a progressive JPEG has all its scans: they cover each channel's 64 coefficients to bit 0."""
    covered = 0
    for scan in jpeg.rpartition(_PROGRESSIVE_FRAME)[2].split(_SCAN_START)[1:]:
        header = scan[: int.from_bytes(scan[:2])]
        # The header has the number of channels in byte 2. It ends with the first and the last coefficient,
        # and a byte whose low half is the lowest bit that the scan holds.
        if len(header) >= 8 and header[-1] % 16 == 0:
            covered += header[2] * (header[-2] - header[-3] + 1)
    return covered == 64 * channels
