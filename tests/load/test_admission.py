"""Through a real server. The handler says what a stream needs, so nothing here depends on time."""

import asyncio
import contextlib

import pytest

import streamproc
from streamproc._protocol import link
from streamproc._router.limits import Limits
from streamproc._router.load import StreamLoad
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from tests.servers import Server, cli, eventually

COUNTER = "counter=tests/load/handlers.py:Counter"
KINDS = {"camera": {"mode": "live"}, "talker": {"options": {"talker": True}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(
        COUNTER,
        "--set=counter.expected_load=0.3",
        "--state-dir",
        tmp_path_factory.mktemp("state"),
        follows_load=True,
    )
    yield server
    server.kill()


@pytest.fixture
def client(server):
    with streamproc.connect(server.url) as client:
        yield client


@contextlib.contextmanager
def full(client, kind="camera", count=2):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(client.session("counter", **KINDS[kind])) for _ in range(count)]


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("late", KINDS)
def test_a_stream_that_does_not_fit_is_told_why_and_gets_in_when_one_ends(client, first, late):
    with full(client, first) as sessions:
        with pytest.raises(
            streamproc.Overloaded, match=r"its 2 need 60%.*30%.*75% \(--max-load\).*lighter"
        ) as refusal:
            client.session("counter", name := f"late {first} {late}", **KINDS[late])
        assert refusal.value.retry_after == 5
        assert name not in [each["id"] for each in client.streams("counter")]
        sessions[0].close()
        with client.session("counter", name, **KINDS[late]) as session:
            assert session.submit(None).result() == 1


@pytest.mark.parametrize("kind", KINDS)
def test_of_a_burst_only_those_that_fit_get_in(server, kind):
    async def main():
        async with streamproc.connect_async(server.url) as client:
            opening = [client.session("counter", **KINDS[kind]) for _ in range(30)]
            opened = await asyncio.gather(*opening, return_exceptions=True)
            for session in (
                admitted := [each for each in opened if not isinstance(each, streamproc.Overloaded)]
            ):
                await session.close()
            return len(admitted)

    assert asyncio.run(main()) == 2


def test_files_are_never_refused_and_take_no_room(client):
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(client.session("counter")) for _ in range(10)]
        stack.enter_context(full(client))
        files.append(stack.enter_context(client.session("counter")))
        assert [list(each.map([None] * 100))[-1] for each in files] == [100] * 11


def test_a_killed_worker_keeps_its_streams_and_takes_no_more(server, client):
    with full(client, "talker") as sessions:
        server.kill_worker()
        for kind in KINDS.values():
            with pytest.raises(streamproc.Overloaded):
                client.session("counter", **kind)
        assert [each.submit(None).result() for each in sessions] == [1, 1]


def test_a_refused_adoption_or_replacement_loses_nothing(client):
    session = client.session("counter", "kept", mode="live")
    session.submit(None).result()
    session.detach()
    with full(client):
        for adopt in True, False:
            with pytest.raises(streamproc.Overloaded):
                client.session("counter", "kept", mode="live", adopt=adopt)
    with client.session("counter", "kept", mode="live", adopt=True) as session:
        assert session.submit(None).result() == 2


def test_a_stream_that_turns_out_to_be_a_file_gives_its_room_back(server, client):
    with full(client, "talker") as sessions:
        sessions[0].submit({"talker": False}).result()
        eventually(lambda: server.status()["workers"][0]["real_time_load"] < 0.35)
        client.session("counter", mode="live").close()


def test_a_failure_of_is_real_time_names_it(client):
    session = client.session("counter")
    with pytest.raises(streamproc.Error, match="is_real_time failed: KeyError"):
        session.submit({"talker": None}).result()
        session.submit(None).result()


def test_load_and_refusals_show_in_status_metrics_and_the_log(server, client):
    with full(client):
        with pytest.raises(streamproc.Overloaded):
            client.session("counter", mode="live")
        status, metrics = server.status(), server.get("/metrics")[1].decode()
        table = cli("status", "--server", server.url).stdout
    assert (status["workers"][0]["load"], status["workers"][0]["real_time_load"]) == (0.6, 0.6)
    assert status["healthy"] and status["handlers"]["counter"]["auto_workers"]
    refused = status["handlers"]["counter"]["refused"]
    assert 'streamproc_worker_load{handler="counter",worker="counter-0"} 0.6' in metrics
    assert f'streamproc_refused_streams_total{{handler="counter"}} {refused}.0' in metrics
    assert "60%" in table and f"refused for load: {refused} of counter" in table
    eventually(lambda: "WARNING refusing streams" in server.log)


@pytest.mark.parametrize(
    ("flags", "admitted"),
    [("--max-load=inf", 8), ("--max-load=0.1", 1), ("--workers=2", 4), ("--workers=2 --max-load=0.1", 2)],
)
def test_each_worker_takes_one_stream_and_as_many_more_as_fit(serve, flags, admitted):
    server, sessions = (
        serve(COUNTER, "--set=counter.expected_load=0.3", *flags.split(), follows_load=True),
        [],
    )
    with streamproc.connect(server.url) as client, contextlib.suppress(streamproc.Overloaded):
        while len(sessions) < 8:
            sessions.append(client.session("counter", mode="live"))
    assert len(sessions) == admitted


def test_a_stream_that_has_just_ended_keeps_its_place_for_a_moment():
    now = [0.0]
    router = Router(Limits(), lambda: now[0], lambda: None, store=None)
    slot, mine = router.add_slot("h", "h-0", "cpu"), StreamName("", "h", "mine")
    slot.started(link.WorkerReady(0, link.Traits(64, None, False, True, expected_load=0.5)))
    slot.enter(StreamName("", "h", "other"), StreamLoad(real_time=True))
    router.admission.keep_place(mine)
    router.admission.check_load(mine)
    now[0] += 3
    with pytest.raises(streamproc.Overloaded):
        router.admission.check_load(mine)


@pytest.mark.parametrize(
    ("flag", "message"), [("--max-load=75", "1 at most, or inf"), ("--workers=many", "a number or auto")]
)
def test_bad_flags_are_explained(flag, message):
    assert message in cli("serve", COUNTER, flag).stderr


def test_a_chain_needs_what_its_stages_need(serve):
    stages = "+".join(f"{name}=tests/load/handlers.py:Counter" for name in "ab")
    server = serve(
        f"counter={stages}", "--set=counter.a.expected_load=0.3", "--set=counter.b.expected_load=0.2"
    )
    with streamproc.connect(server.url) as client, client.session("counter", options={"b.talker": True}):
        assert server.status()["workers"][0]["real_time_load"] == 0.5
