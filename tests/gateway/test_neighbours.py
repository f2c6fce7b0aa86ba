"""What one client can and cannot do to the gateway that others use."""

import asyncio
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import Raw

import streamproc
from streamproc._gateway.access import WRONG_KEYS_PER_MINUTE
from streamproc._gateway.protocols import replies as json_replies
from streamproc._gateway.protocols.replies import JsonConverter, JsonReplies
from streamproc._protocol import codec, wire
from tests.gateway.clients import bearer, dial, replies, reply
from tests.gateway.handlers import ECHO
from tests.servers import eventually

KEYS = {"STREAMPROC_API_KEYS": "greedy,modest"}


def test_neither_a_key_nor_strangers_can_hold_every_socket(serve):
    server = serve(ECHO, "--max-connections", 10, "--open-seconds", 600, env=KEYS)
    with ExitStack() as stack, streamproc.connect(server.url, api_key="modest") as client:
        working = stack.enter_context(dial(server, "/v1/plain/echo/working", "greedy"))
        for number in range(12):
            stack.enter_context(dial(server, f"/v1/streams/echo/{number}", "greedy"))
        assert client.call("echo", 1) == 1
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert client.call("echo", 2) == 2
        working.send("3")
        assert [reply(working).get("data") for _ in range(2)] == [None, 3]


def test_guessing_is_slowed_and_locks_nobody_out(serve):
    server = serve(ECHO, env=KEYS)
    codes = [server.get("/v1/status", headers=bearer("guess"))[0] for _ in range(WRONG_KEYS_PER_MINUTE + 1)]
    assert codes == [401] * WRONG_KEYS_PER_MINUTE + [429]
    assert server.get("/v1/status", headers=bearer("modest"))[0] == 200


def test_few_descriptors_mean_a_named_refusal_and_workers_still_restart(serve):
    server = serve(ECHO, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (143, 143)))
    with ExitStack() as stack:
        sockets = [stack.enter_context(dial(server, f"/v1/plain/echo/{number}")) for number in range(150)]
        greetings = [reply(each) for each in sockets[:13]]
        assert [each["type"] for each in greetings] == ["opened"] * 12 + ["error"]
        assert "ulimit -n is 143" in greetings[-1]["message"]
        server.kill_worker()
        sockets[0].send("1")
        assert reply(sockets[0])["data"] == 1


def test_a_pause_of_the_server_makes_no_session_idle(serve):
    server = serve(ECHO, "--idle-seconds", 2)
    with streamproc.connect(server.url) as client, client.session("echo") as session:
        os.kill(server.process.pid, signal.SIGSTOP)
        future = session.submit(1)
        time.sleep(2.5)  # the pause itself
        os.kill(server.process.pid, signal.SIGCONT)
        assert future.result() == 1


def test_large_results_keep_their_order_and_outlive_their_converter(serve):
    def converters():
        children = subprocess.check_output(["pgrep", "-P", str(server.process.pid)]).split()
        return set(map(int, children)) - {each["pid"] for each in server.status()["workers"]}

    server = serve(ECHO)
    with dial(server, "/v1/plain/echo/a") as plain:
        reply(plain)
        plain.send('{"letters": 100000}')
        assert len(reply(plain)["data"]) == 100000
        (converter,) = converters()
        os.kill(converter, signal.SIGKILL)
        eventually(lambda: not converters())
        for message in ('{"letters": 200000}', '{"letters": 1}', '{"letters": 300000}', "close"):
            plain.send(message)
        *results, closed = replies(plain)
    assert [len(each["data"]) for each in results] == [200000, 1, 300000] and closed["type"] == "closed"


def test_keys_take_turns_at_the_converter_however_many_sockets_they_have():
    async def order():
        converter, served = JsonConverter(), []

        async def convert(key):
            await converter.convert(wire.Result(0, wire.NIL), key)
            served.append(key)

        await asyncio.gather(*map(convert, ["greedy"] * 20 + ["modest"]))
        await converter.close()
        return served

    assert asyncio.run(order()).index("modest") == 1


@pytest.mark.parametrize(
    ("value", "small"),
    [
        (np.zeros(60_000, np.uint8), True),
        (np.zeros((1000, 4), np.float32), True),
        (np.zeros((250, 250, 1), np.uint8), False),
        ([np.zeros((64, *[1] * 31), np.uint8)] * 400, False),
        ([np.zeros((1000, 0))] * 1000, False),
    ],
)
def test_a_result_is_small_by_the_lists_that_it_makes_too(value, small):
    async def convert():
        return JsonConverter().convert_if_small(wire.Result(0, Raw(codec.encode(value))), "")

    assert len(codec.encode(value)) < 2**16
    assert (asyncio.run(convert()) is not None) == small


def test_many_small_results_of_one_key_let_the_loop_turn(monkeypatch):
    clock, sent = itertools.count(0, 0.01), []
    monkeypatch.setattr(json_replies, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    transport = SimpleNamespace(is_closing=lambda: False)
    socket = SimpleNamespace(
        send=lambda data, text: sent.append(json.loads(data)["seq"]), transport=transport
    )

    async def flood():
        converter, caught_up = JsonConverter(), asyncio.Event()
        greedy, modest = (JsonReplies(socket, converter, key, caught_up.set) for key in ("greedy", "modest"))
        for seq in range(20):
            greedy.send(wire.Result(seq, wire.NIL))
        modest.send(wire.Result(100, wire.NIL))
        await caught_up.wait()

    asyncio.run(flood())
    assert sent == [0, 1, 2, 100, *range(3, 20)]
