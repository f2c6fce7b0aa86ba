"""Many streams on one connection: the route as any client sees it, and the SDK's use of it."""

import asyncio
import contextlib
import socket
import threading
from collections import defaultdict, deque

import msgpack
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import streamproc
from tests.engine.tools import SCRIPTED, Proxy
from tests.servers import PATIENCE, eventually

LARGE = {"add": 1, "padding": bytes(100_000)}


def packed(type, **fields):
    return msgpack.packb({"type": type, **fields})


def join(stream_id, handler="scripted", **fields):
    return {"type": "join", "handler": handler, "stream_id": stream_id, "open": packed("open", **fields)}


class RawShared:
    def __init__(self, url):
        self.socket = connect(url + "/v1/shared", proxy=None, max_size=None).__enter__()
        self._unread = defaultdict(deque)
        self.credit = self.receive(0)["bytes"]

    def send(self, *entries):
        self.socket.send(msgpack.packb(entries))

    def receive(self, channel):
        while not self._unread[channel]:
            for number, message in msgpack.unpackb(self.socket.recv(PATIENCE)):
                self._unread[number].append(msgpack.unpackb(message) if type(message) is bytes else message)
        return self._unread[channel].popleft()

    def until(self, channel, type):
        while (message := self.receive(channel))["type"] != type:
            pass
        return message


@pytest.fixture
def raw(server):
    raw = RawShared(server.url)
    raw.send((1, join("bystander")))
    yield raw
    raw.send((1, packed("frame", seq=0, data=4)), (1, packed("close")))
    assert raw.until(1, "closed")["data"] == {"total": 4}
    raw.socket.close()


