"""Compares the decoder's graphs with the plain decoder, on the same weights and the same cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from streamproc_speech._whisper import step
from streamproc_speech._whisper.step import DecoderStep, Predictions

Decoder = Callable[[Sequence[DecoderStep]], list[Predictions]]

# Half precision moves a log probability by a few hundredths. Another row's audio and text move it by about 1.
_MOST_SCORE_ERROR = 0.25
# The share of a token's attention that may fall elsewhere.
_MOST_ATTENTION_ERROR = 0.03
_OPENING = 6


def graphs_agree(graphed: Decoder, plain: Decoder, rows: int, slots: int, start: int) -> bool:
    """Tries each batch size, early and late in a row. Every row must have been given its audio."""
    for batches in _trials(rows, slots, start):
        # The graphs go first, or their second step could read what the plain decoder wrote to the cache.
        got, wanted = (
            np.concatenate([lines for batch in batches for lines in run(batch)]) for run in (graphed, plain)
        )
        error = np.abs(got - wanted)
        # Scores are compared and tokens are not, since rounding may swap two that are equally likely.
        scores_agree = error[:, step.LOG_PROBABILITIES].max() <= _MOST_SCORE_ERROR
        moved = error[:, step.ATTENTION].sum(axis=1) / wanted[:, step.ATTENTION].sum(axis=1) / 2
        if not (scores_agree and moved.max() <= _MOST_ATTENTION_ERROR):
            return False
    return True


def _trials(rows: int, slots: int, start: int) -> Iterator[list[list[DecoderStep]]]:
    """An opening for each row, which runs in a wide graph, and then a token, which runs in a narrow one."""
    random = np.random.default_rng(0)
    for count in sorted({min(2**power, rows) for power in range(rows.bit_length() + 1)}):
        for slot in (0, slots // 2):
            texts = [
                [start, *tokens] for tokens in random.integers(start // 2, size=(count, _OPENING)).tolist()
            ]
            yield [
                [_after_gap(row, slot, 0, text[:-1]) for row, text in enumerate(texts)],
                [_after_gap(row, slot, _OPENING, text[-1:]) for row, text in enumerate(texts)],
            ]


def _after_gap(row: int, gap: int, position: int, tokens: list[int]) -> DecoderStep:
    """The tokens of a text that starts in the slot `gap`."""
    chain = DecoderStep.chain(row, position, tokens)
    return replace(chain, slot=gap + position, sees=np.pad(chain.sees, ((0, 0), (gap, 0))))
