import functools
import math

import pytest

from streamproc.media._input import packet_queue
from tests.media.cameras import Camera
from tests.media.clips import write


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The path of 30 numbered pictures of that kind, which must not be changed."""
    folder = tmp_path_factory.mktemp("clips")
    return functools.cache(lambda kind="camera", suffix="mp4": write(folder / f"{kind}.{suffix}", kind))


@pytest.fixture
def camera(monkeypatch):
    # No reader is behind, however busy the machine, unless its test says so.
    monkeypatch.setattr(packet_queue, "STALE_SECONDS", math.inf)
    started = []

    def start(handler, *visits):
        started.append(Camera(handler, visits))
        return started[-1]

    yield start
    for each in started:
        each.close()