def totals(sessions, frame=1):
    return [future.result()["total"] for future in [session.submit(frame) for session in sessions]]


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        ([join("x", handler="nothing")], "unknown_handler"),
        ([join("bystander")], "stream_busy"),
        ([join("x", options={"nonsense": 1})], "bad_options"),
        ([join("x") | {"open": packed("ping")}], "bad_message"),
        ([join("x"), b"\xc1"], "bad_message"),
        ([join("x"), b"\x91" * 100_000], "bad_message"),
        ([join("x"), packed("frame", seq=5)], "out_of_order"),
        ([join("x"), packed("frame", seq=0, data=bytes(32 * 2**20))], "too_large"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_refused_or_bad_stream_ends_alone(raw, entries, code):
    raw.send(*((2, entry) for entry in entries), (2, packed("ping")))
    assert raw.until(2, "error")["code"] == code


def test_a_stream_past_its_window_waits_alone_and_loses_nothing(raw, gate):
    frames = [packed("frame", seq=0, data={"add": 1, "decode_gate": gate.path})]
    frames += [packed("frame", seq=seq, data=1) for seq in range(1, 300)]
    raw.send((2, join("eager")), *((2, frame) for frame in frames), (3, join("light")))
    raw.send((3, packed("frame", seq=0, data=7)), (3, packed("close")))
    assert raw.until(3, "closed")["data"] == {"total": 7}
    gate.open()
    assert [raw.until(2, "result")["data"]["total"] for _ in frames] == list(range(1, 301))
    raw.send((2, packed("abort")))


def test_a_stream_past_its_credit_too_is_cut_off_and_can_resume(raw, gate):
    raw.send((2, join("greedy")), (2, packed("frame", seq=0, data={"decode_gate": gate.path})))
    token = raw.receive(2)["token"]
    for seq in range(1, 70 + raw.credit // 10_000):
        raw.send((2, packed("frame", seq=seq, data={"padding": bytes(10_000)})))
    assert "credit" in raw.until(2, "error")["message"]
    raw.send((2, {"type": "leave"}), (3, join("greedy", token=token, ack=0)))
    assert raw.until(2, "leave") and raw.receive(3)["next_seq"] == 65
    gate.open()


@pytest.mark.parametrize(
    "message",
    [
        "text",
        b"\xc1",
        msgpack.packb([[1, 5]]),
        msgpack.packb([[1, join("again")]]),
        msgpack.packb([[1, b""]] * 1025),
    ],
    ids=["text", "no msgpack", "no entry", "a number used twice", "too many entries"],
)
def test_a_bad_list_ends_the_connection_and_no_session(server, message):
    raw = RawShared(server.url)
    raw.send((1, join("kept")))
    token = raw.receive(1)["token"]
    raw.socket.send(message)
    assert raw.receive(0)["code"] == "bad_message"
    with pytest.raises(ConnectionClosed):
        raw.receive(0)
    raw = RawShared(server.url)
    raw.send((1, join("kept", token=token, ack=0)), (1, packed("close")))
    assert raw.until(1, "closed")
    raw.socket.close()


def test_the_route_needs_a_key(serve):
    server = serve(SCRIPTED, "--max-connections", 3, env={"STREAMPROC_API_KEYS": "right-key-0123456789"})

    async def open_all(key):
        async with streamproc.connect_async(server.url, api_key=key) as client:
            return await asyncio.gather(*(client.call("scripted", 1) for _ in range(20 if key else 2)))

    assert [result["total"] for result in asyncio.run(open_all("right-key-0123456789"))] == [1] * 20
    with pytest.raises(streamproc.Unauthorized):
        asyncio.run(open_all(None))


def test_the_sdk_shares_by_itself_and_a_cut_resumes_all(proxy):
    with streamproc.connect(proxy.url) as client:
        sessions = [client.session("scripted", f"s{number}") for number in range(20)]
        assert totals(sessions) == [1] * 20
        assert proxy.paths == ["/v1/streams/scripted/s0", "/v1/shared"]
        futures = [session.submit(1) for session in sessions for _ in range(10)]
        proxy.cut()
        assert [future.result()["total"] for future in futures] == list(range(2, 12)) * 20
        assert totals(sessions) == [12] * 20
        proxy.mute()
        assert totals(sessions) == [13] * 20
    assert set(proxy.paths[2:]) == {"/v1/shared"} and len(proxy.paths) < 8


def test_a_window_of_frames_larger_than_the_credit_flows(proxy):
    with (
        streamproc.connect(proxy.url) as client,
        client.session("scripted"),
        client.session("scripted") as two,
    ):
        assert [each["total"] for each in two.map([{"add": 1, "padding": bytes(50_000)}] * 100)][-1] == 100
    assert len(proxy.paths) == 2


def test_large_frames_get_their_own_connection_and_lose_no_partial(proxy, gate):
    with streamproc.connect(proxy.url) as client:
        sessions = [client.session("scripted", name) for name in ("first", "small", "large")]
        running = sessions[2].submit({"emit": [1, 2], "gate": gate.path})
        large = sessions[2].submit(LARGE)
        gate.open()
        assert [partial.data for partial in running.partials()] == [1, 2]
        assert large.result()["total"] == 1 and totals(sessions) == [1, 1, 2]
    assert proxy.paths[1:] == ["/v1/shared", "/v1/streams/scripted/large"]


def test_large_answers_get_their_own_connection(proxy):
    with streamproc.connect(proxy.url) as client:
        sessions = [client.session("scripted", name) for name in ("first", "large")]
        sessions[1].submit({"blob": 100_000}).result()
        assert totals(sessions) == [1, 1]
    assert proxy.paths[1:] == ["/v1/shared", "/v1/streams/scripted/large"]


def test_a_stream_with_large_answers_moves_without_waiting_for_the_rest(proxy, gate):
    with streamproc.connect(proxy.url) as client:
        sessions = [client.session("scripted", name) for name in ("first", "large")]
        first = sessions[1].submit({"blob": 100_000})
        held = sessions[1].submit({"add": 1, "gate": gate.path})
        first.result()
        eventually(lambda: "/v1/streams/scripted/large" in proxy.paths)
        gate.open()
        assert held.result()["total"] == 1


@pytest.mark.parametrize(
    ("stream_id", "options", "error"),
    [("x" * 1025, {}, streamproc.errors.BadMessage), ("x", {"x": bytes(2**26)}, streamproc.errors.TooLarge)],
    ids=["its name", "its options"],
)
def test_an_open_that_no_list_can_hold_is_refused_alone(proxy, stream_id, options, error):
    with streamproc.connect(proxy.url) as client:
        sessions = [client.session("scripted") for _ in range(3)]
        with pytest.raises(error):
            client.session("scripted", stream_id, options=options)
        assert totals(sessions) == [1] * 3
    assert proxy.paths.count("/v1/shared") == 1


@pytest.mark.parametrize("answer", [b"HTTP/1.1 404 No\r\n\r\n", b"HTTP/1.1 502 No\r\n\r\n", b""])
def test_the_sdk_does_without_where_the_route_is_missing(server, stack, answer):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(answer)

    def pick(path):
        return listener.getsockname()[1] if path == "/v1/shared" else server.port

    threading.Thread(target=refuse, daemon=True).start()
    proxy = stack.enter_context(contextlib.closing(Proxy(pick)))
    with streamproc.connect(proxy.url) as client:
        assert totals([client.session("scripted") for _ in range(5)]) == [1] * 5
    assert (proxy.paths.count("/v1/shared"), len(proxy.paths)) == (1, 6)
