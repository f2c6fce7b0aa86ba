"""The stores that earlier releases wrote open whole, and their sessions carry on where they stopped."""

import contextlib
import gzip
import json
import shutil

import pytest

import streamproc
from tests.compat.release import FOLDER, HERE, LATEST, SESSIONS
from tests.compat.stores import ARGUMENTS, ENVIRONMENT, KEY
from tests.compat.wire import ask, dial, receive
from tests.servers import Server, eventually

FIRST = "first"
STORES = {FIRST: SESSIONS} | {
    name: json.loads((LATEST / f"{name}.json").read_text()) for name in ("stopped", "killed", "postgres")
}


def sessions(stores, ending=""):
    return [(store, name) for store in stores for name in STORES[store] if name.endswith(ending)]


def restored_database(postgres):
    postgres.sql("CREATE DATABASE recorded")
    url = postgres.url("recorded")
    postgres.sql(gzip.decompress((LATEST / "postgres.sql.gz").read_bytes()).decode(), url=url)
    # As if the gateways had stopped a minute ago, or the sessions would have expired since the recording.
    postgres.sql("UPDATE streamproc_sessions SET since = now() - interval '1 minute'", url=url)
    return url


@contextlib.contextmanager
def serving(store, request, folder):
    arguments = [*ARGUMENTS, f"--state-dir={folder}"]
    if store == "postgres":
        arguments[-1] = f"--state-db={restored_database(request.getfixturevalue('postgres'))}"
    elif store == FIRST:
        arguments[0] = f"recurrent={HERE / 'handlers.py'}:Recurrent"
        shutil.unpack_archive(FOLDER / "state.zip", folder)
    else:
        shutil.unpack_archive(LATEST / f"{store}.zip", folder)
    server = Server(*arguments, env=ENVIRONMENT)
    try:
        yield server
    finally:
        server.kill()
        print(server.log)


@pytest.fixture(scope="module")
def server_on(request, tmp_path_factory):
    """Gives the one server on a copy of that store."""
    servers = {}

    def server_on(store):
        if store not in servers:
            servers[store] = stack.enter_context(serving(store, request, tmp_path_factory.mktemp(store)))
        return servers[store]

    with contextlib.ExitStack() as stack:
        yield server_on


@contextlib.contextmanager
def reopened(server, session, ack):
    """A connection and its `opened`. As a client does, this asks again while the server is unavailable."""
    with contextlib.ExitStack() as stack:

        def attempt():
            socket = stack.enter_context(dial(server.url + session["path"], KEY))
            answer = ask(socket, "open", token=session["token"], ack=ack, epoch=0)
            return answer.get("code") != "unavailable" and (socket, answer)

        yield eventually(attempt)


def resume(server, session):
    """The last result from before the stop, which the client asks for again, and the other frames'."""
    with reopened(server, session, session["sent"] - 1) as (socket, opened):
        assert opened.get("next_seq") == session["sent"], opened
        outcomes = [receive(socket)]
        for seq, frame in enumerate(session["frames"], session["sent"]):
            outcomes.append(ask(socket, "frame", seq=seq, data=frame))
    return [outcome.get("data", outcome) for outcome in outcomes]


def adopt(server, session, killed):
    """The results of the frames that the stored session has not had."""
    *_, handler, stream_id = session["path"].split("/")
    with (
        streamproc.connect(server.url, api_key=KEY) as client,
        client.session(handler, stream_id, adopt=True) as adopter,
    ):
        assert adopter.adopted
        if "uid" in session:  # these were not recorded for the first release
            assert (adopter.uid, adopter.options) == (session["uid"], session["options"])
        outcomes = list(adopter.outcomes(session["frames"]))
    # A server that was killed may have answered later frames than it had saved.
    assert adopter.missing_from == (session["sent"] if killed else None)
    assert outcomes[0].seq > session["sent"] if killed else outcomes[0].seq == session["sent"]
    return [outcome.result for outcome in outcomes]


def check(name, results, recorded):
    if "tracking" not in name:
        assert results == recorded
        return
    # A later tracker may place a box a little differently, and must keep its ID.
    for result, then in zip(results, recorded, strict=True):
        ((track,), (expected,)) = result["tracks"], then["tracks"]
        assert track["id"] == expected["id"] == 2
        assert track["box"] == pytest.approx(expected["box"], abs=2)


@pytest.mark.parametrize(("store", "name"), sessions([FIRST]) + sessions(STORES, "resumed"))
def test_a_session_resumed_by_its_token_gives_the_results_of_an_undisturbed_run(server_on, store, name):
    session = STORES[store][name]
    check(name, resume(server_on(store), session), session["results"])


@pytest.mark.parametrize(("store", "name"), sessions(STORES, "adopted"))
def test_an_adopted_session_gives_the_results_of_an_undisturbed_run(server_on, store, name):
    session = STORES[store][name]
    check(name, adopt(server_on(store), session, killed="killed" in store + name), session["results"][1:])


@pytest.mark.slow
def test_the_first_release_s_sessions_can_be_adopted(request, tmp_path):
    with serving(FIRST, request, tmp_path) as server:
        for name, session in SESSIONS.items():
            check(name, adopt(server, session, killed=True), session["results"][1:])


def test_a_closed_session_s_final_result_is_still_there(server_on):
    session = STORES["postgres"]["closed"]
    with reopened(server_on("postgres"), session, session["sent"]) as (socket, opened):
        assert opened["type"] == "opened"
        assert receive(socket).items() >= {"type": "closed", "data": session["final"]}.items()
