import os
from pathlib import Path

import pytest

import streamproc
from tests.servers import Server
from tests.speech.clips import MODEL


@pytest.fixture(scope="package", autouse=True)
def model_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMPROC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def embedded():
    """A client, and the handler behind it."""
    from streamproc_speech import Speech

    made = []

    class Watched(Speech):
        def __init__(self, device):
            super().__init__(device, MODEL, rows=8)
            # Otherwise a slow machine would thin the interims out.
            self._load.interim_interval_s = lambda: 0.3
            made.append(self)

    with streamproc.local(Watched, device="cpu") as client:
        yield client, made[0]


@pytest.fixture
def client(embedded):
    return embedded[0]


@pytest.fixture
def handler(embedded):
    return embedded[1]


@pytest.fixture(scope="package")
def server():
    server = Server("speech", "--device", "cpu", "--set", f"speech.model={MODEL}", "--set", "speech.rows=4")
    yield server
    server.kill()


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    from benchmarks.speech.random_model import write

    return write(tmp_path_factory.mktemp("toy"), "toy", init_std=0.2)


@pytest.fixture
def data():
    folder = Path(os.environ.get("STREAMPROC_DATA", "."), "speech")
    if not (folder / "other").is_dir():
        pytest.skip("STREAMPROC_DATA does not name a folder with speech/other")
    return folder
