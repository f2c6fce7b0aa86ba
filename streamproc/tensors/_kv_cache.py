"""A transformer's keys and values in pages, and attention that reads them where they lie."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from streamproc.tensors._pages import PagedSequence, PageTable


class KVCache(PageTable):
    """A `PageTable` of tokens, each of shape `(layers, 2, heads, head_size)`: keys, then values.

        @streamproc.batched
        def step(self, items):
            sequences, tokens = zip(*items)
            with self.cache.extend(sequences, [len(each) for each in tokens]) as batch:
                logits = self.model(torch.cat(tokens), batch)  # each layer calls `batch.attend`
                return logits[batch.last].argmax(-1).tolist()

    `heads` counts the key-value heads, of which the queries may have a multiple.
    """

    def __init__(
        self,
        layers: int,
        heads: int,
        head_size: int,
        *,
        capacity: int,
        page_size: int = 16,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
    ) -> None:
        shape = layers, 2, heads, head_size
        super().__init__(shape, capacity=capacity, page_size=page_size, dtype=dtype, device=device)
        with torch.inference_mode(False):
            self._keys, self._values = self._keys_and_values(self._tensor)

    @contextlib.contextmanager
    def extend(self, sequences: Sequence[PagedSequence], counts: Sequence[int]) -> Iterator[TokenBatch]:
        """Make room for `counts[i]` new tokens in `sequences[i]`, for one call of the model.

        The sequences grow when the block ends. If it raises they stay as they were, so that the batch can be
        run again.
        """
        self._check(sequences)
        if len(set(sequences)) != len(sequences):
            raise ValueError("a sequence appears twice in one batch, so its order would be undefined")
        if len(counts) != len(sequences) or min(counts, default=0) < 1:
            raise ValueError(f"each of the {len(sequences)} sequences needs a count >= 1, not {list(counts)}")
        try:
            for sequence, count in zip(sequences, counts, strict=True):
                sequence._hold(len(sequence) + count)
            batch = TokenBatch(self, sequences, counts)
            try:
                yield batch
            finally:
                batch._is_open = False
            if missing := sorted(set(range(self.shape[0])) - batch._written):
                raise ValueError(f"`attend` was not called for the layers {missing}")
            for sequence, count in zip(sequences, counts, strict=True):
                sequence._length += count
        finally:
            for sequence in sequences:
                sequence._hold(len(sequence))

    # A page has a block for each layer's and head's keys, and one for its values. Values are stored by token,
    # and keys by channel, so that both of attention's products are weighted sums of a block's rows.

    def _page_shape(self) -> tuple[int, ...]:
        return *self.shape[:3], self.page_size, self.shape[3]

    def _keys_and_values(self, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of shape `(pages, page_size, layers, heads, head_size)`."""
        keys, values = pages.unbind(2)
        keys = keys.view(*keys.shape[:3], keys.shape[4], keys.shape[3])
        return keys.permute(0, 4, 1, 2, 3), values.permute(0, 3, 1, 2, 4)

    def _places(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return slots // self.page_size, slots % self.page_size

    def _read(self, slots: torch.Tensor) -> torch.Tensor:
        places = self._places(slots)
        return torch.stack([self._keys[places], self._values[places]], -3)

    def _write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        places = self._places(slots)
        self._keys[places], self._values[places] = values.unbind(-3)

    def _entries(self, page: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._keys_and_values(page[None]), -3)[0]


class TokenBatch:
    """The new tokens of several sequences, one after another with no padding, from `KVCache.extend`."""

    def __init__(self, cache: KVCache, sequences: Sequence[PagedSequence], counts: Sequence[int]) -> None:
        self._cache, self._is_open = cache, True
        self._written: set[int] = set()
        spans = [(each, len(each), len(each) + count) for each, count in zip(sequences, counts, strict=True)]
        ends = list(itertools.accumulate(counts))
        positions = [each.dropped + np.arange(start, stop) for each, start, stop in spans]
        #: Each token's position in its own sequence, counting those that were trimmed from the front.
        self.positions = cache._to_device(np.concatenate(positions))
        #: For each sequence, the index of its last token in the batch.
        self.last = cache._to_device(np.array(ends, np.int64) - 1)
        slots = np.concatenate([each._slots(start, stop) for each, start, stop in spans])
        self._new = cache._places(cache._to_device(slots))
        singles = {
            end - 1: each for each, count, end in zip(sequences, counts, ends, strict=True) if count == 1
        }
        self._parts: list[_DecodeAttention | _PrefillAttention] = [
            _PrefillAttention(cache, each, slice(end - count, end))
            for each, count, end in zip(sequences, counts, ends, strict=True)
            if count > 1
        ]
        if singles:
            self._parts.append(_DecodeAttention(cache, singles))

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Store a layer's new keys and values, and return each token's causal attention to its own sequence.

        The three tensors and the result have the shape `(tokens, heads, head_size)`.
        """
        cache, (layers, _, heads, head_size) = self._cache, self._cache.shape
        if not self._is_open:
            raise ValueError("the batch's `with` block has ended")
        if not 0 <= layer < layers:
            raise ValueError(f"the cache has {layers} layers, so there is no layer {layer}")
        wanted = len(self.positions), heads, head_size
        fits = queries.ndim == 3 and queries.shape[::2] == wanted[::2] and not queries.shape[1] % heads
        if not fits or keys.shape != wanted or values.shape != wanted:
            shapes = [tuple(each.shape) for each in (queries, keys, values)]
            raise ValueError(f"the queries, keys and values have shapes {shapes}, which do not fit {wanted}")
        dtype = cache._tensor.dtype
        with torch.no_grad():
            cache._keys[:, :, layer][self._new] = keys.to(dtype)
            cache._values[:, :, layer][self._new] = values.to(dtype)
            self._written.add(layer)
            scale = head_size**-0.5 if scale is None else scale
            result = queries.new_empty(queries.shape)
            for part in self._parts:
                result[part.tokens] = part(layer, queries[part.tokens].to(dtype), scale).to(result.dtype)
        return result


class _PrefillAttention:
    """For one sequence with several new tokens. They share one copy of the layer's keys and values."""

    def __init__(self, cache: KVCache, sequence: PagedSequence, tokens: slice) -> None:
        self._cache, self.tokens = cache, tokens
        length = len(sequence) + tokens.stop - tokens.start
        self._pages = cache._to_device(np.array(sequence._pages, np.int64))
        self._used = slice(sequence._start, sequence._start + length)
        order = torch.arange(length, device=self._pages.device)
        self._mask = order <= order[len(sequence) :, None]

    def __call__(self, layer: int, queries: torch.Tensor, scale: float) -> torch.Tensor:
        keys, values = (
            each[:, :, layer][self._pages].flatten(0, 1)[self._used].transpose(0, 1).contiguous()[None]
            for each in (self._cache._keys, self._cache._values)
        )
        result = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self._mask, scale=scale, enable_gqa=True
        )
        return result[0].transpose(0, 1)


