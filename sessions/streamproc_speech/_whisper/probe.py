"""Asks Whisper whether a window has speech, and in which language.

Whisper names one language for all that it hears, and then translates or garbles the rest. So each phrase is
asked about too, with the other audio hidden from the decoder. That needs no more encoding, but the answer
leans towards the window's main language. A phrase that is doubtful even so is then encoded by itself.
"""

import itertools

import numpy as np

from streamproc_speech._audio.vad import BLOCK
from streamproc_speech._segmenting.languages import LanguageEstimate, phrases
from streamproc_speech._segmenting.windows import SpeechWindow
from streamproc_speech._whisper import step
from streamproc_speech._whisper.step import SAMPLES_PER_POSITION, DecoderStep, Predictions
from streamproc_speech._whisper.vocabulary import Vocabulary

# A phrase is doubtful if the stream's language has a lower probability than this. Left context sways the
# answer further: Portuguese after Spanish can pass for Spanish at 0.9.
_DOUBTFUL, _DOUBTFUL_AFTER_CONTEXT = 0.5, 0.95


class LanguageProbe:
    """One decoder step that tells whether a window has speech, and in which language."""

    def __init__(
        self, vocabulary: Vocabulary, window: SpeechWindow, before: bytes = b"", by_phrase: bool = False
    ) -> None:
        """`before` is audio that is encoded ahead of the window, and is not asked about."""
        self.samples = np.frombuffer(before + window.audio, "<i2")
        #: Where the window starts in `samples`.
        self.offset = len(before) // 2
        self.no_speech = 0.0
        self._vocabulary = vocabulary
        self._window = window
        whole = 0, len(window.voiced)
        self._spans = list(dict.fromkeys([whole, *(phrases(window, *whole) if by_phrase else [])]))
        self._estimates: list[LanguageEstimate] = []

    @property
    def done(self) -> bool:
        return bool(self._estimates)

    @property
    def whole(self) -> LanguageEstimate:
        return self._estimates[0]

    def next_step(self, row: int) -> DecoderStep:
        count = len(self._spans)
        hidden = np.ones((count, len(self.samples) // SAMPLES_PER_POSITION), bool)
        for line, span in zip(hidden, self._spans, strict=True):
            first, stop = ((self.offset + block * BLOCK) // SAMPLES_PER_POSITION for block in span)
            line[first : stop + 2] = False
        tokens, sees = [self._vocabulary.start] * count, np.eye(count, dtype=bool)
        return DecoderStep(row, 0, tokens, sees, count, hidden if hidden.any() else None)

    def apply(self, predictions: Predictions) -> None:
        self.no_speech = float(predictions[0, step.NO_SPEECH])
        for span, line in zip(self._spans, predictions, strict=True):
            language = self._vocabulary.language(int(line[step.LANGUAGE]))
            voiced_s = self._window.part(*span).voiced_s
            probability = float(line[step.LANGUAGE_PROBABILITY])
            self._estimates.append(LanguageEstimate(*span, voiced_s, language, probability))

    def doubts(self, language: str) -> list[tuple[int, int]]:
        """The stretches that may not be in `language`. Neighbours that sound alike are one stretch."""
        least = _DOUBTFUL_AFTER_CONTEXT if self.offset else _DOUBTFUL

        def suspicion(phrase: LanguageEstimate) -> str | None:
            return None if phrase.language == language and phrase.probability >= least else phrase.language

        groups = itertools.groupby(self._estimates[1:] or self._estimates, suspicion)
        stretches = [list(group) for suspected, group in groups if suspected]
        return [(group[0].first, group[-1].stop) for group in stretches]
