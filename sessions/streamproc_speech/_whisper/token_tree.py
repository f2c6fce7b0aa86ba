"""The texts that one cache row holds, and what the decoder predicts after each."""

from collections.abc import Sequence

import numpy as np

from streamproc_speech._whisper.step import DecoderStep, Mask, Predictions

Tokens = tuple[int, ...]


class TokenTree:
    """Every text follows the same opening, and takes one slot: that of its last token."""

    def __init__(self, opening: list[int]) -> None:
        self._opening = opening
        self._used = 0
        #: For each text, the slots of the opening and of all its tokens.
        self._slots: dict[Tokens, Mask] = {}
        self._predictions: dict[Tokens, Predictions] = {}
        self._asked: Sequence[Tokens] = []

    def __contains__(self, text: Tokens) -> bool:
        return text in self._predictions

    def __getitem__(self, text: Tokens) -> Predictions:
        return self._predictions[text]

    def __len__(self) -> int:
        return len(self._predictions)

    def step(self, row: int, texts: Sequence[Tokens]) -> DecoderStep:
        """Ask about new texts, each one token longer than an earlier one. The very first is the empty one."""
        tokens = [token for text in texts for token in text[-1:] or self._opening]
        first, self._used, self._asked = self._used, self._used + len(tokens), texts
        sees = np.zeros((len(tokens), self._used), bool)
        for index, text in enumerate(texts, len(tokens) - len(texts)):
            if text:
                before = self._slots[text[:-1]]
                sees[index, : len(before)] = before
                sees[index, first + index] = True
            else:
                sees[: index + 1] = np.tri(index + 1, self._used, dtype=bool)
            self._slots[text] = sees[index, : first + index + 1]
        return DecoderStep(row, first, tokens, sees, len(texts))

    def apply(self, predictions: Predictions) -> None:
        self._predictions.update(zip(self._asked, predictions, strict=True))