class _DecodeAttention:
    """For all the sequences with one new token, by its index in the batch. No key or value is copied.

    `embedding_bag` sums weighted rows from anywhere in a table, on every kind of device. One call gives each
    page's scores, and another its share of the result. The softmax is taken across a sequence's pages.
    """

    def __init__(self, cache: KVCache, sequences: dict[int, PagedSequence]) -> None:
        self._cache = cache
        self.tokens = cache._to_device(np.array(list(sequences), np.int64))
        pages, owners, used = [], [], []
        for owner, each in enumerate(sequences.values()):
            pages += each._pages
            owners += [owner] * len(each._pages)
            offsets = np.arange(len(each._pages) * cache.page_size)
            used.append((each._start <= offsets) & (offsets <= each._start + len(each)))
        self._pages = cache._to_device(np.array(pages, np.int64))
        self._owners = cache._to_device(np.array(owners, np.int64))
        self._unused = cache._to_device(~np.concatenate(used)).view(-1, 1, cache.page_size)
        self._rows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, layer: int, queries: torch.Tensor, scale: float) -> torch.Tensor:
        cache, owners, (count, heads, head_size) = self._cache, self._owners, queries.shape
        if heads not in self._rows:
            self._rows[heads] = self._find_rows(heads)
        key_rows, value_rows = self._rows[heads]
        # The table from this layer on, so that the same row numbers serve every layer.
        table = cache._tensor.view(-1)[layer * cache._tensor.stride(1) :]
        scores = _weighted_sums(table.view(-1, cache.page_size), key_rows, (queries * scale)[owners])
        scores.masked_fill_(self._unused, -math.inf)
        highest = scores.new_full((count, heads), -math.inf)
        highest.scatter_reduce_(0, owners[:, None].expand(-1, heads), scores.amax(-1), "amax")
        weights = scores.sub_(highest[owners, :, None]).exp_()
        totals = weights.new_zeros(count, heads).index_add_(0, owners, weights.sum(-1))
        shares = _weighted_sums(table.view(-1, head_size), value_rows, weights)
        return shares.new_zeros(queries.shape).index_add_(0, owners, shares) / totals[..., None]

    def _find_rows(self, query_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For each page and query head, the rows of the first layer's keys, and of its values."""
        (layers, _, heads, head_size), page_size = self._cache.shape, self._cache.page_size
        device = self._pages.device
        shared = torch.arange(query_heads, device=device) // (query_heads // heads)
        blocks = (self._pages[:, None] * (layers * 2 * heads) + shared)[..., None]
        key_rows = blocks * head_size + torch.arange(head_size, device=device)
        value_rows = (blocks + heads) * page_size + torch.arange(page_size, device=device)
        # A failed batch may have left NaN in an unused slot, which a weight of 0 would not cancel.
        return key_rows, value_rows.masked_fill_(self._unused, 0)


def _weighted_sums(table: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`(table[rows] * weights[..., None]).sum(-2)` in at least single precision, without the copy."""
    weights = weights.to(table.dtype).flatten(0, 1)
    sums = embedding_bag(rows.flatten(0, 1), table, mode="sum", per_sample_weights=weights)
    return sums.view(*rows.shape[:2], -1).to(torch.promote_types(sums.dtype, torch.float32))
