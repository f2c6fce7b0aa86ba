"""What a search asks of the decoder, and what it gets back."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

#: The encoder gives one position for this much audio: 20 ms.
SAMPLES_PER_POSITION = 320
#: The candidates in one prediction, and so the widest beam.
CHOICES = 4

#: A line for each prediction, with these columns.
Predictions = npt.NDArray[np.float32]
NO_SPEECH, LANGUAGE, LANGUAGE_PROBABILITY = range(3)
TOKENS = slice(3, 3 + CHOICES)
LOG_PROBABILITIES = slice(TOKENS.stop, TOKENS.stop + CHOICES)
ATTENTION = slice(LOG_PROBABILITIES.stop, None)

Mask = npt.NDArray[np.bool_]


@dataclass(slots=True)
class DecoderStep:
    """Put `tokens` in a cache row's slots from `slot` on, and predict after each of the last `wanted`.

    A row holds a tree of texts: each token sees only the slots of the tokens before it in its own text.
    So beams share one row, and the audio in it, and nothing is ever copied between them.
    """

    row: int
    slot: int
    tokens: list[int]
    #: [tokens, slots up to the last new one]. A token sees itself.
    sees: Mask
    wanted: int = 1
    #: [tokens, the audio's first positions], true where a token is not to listen. None hides nothing.
    hidden: Mask | None = None

    @classmethod
    def chain(cls, row: int, slot: int, tokens: list[int], wanted: int = 1) -> "DecoderStep":
        """Tokens that follow everything in the row, and each other."""
        return cls(row, slot, tokens, np.tri(len(tokens), slot + len(tokens), slot, dtype=bool), wanted)
