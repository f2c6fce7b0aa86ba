import math
import pickle
import random
import re
from types import SimpleNamespace

import pytest
import torch

import streamproc
from streamproc._worker import snapshots
from streamproc.errors import HandlerError, Overloaded
from streamproc.tensors import KVCache, PageTable
from streamproc.testing import check_handler
from tests.servers import ROOT

SHAPE = (2, 2, 1, 3)


@pytest.fixture(params=["PageTable", "KVCache"])
def make(request, device):
    def make(capacity=64, page_size=4):
        sizes = {"capacity": capacity, "page_size": page_size, "device": device}
        return PageTable(SHAPE, **sizes) if request.param == "PageTable" else KVCache(2, 1, 3, **sizes)

    return make


def entries(count):
    return torch.randn(count, *SHAPE)


def holder(table):
    handler = streamproc.Handler()
    handler.table = table
    return handler


def moved(state, source, target):
    pieces = []
    snapshots.save(holder(source), state, pieces.append)
    return snapshots.restore(holder(target), pieces)


def test_sequences_follow_plain_tensors_through_appends_trims_and_restores(make):
    table, rng = make(capacity=1024), random.Random(0)
    streams = [SimpleNamespace(paged=table.add(), plain=entries(0), dropped=0) for _ in range(3)]
    for _ in range(200):
        stream, choice = rng.choice(streams), rng.random()
        if choice < 0.6:
            stream.paged.append(new := entries(rng.randrange(10)))
            stream.plain = torch.cat([stream.plain, new])
        elif choice < 0.9:
            start, stop = (rng.choice([None, rng.randint(-12, 12)]) for _ in range(2))
            stream.paged.trim(start, stop)
            stream.dropped += range(len(stream.plain))[start:stop].start
            stream.plain = stream.plain[start:stop]
        else:
            old, stream.paged = stream.paged, moved(stream.paged, table, table)
            table.remove(old)
        values, mask = table.gather([each.paged for each in streams])
        wanted = torch.nn.utils.rnn.pad_sequence([each.plain for each in streams], batch_first=True)
        assert torch.equal(values.cpu(), wanted)
        assert mask.tolist() == [[n < len(each.plain) for n in range(mask.shape[1])] for each in streams]
        assert stream.paged.dropped == stream.dropped
    for stream in streams:
        table.remove(stream.paged)
    assert table.free == 1024


def test_a_sliding_window_runs_for_ever_in_a_small_table(make):
    sequence, values = make(capacity=12).add(), entries(100)
    for each in values:
        sequence.append(each[None].numpy())
        sequence.trim(-6)
    assert torch.equal(sequence.read().cpu(), values[-6:])


def test_a_full_table_is_overloaded_and_changes_nothing(make):
    table = make(capacity=12)
    sequence = table.add(values := entries(5))
    for too_much in (lambda: sequence.append(entries(8)), lambda: table.add(entries(5))):
        with pytest.raises(Overloaded, match="1 of its 3 pages free, and 2 are needed"):
            too_much()
    assert table.free == 4 and torch.equal(sequence.read().cpu(), values)
    sequence.append(entries(7))
    with pytest.raises(Overloaded):
        table.add()


def test_a_restore_that_does_not_fit_is_overloaded_and_keeps_no_page(make):
    source, target = make(), make(capacity=12)
    with pytest.raises(Overloaded):
        moved([source.add(entries(8)), source.add(entries(8))], source, target)
    assert target.free == 12


def test_a_snapshot_restores_under_another_page_size(make):
    source, values = make(), entries(19)
    (sequence := source.add(values)).trim(7)
    assert torch.equal(moved(sequence, source, make(page_size=5)).read().cpu(), values[7:])


def test_full_pages_keep_their_bytes_through_an_append_a_trim_and_a_restore(make):
    def pages(sequence):
        return [page.cpu().numpy().tobytes() for page in sequence.__reduce__()[1][0]]

    table = make()
    before = pages(sequence := table.add(entries(18)))
    sequence.append(entries(5))
    sequence.trim(5)
    assert pages(sequence)[:3] == before[1:4]
    assert pages(moved(sequence, table, make()))[1:] == pages(sequence)[1:]


def test_nothing_of_an_earlier_stream_is_in_a_batch_or_a_snapshot(make):
    table = make(capacity=8)
    table.remove(table.add(entries(8) * math.nan))
    sequences = table.add(entries(1)), table.add(entries(3))
    assert table.gather(sequences)[0].isfinite().all()
    assert all(page.isfinite().all() for each in sequences for page in each.__reduce__()[1][0])


def test_misuse_is_named(make):
    table = make()
    sequence, foreign = table.add(), make().add()
    with pytest.raises(ValueError, match=r"shape \(2, 2, 1, 3\), not a count and"):
        sequence.append(entries(1)[0])
    with pytest.raises(TypeError, match="attribute of the handler"):
        pickle.dumps(sequence)
    table.remove(sequence)
    for use in (
        sequence.read,
        sequence.trim,
        lambda: table.remove(sequence),
        lambda: table.gather([foreign]),
    ):
        with pytest.raises(ValueError, match="removed, or belongs to another table"):
            use()


def test_a_table_from_inference_mode_works_outside_it_and_keeps_no_graph(make):
    with torch.inference_mode():
        table = make()
    assert not table.add(entries(2).requires_grad_()).read().requires_grad


class Histories(streamproc.Handler):
    snapshot_frames = 2

    def __init__(self, device):
        self.table = PageTable((), capacity=16, page_size=2, device=device)

    def open(self):
        return self.table.add()

    def release(self, history):
        self.table.remove(history)

    async def process(self, stream, frame):
        stream.state.append(frame)
        assert min(frame) >= 0, "after the append"
        return stream.state.read().tolist(), self.table.free


def test_a_failed_frame_leaves_no_trace_and_no_page(device):
    with streamproc.local(Histories, device=device) as client:
        with client.session("histories") as session:
            for count in range(1, 5):
                with pytest.raises(HandlerError, match="after the append"):
                    session.submit([-1] * 3).result()
                with pytest.raises(streamproc.Error, match="pages free"):
                    session.submit([1] * 17).result()
                free = 16 - 2 * math.ceil(count / 2)
                assert session.submit([count]).result() == [[*range(1, count + 1)], free]
        assert client.call("histories", [7]) == [[7], 14]


@pytest.mark.filterwarnings("ignore:.*top level")
def test_the_documented_handler_gives_means_and_passes_the_checks():
    scope, frames = {"__name__": "documented"}, [[n, 0, 0, 1] for n in range(6)]
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/large-state.md").read_text(), re.S)[1], scope)
    check_handler(scope["RecentMean"], frames)
    with streamproc.local(scope["RecentMean"]) as client, client.session("mean") as session:
        assert list(session.map(frames))[-1].tolist() == [2.5, 0, 0, 1]
