"""Whisper's decoder over a table of cache rows, one row for each window being decoded.

A step only writes cache slots that it names, so running it again after a failure is harmless.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from streamproc_speech._whisper.encoder import CrossAttentionCache
from streamproc_speech._whisper.layers import SelfAttention, WhisperWeights
from streamproc_speech._whisper.logits import LogitsHead
from streamproc_speech._whisper.step import DecoderStep, Mask, Predictions
from streamproc_speech._whisper.vocabulary import Vocabulary


class RowGroup(NamedTuple):
    """Rows that attend together, each with the same number of new tokens."""

    rows: slice | Tensor
    tokens: slice
    #: [rows, 1, tokens of a row, slots]
    sees: Tensor
    #: How many positions of the audio they read.
    length: int
    #: [rows, 1, tokens of a row, length], true for audio that a token is not to listen to.
    hidden: Tensor | None = None


class _DecoderBlock:
    def __init__(self, weights: WhisperWeights, name: str, aligning: list[int]) -> None:
        self.own = SelfAttention(weights, name)
        self.norm = weights.norm(f"{name}.encoder_attn_layer_norm")
        self.query = weights.linear(f"{name}.encoder_attn.q_proj")
        self.merge = weights.linear(f"{name}.encoder_attn.out_proj")
        self.feed_forward = weights.feed_forward(name)
        #: The heads whose attention follows the speech.
        self.aligning = torch.tensor(aligning, device=weights.device) if aligning else None


class WhisperDecoder:
    def __init__(
        self, weights: WhisperWeights, config: dict[str, Any], vocabulary: Vocabulary, rows: int
    ) -> None:
        self._heads, layers = config["decoder_attention_heads"], config["decoder_layers"]
        self._embeddings = weights.tensor("decoder.embed_tokens.weight")
        self._places = weights.tensor("decoder.embed_positions.weight")
        aligning = _aligning_heads(config)
        self._blocks = [_DecoderBlock(weights, f"decoder.layers.{i}", aligning[i]) for i in range(layers)]
        self._norm = weights.norm("decoder.layer_norm")
        self._logits = LogitsHead(weights, vocabulary, self._embeddings)

        #: The longest text, and the tokens that a row holds for all its beams together.
        self.positions, self.slots = len(self._places), slots(config)
        width = config["d_model"] // self._heads
        # One spare slot takes the writes of a padded step.
        self._written = weights.zeros(layers, 2, rows, self._heads, self.slots + 1, width)
        self.audio_positions: int = config["max_source_positions"]
        pairs = weights.zeros(layers, 2, rows, self._heads, self.audio_positions, width)
        self.memory = CrossAttentionCache(
            pairs, weights.zeros(rows, self.audio_positions), [self.audio_positions] * rows
        )

    def clear(self, row: int) -> None:
        """Zeroes a row for padded steps, which read unused slots: a mask does not hide old infinities."""
        self._written[:, :, row].zero_()
        self.memory.pairs[:, :, row, :, self.memory.lengths[row] :].zero_()

    def __call__(self, steps: Sequence[DecoderStep]) -> list[Predictions]:
        """Runs steps as suits a CPU: each row attends to its cache in place, without copies or padding."""
        device = self._places.device
        numbers = [
            (token, step.slot + index, position, step.row)
            for step in steps
            for index, token, position in zip(itertools.count(), step.tokens, positions(step.sees).tolist())
        ]
        wanted: list[int] = []
        spans, first = [], 0
        for step in steps:
            stop = first + len(step.tokens)
            length, hidden = self.memory.lengths[step.row], None
            sees = torch.from_numpy(step.sees)[None, None].to(device)
            if step.hidden is not None:
                padded = np.pad(step.hidden, ((0, 0), (0, length - step.hidden.shape[1])))
                hidden = torch.from_numpy(padded)[None, None].to(device)
            spans.append(RowGroup(slice(step.row, step.row + 1), slice(first, stop), sees, length, hidden))
            wanted += range(stop - step.wanted, stop)
            first = stop
        x, attention = self.forward(*torch.tensor(numbers, device=device).unbind(1), spans=spans)
        return unpack(self.predict(x[wanted], attention[wanted]), steps, steps)

    def forward(self, *numbers: Tensor, spans: Sequence[RowGroup]) -> tuple[Tensor, Tensor]:
        """Return, for each token, the last block's output and its attention over the audio."""
        tokens, slots, places, rows = numbers
        x = self._embeddings[tokens] + self._places[places]
        attention = x.new_zeros(len(x), self.audio_positions)
        biases = []
        for span in spans:
            bias = self.memory.bias[span.rows, None, None, : span.length]
            biases.append(bias if span.hidden is None else torch.where(span.hidden, -torch.inf, bias))
        for block, written, heard in zip(self._blocks, self._written, self.memory.pairs, strict=True):
            query, key, value = (
                block.own.project(block.own.norm(x)).view(len(x), 3, self._heads, -1).unbind(1)
            )
            written[0][rows, :, slots] = key
            written[1][rows, :, slots] = value
            mixed = []
            for span in spans:
                keys, values = written[:, span.rows, :, : span.sees.shape[-1]]
                mixed.append(
                    functional.scaled_dot_product_attention(_of(span, query), keys, values, span.sees)
                )
            x = block.own.merge(_joined(mixed)).add_(x)

            # Attention over the audio is spelled out, because word times need its weights.
            query = block.query(block.norm(x)).view_as(query) * query.shape[-1] ** -0.5
            mixed = []
            for span, bias in zip(spans, biases, strict=True):
                keys, values = heard[:, span.rows, :, : span.length]
                # With so few queries this order of operands beats the fused kernel on a CPU.
                shares = ((keys @ _of(span, query).mT).mT + bias).softmax(-1)
                mixed.append(shares @ values)
                if block.aligning is not None:
                    aligned = shares.index_select(1, block.aligning).sum(1)
                    attention[span.tokens, : span.length] += aligned.flatten(0, 1)
            x = block.feed_forward(block.merge(_joined(mixed)).add_(x))
        return x, attention

    def predict(self, x: Tensor, attention: Tensor) -> Tensor:
        choices = self._logits(self._norm(x))
        first = torch.stack(
            [choices.no_speech, choices.language.float(), choices.language_probability], dim=1
        )
        return torch.cat([first, choices.tokens.float(), choices.log_probabilities, attention.float()], dim=1)


