"""Where text may be broken, and how it is laid out in a subtitle's two lines."""

import itertools
import unicodedata
from collections.abc import Sequence

from streamproc_speech._text import CLAUSE_END, SENTENCE_END, UNSPACED

COLUMNS = 42
# A longer word is broken, so that it fits a line even beside a channel's label.
_WIDEST_WORD = 28


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def units(text: str) -> list[str]:
    """The pieces between which a line may end. A word keeps its leading space and its punctuation."""
    pieces: list[str] = []
    for word in text.split():
        pieces.append(" " + word[0])
        for before, character in itertools.pairwise(word):
            kind, used = unicodedata.category(character), width(pieces[-1].lstrip())
            closes = kind[0] in "MP" and kind not in ("Ps", "Pi")
            opened = unicodedata.category(before) in ("Ps", "Pi")
            boundary = UNSPACED.search(before + character) and not closes and not opened
            if boundary or used >= _WIDEST_WORD - (0 if closes else 3):
                pieces.append("")
            pieces[-1] += character
    return pieces


def fits(widths: Sequence[int], indent: int) -> bool:
    """Whether units of these widths go in two lines. It counts each line's leading space, to be safe."""
    totals = list(itertools.accumulate(widths, initial=indent))
    return totals[-1] - max(total for total in totals if total <= COLUMNS) <= COLUMNS


def lines(text: str, indent: int = 0) -> list[str]:
    """One line, or two of like length that part at punctuation if they can. The first is indented."""
    pieces = units(text)
    whole = "".join(pieces).strip()
    if indent + width(whole) <= COLUMNS or len(pieces) < 2:
        return [whole]

    def cost(pair: list[str]) -> tuple[int, int]:
        upper, lower = indent + width(pair[0]), width(pair[1])
        grammar = 24 if SENTENCE_END.search(pair[0]) else 16 if CLAUSE_END.search(pair[0]) else 0
        return max(COLUMNS, upper, lower), abs(upper - lower) - grammar

    pairs = (["".join(pieces[:at]).strip(), "".join(pieces[at:]).strip()] for at in range(1, len(pieces)))
    return min(pairs, key=cost)
