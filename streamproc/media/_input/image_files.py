"""Finding the image files of a folder."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from streamproc.errors import SetupError

_log = logging.getLogger("streamproc.media")

SUFFIXES = {".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".pjpeg", ".png", ".tif", ".tiff", ".webp"}
_NAMES_SHOWN = 5


def images_in(folder: Path) -> list[Path]:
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