def slots(config: dict[str, Any]) -> int:
    """Twice the longest text, which is room for every beam at any usual rate of speech."""
    return 2 * int(config["max_target_positions"]) - 1


def positions(sees: Mask) -> npt.NDArray[np.int16]:
    """A token's place in its text is the number of tokens that it sees before it."""
    counts: npt.NDArray[np.int16] = sees.sum(axis=-1, dtype=np.int16) - 1
    return counts


def unpack(outputs: Tensor, pieces: Sequence[DecoderStep], steps: Sequence[DecoderStep]) -> list[Predictions]:
    """Each step's predictions, from those of the pieces that the steps were run in."""
    # This is the batch's only copy from the device, and its only wait for it.
    lines = outputs.cpu().numpy()
    by_row: dict[int, list[Predictions]] = {step.row: [] for step in steps}
    first = 0
    for piece in pieces:
        by_row[piece.row].append(lines[first : first + piece.wanted])
        first += piece.wanted
    # Each step gets a copy, so that a search which keeps its predictions does not keep the whole batch's.
    return [np.concatenate(by_row[step.row]) for step in steps]


def _of(span: RowGroup, query: Tensor) -> Tensor:
    """[tokens, heads, width] to the span's [rows, heads, tokens of a row, width]."""
    return query[span.tokens].view(len(span.sees), -1, *query.shape[1:]).transpose(1, 2)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts]).flatten(1)


def _aligning_heads(config: dict[str, Any]) -> list[list[int]]:
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    named = config.get("alignment_heads")
    # A distilled model may carry its teacher's list.
    if not named or any(layer >= layers or head >= heads for layer, head in named):
        named = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    return [[head for at, head in named if at == layer] for layer in range(layers)]
