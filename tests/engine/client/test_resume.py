import socket

import msgpack
import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

import streamproc
from tests.engine.tools import SCRIPTED, Proxy, Raw


def test_user_code_sees_nothing_of_cut_links(proxy):
    with streamproc.connect(proxy.url) as client, client.session("scripted") as session:
        for number, result in enumerate(session.map([1] * 1000), 1):
            assert result["total"] == number
            if number % 100 == 0:
                proxy.cut()
    assert session.final == {"total": 1000}
    assert proxy.connections > 5


def test_a_half_open_link_is_replaced(proxy):
    with streamproc.connect(proxy.url) as client, client.session("scripted") as session:
        session.submit(1).result()
        proxy.mute()
        assert session.submit(1).result()["total"] == 2
    assert proxy.connections >= 2


def test_the_last_result_survives_a_cut_during_close(proxy, gate):
    with streamproc.connect(proxy.url) as client:
        session = client.session("scripted", options={"close_gate": gate.path})
        session.submit(4)
        session.end()
        gate.wait_until_reached()
        proxy.mute()
        gate.open()
        assert session.close() == {"total": 4}


def test_a_cancel_survives_a_cut(proxy):
    with streamproc.connect(proxy.url) as client, client.session("scripted") as session:
        future = session.submit({"emit": [0], "spin": True})
        next(future.partials())
        proxy.mute()
        future.cancel()
        proxy.cut()
        with pytest.raises(streamproc.Cancelled):
            future.result()


def test_a_restart_without_a_state_folder_is_never_a_silent_fresh_start(serve):
    server = serve(SCRIPTED)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        session.submit(1).result()
        server.kill()
        server.start()
        with pytest.raises(streamproc.SessionLost):
            session.submit(1).result()


def test_a_model_call_that_outlasts_both_keepalives_still_answers(serve, stack):
    server = serve(SCRIPTED, "--keepalive-seconds", 1, "--idle-seconds", 1)
    proxy = Proxy(server.port)
    stack.callback(proxy.close)
    raw = Raw(server.url, "raw", ping_interval=0.2, ping_timeout=1)
    raw.send("open")
    raw.send("frame", seq=0, data={"seconds": 3.5})
    with streamproc.connect(proxy.url, reconnect_for=0) as client:
        assert client.call("scripted", 1)["total"] == 1
    assert [raw.receive()["type"] for _ in range(2)] == ["opened", "result"]


def test_a_sender_held_back_by_a_slow_model_is_neither_cut_nor_thought_idle(serve):
    server = serve(SCRIPTED, "--keepalive-seconds", 1, "--idle-seconds", 1, "--set", "scripted.window=2")
    raw = Raw(server.url, "eager", ping_interval=None)
    raw.send("open")
    for seq in range(20):
        raw.send("frame", seq=seq, data={"add": 1, "seconds": 3.5 if seq == 0 else 0})
    assert raw.receive()["window"] == 2
    results = [raw.receive()["data"] for _ in range(20)]
    assert [result["total"] for result in results] == list(range(1, 21))
    assert max(result["backlog"] for result in results) <= 2


def test_a_stream_is_free_once_its_close_is_answered_though_the_socket_is_still_open(server):
    leaving = ClientProtocol(parse_uri(f"{server.url}/v1/streams/scripted/leaving"))
    with socket.create_connection(("127.0.0.1", server.port)) as connection:

        def exchange():
            connection.sendall(b"".join(leaving.data_to_send()))
            while not leaving.events_received():
                leaving.receive_data(connection.recv(65536))

        leaving.send_request(leaving.connect())
        exchange()
        leaving.send_binary(msgpack.packb({"type": "open"}))
        exchange()
        leaving.send_close(1000)
        exchange()
        assert Raw(server.url, "leaving").ask("open")["type"] == "opened"
