import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from streamproc.errors import Overloaded
from streamproc.tensors import KVCache

LAYERS, HEADS, QUERY_HEADS, SIZE = 2, 2, 6, 8


def make(device="cpu", capacity=512, **more):
    return KVCache(LAYERS, HEADS, SIZE, capacity=capacity, page_size=4, device=device, **more)


def tokens(count):
    """Queries, and entries of keys and values."""
    return torch.randn(count, LAYERS, QUERY_HEADS, SIZE), torch.randn(count, LAYERS, 2, HEADS, SIZE)


def attend(batch, queries, entries):
    queries, entries = (each.to(batch.last.device) for each in (queries, entries))
    results = [batch.attend(n, queries[:, n], *entries[:, n].unbind(1)) for n in range(LAYERS)]
    return torch.stack(results, 1)


def plain_attention(queries, entries):
    """Of a sequence's last tokens."""
    keys, values = entries.repeat_interleave(QUERY_HEADS // HEADS, 3).unbind(2)
    scores = torch.einsum("qlhd,klhd->lhqk", queries, keys) / SIZE**0.5
    future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(len(entries) - len(queries) + 1)
    return torch.einsum("lhqk,klhd->qlhd", scores.masked_fill(future, -math.inf).softmax(-1), values)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_each_token_attends_to_its_own_sequence_in_any_mix_of_lengths(device, dtype, error):
    cache, rng = make(device, dtype=dtype), random.Random(0)
    plain = {cache.add(): tokens(0)[1] for _ in range(4)}
    for _ in range(30):
        sequences = rng.sample(list(plain), rng.randint(1, 4))
        counts = [rng.choice([1, 1, 1, 2, 7]) for _ in sequences]
        positions = [
            each.dropped + len(each) + n for each, k in zip(sequences, counts, strict=True) for n in range(k)
        ]
        queries, entries = tokens(sum(counts))
        with cache.extend(sequences, counts) as batch:
            result = attend(batch, queries, entries).cpu()
        assert batch.positions.tolist() == positions
        for sequence, count, last in zip(sequences, counts, batch.last.tolist(), strict=True):
            own = slice(last + 1 - count, last + 1)
            plain[sequence] = torch.cat([plain[sequence], entries[own]])
            wanted = plain_attention(queries[own], plain[sequence])
            torch.testing.assert_close(result[own], wanted, atol=error, rtol=error)
            assert torch.equal(sequence.read().cpu(), plain[sequence].to(dtype))
            sequence.trim(-13)
            plain[sequence] = plain[sequence][-13:]


def test_neither_a_neighbours_nan_nor_a_failed_batchs_reaches_a_result(device):
    cache, (queries, entries) = make(device), tokens(2)
    poisoned, sequence = cache.add(tokens(9)[1] * math.nan), cache.add(entries[:1])
    free = cache.free
    with pytest.raises(ArithmeticError), cache.extend([sequence], [6]) as batch:
        attend(batch, *(each * math.nan for each in tokens(6)))
        raise ArithmeticError
    assert (len(sequence), cache.free) == (1, free)
    with cache.extend([poisoned, sequence], [1, 1]) as batch:
        result = attend(batch, queries, entries).cpu()
    torch.testing.assert_close(result[1:], plain_attention(queries[1:], entries))


def test_a_batch_that_does_not_fit_takes_no_page():
    cache = make(capacity=8)
    sequences = cache.add(), cache.add()
    with pytest.raises(Overloaded), cache.extend(sequences, [4, 5]):
        pass
    assert cache.free == 8


def test_a_step_makes_no_tensor_near_the_size_of_a_layers_keys():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view and not op._schema.is_mutable:
                self.size = max(self.size, result.numel())
            return result

    cache = KVCache(1, 2, 64, capacity=2048)
    sequences = [cache.add(torch.randn(length, *cache.shape)) for length in (1000, 5, 5, 5)]
    with Largest() as largest, cache.extend(sequences, [1] * 4) as batch:
        batch.attend(0, *torch.randn(3, 4, 2, 64))
    assert 0 < largest.size < 1000 * 2 * 64 / 10


def test_a_batch_runs_on_a_device_whose_values_cannot_be_read():
    cache = make("meta", dtype=torch.float16)
    sequences = cache.add(tokens(5)[1]), cache.add()
    with cache.extend(sequences, [1, 3]) as batch:
        assert attend(batch, *tokens(4)).shape == (4, LAYERS, QUERY_HEADS, SIZE)
    assert cache.gather(sequences)[0].shape == (2, 6, *cache.shape)


def test_misuse_is_named_and_adds_no_token():
    cache, (queries, entries) = make(), tokens(1)
    sequence, one_layer = cache.add(), (queries[:, 0], *entries[:, 0].unbind(1))
    for sequences, counts, use, message in [
        ([sequence] * 2, [1, 1], None, "twice"),
        ([sequence], [0], None, "count >= 1"),
        ([sequence], [2], lambda batch: batch.attend(0, *one_layer), "do not fit"),
        ([sequence], [1], lambda batch: batch.attend(2, *one_layer), "no layer 2"),
        ([sequence], [1], lambda batch: batch.attend(0, *one_layer), r"not called for the layers \[1\]"),
    ]:
        with pytest.raises(ValueError, match=message), cache.extend(sequences, counts) as batch:
            use(batch)
    with pytest.raises(ValueError, match="has ended"):
        batch.attend(0, *one_layer)
    assert (len(sequence), cache.free) == (0, 512)
