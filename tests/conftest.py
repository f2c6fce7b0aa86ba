import pytest

from tests.servers import Server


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
