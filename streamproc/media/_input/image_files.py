"""Image files as a source: finding those of a folder, and reading the pictures of stacks and animations."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from streamproc.errors import SetupError
from streamproc.media._decoding.image import Pixels, open_image, upright_rgb
from streamproc.media._input.address import DEFAULT_FPS

if TYPE_CHECKING:
    from PIL import Image

_log = logging.getLogger("streamproc.media")

#: A file, or the bytes of one that was fetched from a URL.
ImageFile = Path | bytes

_JPEG_SUFFIXES = {".jfif", ".jpe", ".jpeg", ".jpg", ".pjpeg"}
SUFFIXES = _JPEG_SUFFIXES | {".apng", ".avif", ".bmp", ".gif", ".png", ".tif", ".tiff", ".webp"}
# A JPEG's further pictures are previews, depth maps or the other eye's view, and not later moments.
_MULTI_PICTURE_FORMATS = ("TIFF", "PNG", "WEBP", "GIF", "AVIF")
# A TIFF page's tag that marks it as a thumbnail (1) or a mask (4) of another page.
_SUBFILE_TYPE, _NOT_A_PAGE = 254, 1 | 4
#: What browsers take for an animation that states no delay.
_DEFAULT_DELAY_SECONDS = 0.1
#: For the number of frames to expect, only so many of a folder's files are opened.
_FILES_COUNTED = 200
_NAMES_SHOWN = 5


def image_files(source: str) -> list[Path]:
    """The files of a folder, or the source itself if it is an image. Otherwise none."""
    path = Path(source)
    if source and os.path.isdir(path):
        return _images_in(path)
    if not os.path.isfile(path):
        return []
    # An AVIF file by itself may be a film, so it is left to FFmpeg.
    if path.suffix.lower() in SUFFIXES - {".avif"}:
        return [path]
    # FFmpeg reads only the first picture of these formats, which go by many other suffixes.
    with contextlib.suppress(Exception), open_image(path) as image:
        return [path] if image.format in ("TIFF", "WEBP") else []
    return []


def _images_in(folder: Path) -> list[Path]:
    """The folder's images in order of name. A warning names its other files, except hidden ones."""

    def numbers_by_value(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    images, others = [], []
    try:
        for path in sorted(sorted(folder.iterdir()), key=numbers_by_value):
            if path.name.startswith("."):
                continue
            if path.suffix.lower() in SUFFIXES and path.is_file():
                images.append(path)
            else:
                others.append(path.name)
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}") from None
    kinds = ", ".join(sorted(SUFFIXES))
    if not images:
        raise SetupError(f"{folder} holds no images ({kinds})")
    if others:
        more = f" and {len(others) - _NAMES_SHOWN} more" if len(others) > _NAMES_SHOWN else ""
        names = ", ".join(map(repr, others[:_NAMES_SHOWN])) + more
        _log.warning("%s: left out %s; only image files are read (%s)", folder, names, kinds)
    return images


def count_pictures(file: ImageFile) -> int:
    """1 for a file that cannot be read, since it is sent as it is, and the handler says what is wrong."""
    with contextlib.suppress(Exception), open_image(file) as image:
        return max(len(_picture_numbers(image)), 1)
    return 1


def expected_length(files: Sequence[ImageFile]) -> int:
    return sum(map(count_pictures, files[:_FILES_COUNTED])) + len(files[_FILES_COUNTED:])


def nominal_fps(files: Sequence[ImageFile], name: str, fps: float | None) -> float:
    """The rate at which an animation begins. For anything else, the user's or the default."""
    if len(files) == 1 and count_pictures(files[0]) > 1:
        return 1 / next(_decode_each(files[0], name, fps))[1]
    return fps or DEFAULT_FPS


def pictures(
    files: Sequence[ImageFile], name: str, fps: float | None
) -> Iterator[tuple[bytes | Pixels, float]]:
    """Each picture and the seconds for which it is shown. A file of one picture is given as its bytes."""
    for file in files:
        if count_pictures(file) > 1:
            yield from _decode_each(file, name if isinstance(file, bytes) else str(file), fps)
            continue
        try:
            data = file if isinstance(file, bytes) else file.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {file!s}: {error.strerror}") from None
        yield data, 1 / (fps or DEFAULT_FPS)


def _decode_each(file: ImageFile, name: str, fps: float | None) -> Iterator[tuple[Pixels, float]]:
    with open_image(file) as image:
        usual = 1 / (fps or DEFAULT_FPS) if fps or image.format == "TIFF" else _DEFAULT_DELAY_SECONDS
        numbers, damaged = _picture_numbers(image), 0
        for number in numbers:
            try:
                image.seek(number)
                # A copy is turned upright, because an animation draws its next picture over this one.
                pixels = upright_rgb(image.copy())
            except Exception:  # Pillow's decoders raise anything from OSError to SyntaxError.
                damaged += 1
                continue
            yield pixels, image.info.get("duration", 0) / 1000 or usual
    if damaged == len(numbers):
        raise SetupError(f"cannot read {name}: none of its pictures can be decoded")
    if damaged:
        _log.warning(
            "%s is cut off or damaged: it has pictures that cannot be decoded, which are left out", name
        )


def _picture_numbers(image: Image.Image) -> Sequence[int]:
    """The numbers of the file's pictures, without those that only stand for others."""
    if image.format not in _MULTI_PICTURE_FORMATS:
        return [0]
    if image.format != "TIFF":
        # An animated PNG may begin with a picture for viewers that cannot play it.
        return range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
    numbers = []
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            break
        except Exception:
            numbers.append(number)  # The stack is cut off here, which decoding this page will report.
            break
        if not image.getexif().get(_SUBFILE_TYPE, 0) & _NOT_A_PAGE:
            numbers.append(number)
    return numbers
