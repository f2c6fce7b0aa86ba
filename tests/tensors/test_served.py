"""The helpers under the engine."""

import re
import threading
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import streamproc
from streamproc.errors import Cancelled, HandlerError
from streamproc.tensors import StateTable

DOCS = Path(__file__).parents[2] / "docs" / "gpu.md"


class Totals(streamproc.Handler):
    """Adds each frame to its row, and only then fails or waits if the frame says so."""

    snapshot_frames = 2
    last: ClassVar["Totals"]

    def __init__(self, device):
        self.table = StateTable((), device=device, rows=1)
        self.entered, self.gate = threading.Event(), threading.Event()
        Totals.last = self

    def open(self):
        return {"row": self.table.add()}

    def release(self, state):
        self.table.remove(state["row"])

    async def process(self, stream, frame):
        total = await self.add((stream.state["row"], frame["add"]))
        if frame.get("fail"):
            raise RuntimeError("after the row was written")
        while frame.get("wait"):
            self.entered.set()
            await stream.run_in_thread(self.gate.wait, 0.01)
        return {"total": total, "rows": len(self.table)}

    @streamproc.batched
    def add(self, items):
        rows, amounts = zip(*items, strict=True)
        totals = self.table.gather(rows) + torch.tensor(amounts, device=self.table.tensor.device)
        self.table.scatter(rows, totals)
        return totals.tolist()


@pytest.fixture
def client(device):
    with streamproc.local(Totals, device=device) as client:
        yield client


def add(session, amount, **more):
    return session.submit({"add": amount, **more}).result(timeout=30)


def test_a_failed_frame_leaves_no_trace_and_no_row(client):
    with client.session("totals", "a") as session, client.session("totals", "b") as neighbour:
        add(neighbour, 100)
        for count in range(1, 7):
            with pytest.raises(HandlerError, match="after the row was written"):
                add(session, 1000, fail=True)
            assert add(session, 1) == {"total": count, "rows": 2}
        assert add(neighbour, 1)["total"] == 101
    assert client.call("totals", {"add": 7}) == {"total": 7, "rows": 1}


def test_a_cancelled_frame_leaves_no_trace_and_no_row(client):
    with client.session("totals", "a") as session:
        for _ in range(3):
            add(session, 1)
        future = session.submit({"add": 1000, "wait": True})
        assert Totals.last.entered.wait(30)
        future.cancel()
        with pytest.raises(Cancelled):
            future.result(timeout=30)
        assert add(session, 1) == {"total": 4, "rows": 1}


def test_the_documented_handler_survives_a_killed_worker(serve, tmp_path):
    source = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    (tmp_path / "smooth.py").write_text(source)
    server = serve(f"smooth={tmp_path / 'smooth.py'}:Smooth", "--set", "smooth.snapshot_frames=3")

    scope = {}
    exec(source, scope)
    with torch.random.fork_rng():
        cell = scope["Smooth"]("cpu").cell.requires_grad_(False)
    wanted = torch.zeros(256)
    with streamproc.connect(server.url) as client, client.session("smooth", "a") as session:
        for seq, frame in enumerate(np.random.default_rng(0).standard_normal((8, 256), np.float32)):
            if seq == 5:
                server.kill_worker()
            wanted = cell(torch.from_numpy(frame), wanted)
            np.testing.assert_allclose(session.submit(frame).result(timeout=60), wanted, atol=2e-3)
