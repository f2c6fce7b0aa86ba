"""Names for the files that `--out` gets, one per source."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from streamproc._source_names import is_url, url_stem
from streamproc.errors import SetupError

_MAX_STEM_BYTES = 200


def output_names(sources: Iterable[str]) -> list[str]:
    """Each source's stem, safe as a file name and distinct even where case is ignored."""
    wanted = [_stem(source) for source in sources]
    reserved = {stem.casefold() for stem in wanted}
    taken: dict[str, str] = {}
    for stem in wanted:
        name, number = stem, 1
        while name.casefold() in taken or (number > 1 and name.casefold() in reserved):
            number += 1
            name = f"{stem}-{number}"
        taken[name.casefold()] = name
    return list(taken.values())


def prepare_folder(folder: Path, outputs: Iterable[Path], sources: Iterable[str]) -> None:
    """Make the folder, and refuse an output that is one of the sources."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {folder}: {error.strerror}") from None
    read = _files(sources)
    for identity in _files(outputs).keys() & read.keys():
        raise SetupError(f"the output would overwrite {read[identity]}; choose another --out")


def _files(paths: Iterable[str | Path]) -> dict[tuple[int, int], str | Path]:
    """The paths that exist, by device and inode, so that links and other spellings of a path match."""
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            files[found.st_dev, found.st_ino] = path
    return files


def _stem(source: str) -> str:
    if source == "-":
        return "stdin"
    stem = url_stem(source) if is_url(source) else PurePath(source).stem
    stem = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", stem).strip(". ")
    return stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore") or "source"
