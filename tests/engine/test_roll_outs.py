"""What new code must prove before it takes over, and roll-outs that meet each other."""

import threading

import pytest

import streamproc
from tests.servers import eventually


@pytest.fixture
def versions():
    """A handler class. Each new worker takes on what `Versions.next` holds when it starts."""

    class Versions(streamproc.Handler):
        next = {"version": 1}  # noqa: RUF012
        loading = threading.Semaphore(0)

        def __init__(self):
            vars(self).update(self.next)
            if gate := vars(self).get("gate"):
                self.loading.release()
                gate.wait()

        def open(self):
            return [0]

        def snapshot(self, state):
            return state

        def restore(self, snapshot):
            return snapshot[vars(self).get("field", slice(None))]

        async def process(self, stream, frame):
            stream.state[0] += 1
            return self.version, stream.state[0]

    return Versions


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"field": "typo"}, "cannot carry on a stream: the handler cannot read the snapshot: TypeError"),
        ({"max_streams": 2}, "has to hold 3 streams, and max_streams is 2"),
        ({"recoverable": False}, "is not recoverable"),
    ],
)
def test_new_code_that_would_lose_the_streams_does_not_take_over(versions, change, cause):
    with streamproc.local(versions) as client:
        sessions = [client.session("versions") for _ in range(3)]
        versions.next = {"version": 2} | change
        with pytest.raises(streamproc.Unavailable, match=cause):
            client.roll("versions")
        assert [session.submit(0).result() for session in sessions] == [[1, 1]] * 3
        versions.next = {"version": 3}
        client.roll("versions")
        assert [session.submit(0).result() for session in sessions] == [[3, 2]] * 3


def test_a_second_drain_brings_the_newest_code(versions, stack):
    client = stack.enter_context(streamproc.local(versions))
    session, gate = client.session("versions"), threading.Event()
    stack.callback(gate.set)
    versions.next = {"version": 2, "gate": gate}
    first = threading.Thread(target=client.drain, args=["versions-0"])
    first.start()
    versions.loading.acquire()
    versions.next = {"version": 3}
    second = threading.Thread(target=client.drain, args=["versions-0"])
    second.start()
    eventually(lambda: session.submit(0).result()[0] == 3)
    gate.set()
    for thread in (first, second):
        thread.join()
    assert session.submit(0).result()[0] == 3


def test_stop_first_spares_the_last_worker_that_serves(versions, stack):
    client, gate = stack.enter_context(streamproc.local(versions)), threading.Event()
    client.scale("versions", 2)
    versions.next = {"version": 2, "gate": gate}
    first = threading.Thread(target=client.drain, args=["versions-0"], kwargs={"stop_first": True})
    first.start()
    stack.callback(first.join)
    stack.callback(gate.set)
    versions.loading.acquire()
    with pytest.raises(streamproc.SetupError, match="wait until versions-0 is ready"):
        client.drain("versions-1", stop_first=True)
    assert client.call("versions", 0) == [1, 1]
