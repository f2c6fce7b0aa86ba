import contextlib
import itertools
import os

import pytest

import streamproc
from tests.engine.tools import SCRIPTED, Gate, Proxy
from tests.servers import Server

RAY = os.environ.get("STREAMPROC_TEST_RAY")
LINKS = ["ray"] if RAY else ["thread", "process"]


def marked(links):
    return [pytest.param(link, marks=pytest.mark.links) for link in links]


@contextlib.contextmanager
def running(link, *args):
    server = Server(SCRIPTED, *args, *(["--ray", RAY] if link == "ray" else []))
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="session", params=marked(LINKS))
def client(request):
    """One worker, over each kind of link. Tests share it, so they close what they open."""
    if request.param == "thread":
        with streamproc.local(SCRIPTED) as client:
            yield client
    else:
        with running(request.param) as server, streamproc.connect(server.url) as client:
            yield client


@pytest.fixture(scope="session", params=marked(LINKS[-1:]))
def shared_pair(request):
    with running(request.param, "--workers", 2) as server:
        yield server


@pytest.fixture
def pair(shared_pair):
    """A server with two ready workers that a test may kill."""
    shared_pair.wait_until_ready()
    return shared_pair


@pytest.fixture(scope="session")
def server():
    """One worker in a child process, for tests of the protocol."""
    with running("process") as server:
        yield server


@pytest.fixture
def new_gate(tmp_path):
    gates, numbers = [], itertools.count()

    def make():
        gates.append(Gate(tmp_path / f"gate-{next(numbers)}"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server.port)) as proxy:
        yield proxy
