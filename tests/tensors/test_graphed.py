import pytest
import torch

from streamproc.tensors import Graphed, StateTable


@pytest.mark.parametrize("count", [0, 1, 3, 4, 5, 11])
def test_any_batch_gives_the_eager_result(device, count):
    cell = torch.nn.GRUCell(3, 5).to(device)
    graphed = Graphed(cell, torch.zeros(3, device=device), torch.zeros(5, device=device), sizes=[4, 1, 2])
    inputs = torch.randn(count, 3, device=device), torch.randn(count, 5, device=device)
    result = graphed(*inputs)
    torch.testing.assert_close(result, cell(*inputs), atol=1e-3, rtol=1e-3)
    assert not result.requires_grad


def test_batches_are_padded_to_a_bucket_and_split_above_the_largest():
    seen = []

    def record(batch):
        seen.append(batch.tolist())
        return batch

    graphed = Graphed(record, torch.tensor(-1), sizes=[2, 4])
    seen.clear()
    assert graphed(torch.arange(7)).tolist() == list(range(7))
    assert graphed(torch.tensor([9])).tolist() == [9]
    assert seen == [[0, 1, 2, 3], [4, 5, 6, -1], [9, -1]]


def test_results_outlive_later_calls(device):
    graphed = Graphed(lambda batch: (batch, batch * 2), torch.zeros((), device=device), sizes=[2])
    same, doubled = graphed(torch.tensor([1.0, 2.0]))
    graphed(torch.tensor([7.0, 8.0]))
    assert (same.tolist(), doubled.tolist()) == ([1, 2], [2, 4])


def test_padding_and_warm_up_write_to_no_streams_row(device):
    table = StateTable((), device=device, rows=4, max_rows=4)
    rows = [table.add() for _ in range(4)]

    def count_up(indices):
        counts = table.tensor[indices] + 1
        table.tensor[indices] = counts
        return counts

    graphed = Graphed(count_up, torch.tensor(0, device=device), sizes=[4])
    graphed(table.indices(rows))
    graphed(table.indices(rows[:1]))
    assert table.gather(rows).tolist() == [2, 1, 1, 1]


def test_inference_mode_can_come_and_go(device):
    with torch.inference_mode():
        graphed = Graphed(torch.neg, torch.zeros((), device=device))
    assert graphed(torch.ones(3)).tolist() == [-1, -1, -1]


def test_inputs_that_would_broadcast_are_refused():
    graphed = Graphed(torch.add, torch.zeros(3), torch.zeros(3))
    with pytest.raises(ValueError, match=r"\[\(2, 3\), \(2, 1\)\], not \[\(2, 3\), \(2, 3\)\]"):
        graphed(torch.zeros(2, 3), torch.zeros(2, 1))


@pytest.mark.parametrize("fn", [torch.sum, lambda batch: {"out": batch}])
def test_a_wrong_result_is_refused_at_construction(fn):
    with pytest.raises(ValueError, match="batch of 1 first"):
        Graphed(fn, torch.zeros(3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_failed_capture_leaves_the_device_usable():
    example, stream = torch.ones(3, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        Graphed(lambda batch: batch * batch.sum().item(), example)
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    assert Graphed(torch.neg, example)(example[None]).tolist() == [[-1, -1, -1]]


def stale(calls, device):
    """A stand-in for a capture that goes wrong: the largest graph repeats its first output."""
    captured = calls[-1]()
    return [*calls[:-1], lambda: captured]


def test_verify_passes_faithful_graphs_and_names_one_that_is_not(device, monkeypatch):
    layer, batch = torch.nn.Linear(3, 2).to(device), 10 * torch.arange(12.0).view(4, 3)
    graphed = Graphed(layer, torch.zeros(3, device=device), sizes=[1, 4])
    assert graphed.captured == (torch.device(device).type == "cuda")
    graphed.verify(batch)
    with pytest.raises(ValueError, match="a batch of 4"):
        graphed.verify(batch[:3])
    monkeypatch.setattr("streamproc.tensors._graphed._capture", stale)
    with pytest.raises(RuntimeError, match="graph for a batch of 4 differs"):
        Graphed(layer, torch.zeros(3, device=device), sizes=[1, 4]).verify(batch)
