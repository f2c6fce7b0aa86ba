import contextlib
import functools
import os
import threading

import pytest

import streamproc_tracking  # noqa: F401  (turns telemetry off before a test imports a model library)
from streamproc._cli import main
from tests.servers import Server
from tests.tracking.models import export_in_process, save_checkpoint
from tests.tracking.peers import Broker, Camera, Webhook
from tests.tracking.scenes import SQUARES, scene, write_video


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a kind of model's folder, transformers' model and its processor."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return (folder, *save_checkpoint(kind, folder))

    return make


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Keeps tiny models' exports out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "exports"
    monkeypatch.setenv("STREAMPROC_CACHE", os.fspath(folder))
    return folder


@pytest.fixture
def tiny_detr(checkpoint, cache):
    """Settings for a DETR with random weights that is already exported."""
    folder = checkpoint("detr")[0]
    export_in_process(folder)
    return {"model": str(folder), "min_score": 0}


@pytest.fixture(scope="session")
def server():
    running = Server(SQUARES)
    yield running
    running.kill()


@pytest.fixture
def track(server, capsys):
    """Runs `streamproc track` in this process, and gives its status and what it printed."""

    def run(*arguments, on=server):
        return main(["track", "--server", on.url, *map(str, arguments)]), capsys.readouterr()

    return run


@pytest.fixture
def camera(tmp_path):
    images = [scene(index) for index in range(40)]
    clip = write_video(tmp_path / "clip.ts", images, codec="libx264", pixels="yuv420p", crf="15")
    with Camera(clip.read_bytes()) as running:
        running.handle_error = lambda *_: None  # Clients hang up in mid-stream.
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.closed.set()
        running.shutdown()


@pytest.fixture
def broker(tmp_path):
    with contextlib.closing(Broker(tmp_path)) as running:
        yield running


@pytest.fixture
def webhook():
    with contextlib.closing(Webhook()) as running:
        yield running
