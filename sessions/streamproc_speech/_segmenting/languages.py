"""Splits a window where its language changes."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from streamproc_speech._segmenting.windows import SpeechWindow

# Less speech than this says little about its language.
_PHRASE_S = 1.5
# The probabilities that change a stream's language, for a phrase and for less. Accents reach about 0.8.
_SURE, _SURE_IF_SHORT = 0.85, 0.95
# The probability that gives a stream its first language.
_LIKELY = 0.7
_GAP = re.compile(b"\0\0+")


class LanguageEstimate(NamedTuple):
    """The likeliest language of a window's blocks from `first` up to `stop`."""

    first: int
    stop: int
    voiced_s: float
    language: str
    probability: float

    @property
    def sure(self) -> bool:
        return self.probability >= (_SURE if self.voiced_s >= _PHRASE_S else _SURE_IF_SHORT)

    @property
    def likely(self) -> bool:
        return self.sure or (self.probability >= _LIKELY and self.voiced_s >= _PHRASE_S)


def by_language(
    window: SpeechWindow, language: str, checked: Sequence[LanguageEstimate]
) -> list[tuple[SpeechWindow, str]]:
    """The window in parts of one language each, given estimates for its doubtful stretches heard alone."""
    present = {estimate.language for estimate in checked if estimate.sure}
    languages: list[str | None] = [language] * len(window.voiced)
    for estimate in checked:
        # A stretch that is still unclear goes with the one before it.
        clear = estimate.language in present or (estimate.language == language and estimate.likely)
        size = estimate.stop - estimate.first
        languages[estimate.first : estimate.stop] = [estimate.language if clear else None] * size
    opening = next(filter(None, languages), language)
    filled = itertools.accumulate(
        languages[1:], lambda last, this: this or last, initial=languages[0] or opening
    )
    parts, first = [], 0
    for spoken, blocks in itertools.groupby(filled):
        stop = first + len(list(blocks))
        parts.append((window.part(first, stop), spoken))
        first = stop
    return parts


def phrases(window: SpeechWindow, first: int, stop: int) -> list[tuple[int, int]]:
    """The blocks' phrases: they are split at the longest gaps while both sides keep enough speech."""
    gaps = sorted(_GAP.finditer(window.voiced, first, stop), key=lambda gap: gap.start() - gap.end())
    for gap in gaps:
        middle = (gap.start() + gap.end()) // 2
        if min(window.part(first, middle).voiced_s, window.part(middle, stop).voiced_s) >= _PHRASE_S:
            return phrases(window, first, middle) + phrases(window, middle, stop)
    return [(first, stop)]
