"""Real gateways on one database, and the little that tests do to them."""

import contextlib
import json
import signal

from websockets.sync.client import connect

from tests.engine.tools import SCRIPTED, Raw
from tests.servers import PATIENCE, Server, eventually

SECRET = "a secret for tests"


def gateway(url, *flags, secret=SECRET, handler=SCRIPTED):
    env = {"STREAMPROC_STATE_DB": url, "STREAMPROC_STATE_SECRET": secret}
    return Server(handler, "--device=cpu", *flags, env=env)


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def begin(server, id, **fields):
    """A raw client whose total of 5, after two frames, is committed. Returns it, and its `opened`."""
    raw = Raw(server.url, id)
    opened = raw.ask("open", **fields)
    raw.ask("frame", seq=0, data=2)
    assert raw.ask("frame", seq=1, data={"add": 3, "checkpoint": True})["durable"] == 2
    return raw, opened


def reach(server, id, **fields):
    """Open as a client does: again, for as long as the refusal says that it is worth it."""

    def attempt():
        raw = Raw(server.url, id)
        answer = raw.ask("open", **fields)
        return answer.get("code") != "unavailable" and (raw, answer)

    return eventually(attempt)


def total(raw, seq, **frame):
    return raw.ask("frame", seq=seq, data={"add": 1} | frame)["data"]["total"]


def metric(server, name):
    lines = server.get("/metrics")[1].decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"streamproc_{name} "))


class Viewer:
    def __init__(self, server, id, query=""):
        self.socket = connect(
            f"{server.url}/v1/watch/scripted/{id}?_options=1{query}", proxy=None
        ).__enter__()
        self.first = self.receive()

    def receive(self):
        return json.loads(self.socket.recv(PATIENCE))
