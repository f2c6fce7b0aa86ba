import pytest

from tests.gateway.handlers import ECHO, SPEECH
from tests.servers import Server


def _running(*args, **kwargs):
    server = Server(*args, **kwargs)
    yield server
    server.kill()
    assert "Exception in callback" not in server.log and "Fatal error" not in server.log, server.log


@pytest.fixture(scope="package")
def keyless():
    yield from _running(
        *(ECHO, SPEECH, "tracking=tests.gateway.handlers:Echo"),
        *("--allow-origin", "https://app.example/", "--allow-host", "models.example"),
        *("--max-message-bytes", 2**20, "--max-elements", 1000),
    )


@pytest.fixture(scope="package")
def keyed():
    yield from _running(
        *(ECHO, SPEECH, "--max-streams-per-key", 2, "--allow-origin", "https://app.example"),
        *("--log-level", "debug", "--log-format", "json"),
        env={"STREAMPROC_API_KEYS": "secret-a, secret-b???>", "STREAMPROC_ADMIN_KEYS": "secret-admin"},
    )
