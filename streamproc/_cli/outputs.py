"""Names for the files that `--out` gets, one per source."""

import re
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

_MAX_STEM_BYTES = 200


def stems(sources: list[str]) -> list[str]:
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


def _stem(source: str) -> str:
    if source == "-":
        return "stdin"
    if "://" in source:
        # Never the whole URL: it may hold a password.
        url = urlsplit(source)
        stem = PurePath(unquote(url.path)).stem or url.hostname or ""
    else:
        stem = PurePath(source).stem
    stem = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", stem).strip(". ")
    return stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore") or "source"
