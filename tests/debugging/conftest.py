import pytest

import streamproc
from tests.debugging.handlers import TARGET
from tests.servers import Server

ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(
        f"mean={TARGET.format('Mean')}",
        *("--set", "mean.scale=2", "--set", "mean.api_key=hunter2", "--max-fatal-frames", 2),
        *("--state-dir", tmp_path_factory.mktemp("state")),
        env={"STREAMPROC_API_KEYS": "one,two", "STREAMPROC_ADMIN_KEYS": "admin"},
    )
    yield server
    server.kill()
    assert "Exception in callback" not in server.log, server.log


@pytest.fixture
def client(server):
    with streamproc.connect(server.url, api_key="one") as client:
        yield client
