"""Several gateways that share no store, by their own URLs or behind one."""

import contextlib
import itertools
import socket

import pytest

import streamproc
from streamproc._cli import main
from streamproc._client.endpoint import Target
from streamproc._client.failover import Endpoints
from tests.engine.conftest import running
from tests.engine.tools import Proxy
from tests.servers import eventually


@pytest.fixture(scope="module")
def second():
    with running("process") as server:
        yield server


@pytest.fixture
def proxies(server, second, stack):
    return [stack.enter_context(contextlib.closing(Proxy(each.port))) for each in (server, second)]


@pytest.fixture
def dead():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"ws://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def frozen():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"ws://127.0.0.1:{listener.getsockname()[1]}"


def held(server, sessions):
    with streamproc.connect(server.url) as client:
        uids = {each["uid"] for each in client.streams()}
    return [session for session in sessions if session.uid in uids]


def totals(sessions, frame=1):
    return [future.result()["total"] for future in [session.submit(frame) for session in sessions]]


def test_new_streams_take_turns_and_are_listed_and_watched_wherever_they_are(server, second):
    with streamproc.connect([server.url, second.url]) as client:
        sessions = [client.session("scripted", f"spread-{number}") for number in range(6)]
        assert len(held(server, sessions)) == len(held(second, sessions)) == 3
        assert [each["id"] for each in client.streams(search="spread-")] == [each.id for each in sessions]
        assert [client.watch("scripted", each.id).uid for each in sessions] == [each.uid for each in sessions]
        with pytest.raises(streamproc.UnknownStream):
            client.watch("scripted", "nowhere")
        with pytest.raises(streamproc.SetupError, match="URL of one"):
            client.scale("scripted", 2)


def test_second_choices_are_spread_too():
    servers = Endpoints("abc")
    orders = ["".join(servers.order(Target("handler", "id"), by_hash=False)) for _ in range(6)]
    assert sorted(orders) == ["abc", "acb", "bac", "bca", "cab", "cba"]


def test_dead_and_frozen_gateways_are_passed_over(server, dead, frozen, capsys):
    with streamproc.connect(f"{dead}, {frozen},{server.url}") as client:
        assert [client.call("scripted", 1)["total"] for _ in range(4)] == [1] * 4
        assert client.status()["pid"] == server.process.pid
    assert main(["call", "scripted", "5", "--server", dead, "--server", server.url]) == 0
    assert '"total":5' in capsys.readouterr().out


def test_with_no_gateway_there_each_cause_is_named(dead):
    other = dead.replace("127.0.0.1", "localhost")
    with pytest.raises(streamproc.Unavailable) as raised:
        streamproc.connect([dead, other]).call("scripted", 1)
    assert all(url.removeprefix("ws://") in str(raised.value) for url in (dead, other))


def test_a_stream_waits_for_its_own_gateway_when_another_does_not_know_it(server, proxies):
    with streamproc.connect([proxy.url for proxy in proxies]) as client:
        sessions = [client.session("scripted") for _ in range(4)]
        assert totals(sessions) == [1] * 4
        with proxies[0].refusing():
            futures = [session.submit(1) for session in sessions]
            cut_off = held(server, sessions)
            eventually(lambda: proxies[0].refused > 12)
        assert [future.result()["total"] for future in futures] == [2] * 4 and len(cut_off) == 2


@pytest.mark.parametrize("fault", ["refusing", "silent"])
def test_a_stream_that_may_reopen_moves_on_from_a_gateway_without_a_store(server, second, proxies, fault):
    with streamproc.connect([proxy.url for proxy in proxies]) as client:
        sessions = [client.session("scripted", on_lost="reopen") for _ in range(4)]
        assert totals(sessions) == [1] * 4
        moving = held(server, sessions)
        with getattr(proxies[0], fault)():
            for session in moving:
                with contextlib.suppress(streamproc.Dropped):
                    session.submit(0).result()
            assert totals(sessions) == [1 if session in moving else 2 for session in sessions]
            assert held(second, sessions) == sessions


def test_a_session_is_lost_once_its_own_gateway_has_stayed_away(server, proxies):
    with streamproc.connect([proxy.url for proxy in proxies], reconnect_for=1) as client:
        (session,) = held(server, [client.session("scripted") for _ in range(2)])
        with proxies[0].refusing(), pytest.raises(streamproc.SessionLost, match="gave up after 1 s"):
            session.submit(1).result()


def test_a_new_client_adopts_on_the_gateway_that_the_old_one_chose(server, second):
    for expected in (1, 2):
        with streamproc.connect([server.url, second.url]) as client:
            sessions = [client.session("scripted", f"site-{number}", adopt=True) for number in range(6)]
            assert totals(sessions) == [expected] * 6
            for session in sessions if expected == 1 else ():
                session.detach()


def test_behind_a_plain_balancer_streams_find_their_gateway_again(server, second, stack):
    ports = itertools.cycle([server.port, second.port])
    balancer = stack.enter_context(contextlib.closing(Proxy(lambda path: next(ports))))
    with streamproc.connect(balancer.url) as client:
        sessions = [client.session("scripted") for _ in range(6)]
        for expected in range(1, 4):
            assert totals(sessions) == [expected] * 6
            balancer.cut()
        assert totals(sessions, {"add": 1, "padding": bytes(100_000)}) == [4] * 6


def test_behind_a_balancer_a_frozen_gateway_costs_only_a_pause(server, frozen, stack):
    ports = itertools.cycle([int(frozen.rpartition(":")[2]), server.port])
    balancer = stack.enter_context(contextlib.closing(Proxy(lambda path: next(ports))))
    assert streamproc.connect(balancer.url).call("scripted", 1)["total"] == 1


def test_a_large_stream_stays_on_the_shared_route_where_its_own_leads_elsewhere(server, second, stack):
    def pick(path):
        return server.port if path == "/v1/shared" else second.port

    balancer = stack.enter_context(contextlib.closing(Proxy(pick)))
    with streamproc.connect(balancer.url) as client:
        sessions = [client.session("scripted") for _ in range(3)]
        assert len(held(server, sessions)) == 2
        for expected in (1, 2):
            assert totals(sessions, {"add": 1, "padding": bytes(400_000)}) == [expected] * 3
