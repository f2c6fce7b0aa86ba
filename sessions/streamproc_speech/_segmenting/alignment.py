"""Times a window's words by the decoder's attention, and finds the speech that none of them covers."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from streamproc_speech._audio.pcm import Floats
from streamproc_speech._segmenting.languages import phrases
from streamproc_speech._segmenting.windows import BLOCK_S, PAUSE, SpeechWindow

# The audio that one column of Whisper's attention stands for.
_POSITION_S = 0.02
# A token takes the positions that it attends to at least this much, relative to its own peak.
_LEAST_AFFINITY = 0.38
# Attention counts for this much where the voice detector heard nothing, since Whisper attends to silence too.
_IN_SILENCE = 0.3
# Attention peaks inside a word, so a word also takes this much of the speech before and after that part.
_BEFORE_S, _AFTER_S = 0.2, 0.3
# A long word's last syllables get little attention. So a word lasts until a pause that comes this soon.
_TAIL_S = 0.8
# A number, an address or an acronym may take this long a character to say, which its attention does not show.
_SPELLED, _ACRONYM = re.compile(r"\d|\w[.@/:]\w"), re.compile("[A-Z]{2}")
_CHARACTER_S, _MOST_UNATTENDED_S = 0.7, 2.0
# A word that stands alone between pauses joins the next word, if it has this affinity for the time before it.
_JOINS_AFFINITY, _JOINS_S = 0.75, (-0.4, 0.1)
# Less speech than this between two words is a hesitation or a long syllable, unless pauses set it apart.
_MISSED_S, _MISSED_APART_S = 0.8, 0.25

Span = tuple[float, float]


class TimedWord(NamedTuple):
    #: With its leading space, in languages that have one.
    text: str
    start: float
    end: float
    #: The log probability of each of its tokens.
    scores: tuple[float, ...] = ()


def word_times(window: SpeechWindow, words: Sequence[tuple[str, int]], attention: Floats) -> list[Span]:
    """Each word's start and end in the stream.

    `words` are texts, each with its number of tokens. `attention` is [those tokens, the window's positions].
    """
    blocks = (np.arange(attention.shape[1]) * _POSITION_S / BLOCK_S).astype(int)
    voiced = np.frombuffer(window.voiced + b"\0", np.uint8).take(blocks, mode="clip")
    affinity = _affinity(attention * np.where(voiced, 1, _IN_SILENCE))
    pauses = [(pause.start() * BLOCK_S, pause.end() * BLOCK_S) for pause in PAUSE.finditer(window.voiced)]
    first_s, last_s = window.voiced.find(1) * BLOCK_S, (window.voiced.rfind(1) + 1) * BLOCK_S
    pauses = [(0.0, first_s), *pauses, (last_s, len(window.voiced) * BLOCK_S + 1)]

    # Some fine-tunes write everything in capitals.
    capitals = "".join(text for text, _ in words).isupper()
    spelled = {text for text, _ in words if _SPELLED.search(text) or (_ACRONYM.search(text) and not capitals)}
    tokens = [slice(*span) for span in pairwise(accumulate((count for _, count in words), initial=0))]

    def attended() -> list[Span]:
        runs, cores = _align(affinity), []
        for (text, count), own in zip(words, tokens, strict=True):
            core = runs[own][0][0], runs[own][-1][1]
            # Only a long number or an address is really said with pauses inside it.
            if count <= 2 or text not in spelled:
                core = _without_pauses(core, affinity[own], pauses)
                core = core if text in spelled else _after_any_skip(core, runs[own])
            cores.append(core)
        return cores

    cores = attended()
    # A phrase's first word also attends to whatever Whisper skipped before it, such as another's short reply.
    strays = [
        (tokens[number], onset_s)
        for number, onset_s in _between_pauses(cores, pauses)
        if words[number][0][-1].isalnum() and _attends_before(affinity[tokens[number]], cores[number + 1])
    ]
    for own, onset_s in strays:
        affinity[own, : int(onset_s / _POSITION_S)] = 0
    cores = attended() if strays else cores

    spans: list[Span] = []
    for (text, _), (start, end), (following, _) in zip(words, cores, [*cores[1:], (np.inf, 0)], strict=True):
        said_s = _CHARACTER_S * sum(map(str.isalnum, text)) if text in spelled else 0.0
        more = min(_MOST_UNATTENDED_S, max(0.0, said_s - (end - start)))
        earliest = max([spans[-1][1] if spans else 0.0, *(min(b, start) for a, b in pauses if a < start)])
        latest = min([following, *(max(a, end) for a, b in pauses if b > end)])
        if latest == following or latest - end > _TAIL_S + more:
            latest = min(latest, end + _AFTER_S + more)
        spans.append((max(earliest, start - _BEFORE_S - more), latest))
    return [(window.start * BLOCK_S + start, window.start * BLOCK_S + end) for start, end in spans]


def uncovered(window: SpeechWindow, words: Sequence[TimedWord]) -> list[SpeechWindow]:
    """The parts of the window that hold speech and no word. Without any word, they are its phrases."""
    size = len(window.voiced)
    spans = [[round(time / BLOCK_S) - window.start for time in (word.start, word.end)] for word in words]
    edges = [0, *(min(size, max(0, edge)) for span in spans for edge in span), size]
    between = list(zip(edges[::2], edges[1::2], strict=True))
    parts = [window.part(*span) for span in (phrases(window, 0, size) if (0, size) in between else between)]
    return [part for part in parts if len(part.voiced) < size and _could_hold_a_word(part)]


def _could_hold_a_word(part: SpeechWindow) -> bool:
    return part.voiced_s >= _MISSED_S or part.voiced.strip(b"\1").count(1) * BLOCK_S >= _MISSED_APART_S


def _between_pauses(words: Sequence[Span], pauses: Sequence[Span]) -> list[tuple[int, float]]:
    """The number of each word that is alone between two pauses, and when the next word's phrase starts."""
    onsets = [max((b for a, b in pauses if a < (start + end) / 2), default=0.0) for start, end in words]
    neighbours = zip([-1.0, *onsets], onsets, onsets[1:], strict=False)
    return [(number, after) for number, (before, own, after) in enumerate(neighbours) if before < own < after]


def _attends_before(affinity: Floats, word: Span) -> bool:
    first, last = (max(0, int((word[0] + offset) / _POSITION_S)) for offset in _JOINS_S)
    return bool(affinity[:, first : last + 1].max() >= _JOINS_AFFINITY)


def _affinity(attention: Floats) -> Floats:
    """How much each position belongs to each token, from 0 to 1."""
    smooth = np.fmax(attention, 0)  # This replaces NaN.
    # The median of three removes the single positions that every token attends to.
    left, right = smooth[:, :-2], smooth[:, 2:]
    smooth[:, 1:-1] = np.maximum(
        np.minimum(left, right), np.minimum(np.maximum(left, right), smooth[:, 1:-1])
    )
    # The square root keeps one token's sharp peak from outweighing its neighbour's broad attention.
    affinity: Floats = np.sqrt(smooth / (smooth.max(axis=1, keepdims=True) + 1e-9))
    return affinity


def _align(affinity: Floats) -> list[Span]:
    """Gives each token a run of positions, in order, for the most affinity. Positions may go to no token."""
    count, size = affinity.shape
    # Every token gets a position, so very fast text needs finer ones.
    finer = -(-count // size)
    totals = np.zeros((count, size * finer + 1))
    (affinity.repeat(finer, 1) - _LEAST_AFFINITY).cumsum(axis=1, dtype=float, out=totals[:, 1:])
    # best[p] is the most that the tokens so far can collect from the first p positions.
    best, starting, ending = np.zeros(size * finer + 1), [], np.full_like(totals, -np.inf)
    for total, ends in zip(totals, ending, strict=True):
        starting.append(best - total)
        np.maximum.accumulate(starting[-1][:-1], out=ends[1:])
        ends += total
        best = np.maximum.accumulate(ends)
    spans, start = [], size * finer
    for starts, ends in zip(starting[::-1], ending[::-1], strict=True):
        end = int(ends[: start + 1].argmax())
        start = int(starts[:end].argmax())
        spans.append((start * _POSITION_S / finer, end * _POSITION_S / finer))
    return spans[::-1]


def _after_any_skip(span: Span, runs: Sequence[Span]) -> Span:
    """A word's first token may attend to speech that Whisper skips. Its later ones attend to the word."""
    start, end = span
    skips = [b for (_, a), (b, _) in pairwise(runs) if start < a and a + _MISSED_S <= b < end]
    return max(skips, default=start), end


def _without_pauses(span: Span, affinity: Floats, pauses: Sequence[Span]) -> Span:
    """The part of a word's span between two pauses that it attends to most."""
    start, end = span
    parts = [(max(start, after), min(end, before)) for (_, after), (before, _) in pairwise(pauses)]
    parts = [part for part in parts if part[0] < part[1]] or [span]
    if len(parts) == 1:
        return parts[0]
    peaks = affinity.max(0)
    return max(
        parts, key=lambda part: peaks[int(part[0] / _POSITION_S) : int(part[1] / _POSITION_S) + 1].sum()
    )
