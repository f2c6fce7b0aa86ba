import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.gateways import gateway


@pytest.fixture
def database(postgres):
    return postgres.new_schema()


@pytest.fixture
def start(database):
    """Starts a gateway on the test's database."""
    started = []

    def start(*flags, url=database, **kwargs):
        started.append(gateway(url, *flags, **kwargs))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        print(each.log)
        assert "Exception in callback" not in each.log and "call of the store failed" not in each.log


@pytest.fixture(scope="session")
def pair(postgres):
    """Two gateways that tests share, and so leave running. They set an empty database up at the same time."""
    with ThreadPoolExecutor() as pool:
        gateways = list(pool.map(gateway, [postgres.new_schema()] * 2))
    yield gateways
    for each in gateways:
        each.kill()
        assert "Exception in callback" not in each.log and "call of the store failed" not in each.log, (
            each.log
        )


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
