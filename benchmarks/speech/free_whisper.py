"""The speech handler with a Whisper that costs nothing. All else works as it does beside a GPU."""

from unittest import mock

import numpy as np

from streamproc_speech import Speech
from streamproc_speech._whisper import step
from streamproc_speech._whisper.model import Whisper

TOKENS_PER_SECOND, POSITIONS_PER_SECOND, OPENING = 3.3, 50, 4
WORDS = [
    "the",
    "old",
    "man",
    "went",
    "down",
    "to",
    "his",
    "boat",
    "and",
    "saw",
    "that",
    "it",
    "was",
    "full",
    "of",
    "water",
    "from",
    "last",
    "night",
]


class FreeWhisper(Speech):
    """Says words at an even pace until the audio ends. Every other word has a rival, which takes a beam."""

    def __init__(self, device: str) -> None:
        whisper = Whisper("openai/whisper-tiny", device, 64, True, False)
        with mock.patch("streamproc_speech._handler.Whisper", return_value=whisper):
            super().__init__("cuda")
        vocabulary, self.lengths = self._whisper.vocabulary, {}
        tokens = [vocabulary.encode(word)[0] for word in WORDS]
        positions = np.arange(30 * POSITIONS_PER_SECOND)
        #: The prediction after each number of tokens.
        self.lines = np.zeros((self._whisper.positions + 1, step.ATTENTION.start + len(positions)), "f4")
        self.lines[:, [step.LANGUAGE, step.LANGUAGE_PROBABILITY]] = vocabulary.languages["en"], 1
        for said, line in enumerate(self.lines, -OPENING):
            line[step.TOKENS] = np.roll(tokens, -said)[: step.CHOICES]
            line[step.LOG_PROBABILITIES] = -0.1, -1.5 if said % 2 else -4, -5, -6
            distance = positions * TOKENS_PER_SECOND / POSITIONS_PER_SECOND - said - 0.5
            line[step.ATTENTION] = np.exp(-np.minimum(distance**2 * 4, 30))
        self.ends = self.lines.copy()
        self.ends[:, step.TOKENS.start] = vocabulary.end
        self._whisper.encode, self._whisper.step = self.free_encode, self.free_step

    def free_encode(self, windows, rows):
        for window, row in zip(windows, rows, strict=True):
            self.lengths[row] = OPENING + len(window) / 16000 * TOKENS_PER_SECOND

    def free_step(self, steps):
        seen = [each.sees[-each.wanted :].sum(axis=1) for each in steps]
        return [
            np.where(counts[:, None] < self.lengths[each.row], self.lines[counts], self.ends[counts])
            for each, counts in zip(steps, seen, strict=True)
        ]
