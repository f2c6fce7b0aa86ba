"""Punctuation and spacing, in any script."""

import re
from collections.abc import Iterable

SENTENCE_END = re.compile(r"[.!?\u2026\u061f\u0964\u3002\uff01\uff1f]\W*$")
CLAUSE_END = re.compile(r"[,;:\u2014\u060c\u3001\uff0c\uff1a\uff1b]\W*$")
#: Thai, Lao, Burmese, Khmer, Chinese and Japanese, which are written without spaces.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff9f]")


def joined(texts: Iterable[str]) -> str:
    """Segments' texts as one, with a space between them unless their script has none."""
    pieces: list[str] = []
    for text in filter(None, texts):
        unspaced = not pieces or (UNSPACED.match(pieces[-1][-1]) and UNSPACED.match(text))
        pieces.append(text if unspaced else " " + text)
    return "".join(pieces)
