import os

import pytest

from tests.servers import Server

# Otherwise a command's output depends on whether an earlier test has downloaded its model.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

#: Their slow tests take minutes, so they start first, and no process is left to finish one alone.
LONGEST = "tests/speech/api/test_whisper", "tests/scaling/test_ray", "tests/install", "tests/examples"


def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr") == "slow":
        items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """A server on a fixed port keeps its sessions here, and not among the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        patch.delenv("STATE_DIRECTORY", raising=False)
        yield


@pytest.fixture
def serve():
    """Starts `streamproc serve` with these arguments, for the length of the test."""
    servers = []

    def start(*args, **kwargs):
        servers.append(Server(*args, **kwargs))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        print(server.log)


@pytest.fixture(scope="session")
def postgres():
    """A real server of the tests' own. A test that stops it starts it again."""
    # Imported here, since the GPU kit has this file and not that one.
    from benchmarks.postgres import MISSING, Postgres

    if MISSING:
        pytest.skip(MISSING)
    with Postgres(durable=False) as running:
        yield running
