import os
import socket

import pytest

from tests.servers import Server
from tests.speech.api.clients import KEY
from tests.speech.api.handlers import STAND_IN


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No SDK may find its own service, nor a proxy."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a client tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def _running(*args):
    keys = f"{KEY}, neighbour, onlooker space={KEY} read-only"
    # One thread, since several spin while they wait for each other on a busy machine.
    server = Server(*args, env={"STREAMPROC_API_KEYS": keys, "OMP_NUM_THREADS": "1"})
    yield server
    server.kill()
    for fault in ("Exception in callback", "a route failed", "the protocol", "never retrieved"):
        assert fault not in server.log, server.log


@pytest.fixture(scope="package")
def server():
    yield from _running(STAND_IN, "--max-body-bytes", 2**24)


@pytest.fixture(scope="package")
def whisper():
    yield from _running("speech", "--set", "speech.model=openai/whisper-tiny")
