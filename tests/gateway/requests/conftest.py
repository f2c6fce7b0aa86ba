import pytest

from tests.engine.tools import SCRIPTED, Gate
from tests.gateway.requests.handlers import LOOSE, TOTAL
from tests.servers import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = ["--max-message-bytes", 2**22, "--max-unread-bytes", 2**23, "--max-elements", 1000]
    limits += ["--set", "scripted.window=8"]
    server = Server(
        SCRIPTED, TOTAL, LOOSE, "--grpc-port=0", "--state-dir", tmp_path_factory.mktemp("state"), *limits
    )
    yield server
    server.kill()
    assert "Exception in callback" not in server.log and "a route failed" not in server.log, server.log
    assert "Fatal error" not in server.log, server.log


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()
