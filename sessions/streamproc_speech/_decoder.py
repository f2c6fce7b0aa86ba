"""Whisper's decoder over a table of cache rows, one row for each window being decoded.

A step only writes cache positions that it names, so running it again after a failure is harmless.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from streamproc.tensors import Graphed, Uploader
from streamproc_speech._layers import SelfAttention, Weights
from streamproc_speech._vocabulary import Vocabulary

#: The columns of a step's output, which has one line for each prediction.
TOKEN, LOG_PROBABILITY, NO_SPEECH, LANGUAGE, LANGUAGE_PROBABILITY = range(5)
ATTENTION = slice(5, None)
NO_BAN = -1

Predictions = npt.NDArray[np.float32]


@dataclass(slots=True)
class Step:
    """Feed `tokens` from position `start` on, and predict after each of the last `len(bans)` of them."""

    row: int
    start: int
    tokens: list[int]
    #: For each prediction, a token that it may not be, or NO_BAN.
    bans: list[int]


class _Span(NamedTuple):
    """Rows that attend together, each with the same number of new tokens."""

    rows: slice | Tensor
    count: int
    tokens: slice
    visible: int


class _Block:
    def __init__(self, weights: Weights, name: str, aligning: list[int]) -> None:
        self.own = SelfAttention(weights, name)
        self.norm = weights.norm(f"{name}.encoder_attn_layer_norm")
        self.query = weights.linear(f"{name}.encoder_attn.q_proj")
        self.merge = weights.linear(f"{name}.encoder_attn.out_proj")
        self.feed_forward = weights.feed_forward(name)
        #: The heads whose attention follows the speech.
        self.aligning = torch.tensor(aligning, device=weights.device) if aligning else None


class Decoder:
    def __init__(
        self, weights: Weights, config: dict[str, Any], vocabulary: Vocabulary, rows: int, graphs: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._heads, layers = config["decoder_attention_heads"], config["decoder_layers"]
        self._embeddings = weights.tensor("decoder.embed_tokens.weight")
        self._places = weights.tensor("decoder.embed_positions.weight")
        aligning = _aligning_heads(config)
        self._blocks = [_Block(weights, f"decoder.layers.{i}", aligning[i]) for i in range(layers)]
        self._norm = weights.norm("decoder.layer_norm")
        tied = "proj_out.weight" not in weights.tensors
        self._logits = weights.linear("decoder.embed_tokens" if tied else "proj_out")
        self._suppressed = torch.tensor(vocabulary.suppressed, dtype=torch.long, device=weights.device)
        self._uploader = Uploader(weights.device)

        #: Tokens that fit in a row. Padding is written to the position after them, which nothing reads.
        self.capacity = len(self._places) - 1
        width = config["d_model"] // self._heads
        self._written = self._places.new_zeros(layers, 2, rows, self._heads, len(self._places), width)
        self.heard = self._places.new_zeros(
            layers, 2, rows, self._heads, config["max_source_positions"], width
        )
        self._row_numbers = torch.arange(rows, device=weights.device)
        self._idle = np.array([0, self.capacity, NO_BAN])
        self._graph = None
        if graphs:
            sizes = [min(2**power, rows) for power in range(rows.bit_length() + 1)]
            self._graph = Graphed(
                self._first_rows, torch.from_numpy(self._idle).to(weights.device), sizes=sizes
            )

    def clear(self, row: int) -> None:
        """A padded step reads the whole row, and a mask does not hide another window's infinities."""
        if self._graph is not None:
            self._written[:, :, row].zero_()

    def __call__(self, steps: Sequence[Step]) -> list[Predictions]:
        if self._graph is None:
            order, outputs = steps, [self._eager(steps, padded=False)]
        else:
            single = [step for step in steps if len(step.tokens) == 1]
            longer = [step for step in steps if len(step.tokens) > 1]
            order, outputs = single + longer, []
            if single:
                outputs.append(self._replay(self._graph, single))
            if longer:
                outputs.append(self._eager(longer, padded=True))
        # The batch's one copy back, and its one wait for the device.
        lines = torch.cat(outputs).cpu().numpy()
        by_row, first = {}, 0
        for step in order:
            by_row[step.row] = lines[first : first + len(step.bans)]
            first += len(step.bans)
        return [by_row[step.row] for step in steps]

    def _replay(self, graph: Graphed[Tensor], steps: Sequence[Step]) -> Tensor:
        """Run every row up to the highest in use, idle ones too, so that no cache is gathered."""
        rows = [step.row for step in steps]
        inputs = np.tile(self._idle, (max(rows) + 1, 1))
        inputs[rows] = [(step.tokens[0], step.start, step.bans[0]) for step in steps]
        uploaded = self._uploader.upload(np.concatenate([rows, inputs.ravel()])).tensor()
        return graph(uploaded[len(rows) :].view(-1, 3))[uploaded[: len(rows)]]

    def _first_rows(self, inputs: Tensor) -> Tensor:
        count = len(inputs)
        tokens, positions, bans = inputs.unbind(1)
        span = _Span(slice(count), count, slice(count), len(self._places))
        return self._predict(*self._forward(tokens, positions, self._row_numbers[:count], [span]), bans)

    def _eager(self, steps: Sequence[Step], padded: bool) -> Tensor:
        """A GPU wants few launches, so it pads to one span. A CPU wants no copies, so it has one per row."""
        longest = max(len(step.tokens) for step in steps)
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        wanted: list[int] = []
        spans = []
        for step in steps:
            first, count = len(tokens), len(step.tokens)
            padding = longest - count if padded else 0
            tokens += step.tokens + [0] * padding
            positions += [*range(step.start, step.start + count)] + [self.capacity] * padding
            rows += [step.row] * (count + padding)
            wanted += range(first + count - len(step.bans), first + count)
            spans.append(
                _Span(slice(step.row, step.row + 1), 1, slice(first, len(tokens)), step.start + count)
            )
        lists = [tokens, positions, rows, wanted, [ban for step in steps for ban in step.bans]]
        uploaded = self._uploader.upload(np.concatenate(lists)).tensor()
        fed, at, in_rows, picked, bans = torch.split(uploaded, [len(numbers) for numbers in lists])
        if padded:
            visible = max(span.visible for span in spans)
            spans = [_Span(in_rows[::longest], len(steps), slice(len(tokens)), visible)]
        x, attention = self._forward(fed, at, in_rows, spans)
        return self._predict(x[picked], attention[picked], bans)

    def _forward(
        self, tokens: Tensor, positions: Tensor, rows: Tensor, spans: Sequence[_Span]
    ) -> tuple[Tensor, Tensor]:
        """Return, for each token, the last block's output and its attention over the audio."""
        x = self._embeddings[tokens] + self._places[positions]
        attention = x.new_zeros(len(x), self.heard.shape[4])
        causal = torch.arange(max(span.visible for span in spans), device=x.device) <= positions[:, None]
        masks = [causal[span.tokens, : span.visible].view(span.count, 1, -1, span.visible) for span in spans]
        for block, written, heard in zip(self._blocks, self._written, self.heard, strict=True):
            query, key, value = (
                block.own.project(block.own.norm(x)).view(len(x), 3, self._heads, -1).unbind(1)
            )
            written[0][rows, :, positions] = key
            written[1][rows, :, positions] = value
            mixed = []
            for span, mask in zip(spans, masks, strict=True):
                keys, values = written[:, span.rows, :, : span.visible]
                mixed.append(functional.scaled_dot_product_attention(_of(span, query), keys, values, mask))
            x = block.own.merge(_joined(mixed)).add_(x)

            query = block.query(block.norm(x)).view_as(query)
            mixed = []
            for span in spans:
                keys, values = heard[:, span.rows]
                if block.aligning is None:
                    mixed.append(functional.scaled_dot_product_attention(_of(span, query), keys, values))
                else:
                    shares = (_of(span, query) * keys.shape[-1] ** -0.5 @ keys.mT).softmax(-1)
                    attention[span.tokens] += shares.index_select(1, block.aligning).sum(1).flatten(0, 1)
                    mixed.append(shares @ values)
            x = block.feed_forward(block.merge(_joined(mixed)).add_(x))
        return x, attention

    def _predict(self, x: Tensor, attention: Tensor, bans: Tensor) -> Tensor:
        vocabulary = self._vocabulary
        scores = self._logits(self._norm(x)).float().log_softmax(-1)
        no_speech = scores[:, vocabulary.no_speech].exp()
        languages = vocabulary.language_tokens
        share, language = scores[:, languages.start : languages.stop].softmax(-1).max(-1)
        scores.index_fill_(1, self._suppressed, -torch.inf)
        # NO_BAN lands on the last token, a timestamp, which is never chosen anyway.
        scores.scatter_(1, bans[:, None] % scores.shape[1], -torch.inf)
        score, token = scores[:, : vocabulary.end + 1].max(-1)
        columns = [token.float(), score, no_speech, language.float() + languages.start, share]
        return torch.cat([torch.stack(columns, dim=1), attention.float()], dim=1)


def _of(span: _Span, query: Tensor) -> Tensor:
    """[tokens, heads, width] to the span's [rows, heads, tokens of a row, width]."""
    return query[span.tokens].view(span.count, -1, *query.shape[1:]).transpose(1, 2)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts]).flatten(1)


def _aligning_heads(config: dict[str, Any]) -> list[list[int]]:
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    named = config.get("alignment_heads")
    # A distilled model may carry its teacher's list.
    if not named or any(layer >= layers or head >= heads for layer, head in named):
        named = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    return [[head for at, head in named if at == layer] for layer in range(layers)]
