"""Two real gateways on one real Postgres, spoken to without the SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

import streamproc
from tests.cluster.gateways import Viewer, begin, frozen, metric, reach, total
from tests.engine.tools import SCRIPTED_FILE, Gate, Raw
from tests.servers import cli, eventually


def test_a_resume_carries_on_anywhere_and_the_old_owner_lets_go(pair):
    a, b = pair
    old, opened = begin(a, "moves")
    assert old.ask("frame", seq=2, data={"add": 100, "fail": "refuse"})["code"] == "bad_frame"
    new = Raw(b.url, "moves")
    resumed = new.ask("open", token=opened["token"], ack=3)
    assert (resumed["uid"], resumed["next_seq"], resumed["epoch"]) == (opened["uid"], 2, opened["epoch"] + 1)
    assert old.receive()["code"] == "unavailable"
    new.send("frame", seq=2, void=True)
    assert total(new, 3, checkpoint=True) == 6
    back = Raw(a.url, "moves")
    assert back.ask("open", token=opened["token"], ack=4)["next_seq"] == 4
    assert back.ask("close") == {"type": "closed", "data": {"total": 6}}


@pytest.mark.parametrize("last_words", [{"type": "close"}, {"type": "abort"}, {"checkpoint": True}])
def test_an_owner_that_thaws_shows_and_changes_nothing(pair, last_words):
    a, b = pair
    old, opened = begin(a, id := f"thaws-{last_words.get('type')}")
    with frozen(a):
        new = Raw(b.url, id)
        new.ask("open", token=opened["token"], ack=2)
        assert total(new, 2, checkpoint=True) == 6
        old.send(**last_words) if "type" in last_words else old.send("frame", seq=2, data=last_words)
    assert old.receive()["code"] in ("unavailable", "session_lost")
    assert reach(a, id, token=opened["token"], ack=3)[1]["next_seq"] == 3


def test_a_final_result_that_was_not_read_is_given_by_another_gateway(pair, tmp_path):
    (a, b), gate = pair, Gate(tmp_path / "gate")
    old, opened = begin(a, "final")
    viewer = Viewer(a, "final")
    old.send("frame", seq=2, data={"add": 1, "gate": gate.path})
    old.send("close")
    old.barrier()
    old.cut()
    gate.open()
    assert [viewer.receive()["type"] for _ in range(2)] == ["result", "closed"]
    new = Raw(b.url, "final")
    assert new.ask("open", token=opened["token"], ack=2)["type"] == "opened"
    assert new.receive()["data"]["total"] == 6
    assert new.receive() == {"type": "closed", "data": {"total": 6}}


def test_clients_that_race_for_an_id_get_one_session(pair):
    with ThreadPoolExecutor(4) as pool:
        for number in range(5):
            clients = [Raw(server.url, f"race-{number}") for server in pair * 2]
            answers = list(pool.map(lambda raw: raw.ask("open"), clients))
            assert sorted(each.get("code", "opened") for each in answers) == ["opened"] + ["stream_busy"] * 3


def test_an_open_that_is_tried_again_elsewhere_gets_the_same_session(pair):
    first, second = (Raw(server.url, "again").ask("open", nonce="mine") for server in pair)
    assert (first["uid"], first["token"]) == (second["uid"], second["token"])


def test_adoption_waits_for_the_client_to_go_and_takes_all_its_frames(pair):
    a, b = pair
    old, opened = begin(a, "adopted", options={"tag": "first"})
    assert total(old, 2) == 6
    assert Raw(b.url, "adopted").ask("open", adopt=True)["code"] == "stream_busy"
    assert total(old, 3) == 7
    old.socket.close()
    new = Raw(b.url, "adopted")
    adopted = new.ask("open", adopt=True)
    assert (adopted["uid"], adopted["next_seq"], adopted["options"]) == (opened["uid"], 4, {"tag": "first"})
    assert total(new, 4) == 8
    for server in pair:
        assert Raw(server.url, "adopted").ask("open", token=opened["token"], ack=4)["code"] == "session_lost"
    assert total(new, 5) == 9


def test_a_new_open_replaces_a_detached_session_on_another_gateway(pair):
    a, b = pair
    old, opened = begin(a, "replaced")
    old.socket.close()
    new = Raw(b.url, "replaced")
    assert new.ask("open")["uid"] != opened["uid"] and total(new, 0) == 1
    assert Raw(a.url, "replaced").ask("open", token=opened["token"], ack=2)["code"] == "session_lost"


def test_an_id_is_free_everywhere_once_its_close_is_answered(pair):
    for server in pair * 3:
        with streamproc.connect(server.url) as client, client.session("scripted", "turns") as session:
            assert session.submit(1).result()["total"] == 1


def test_frames_that_come_during_a_claim_keep_their_order(pair):
    with connect(f"{pair[0].url}/v1/plain/scripted/plain", proxy=None) as socket:
        for message in [*["1"] * 200, "close"]:
            socket.send(message)
        seen = [json.loads(each) for each in socket]
    assert [each["data"]["total"] for each in seen if "data" in each] == [*range(1, 201), 200]


def test_viewers_find_a_stream_from_either_gateway_and_follow_it(pair):
    a, b = pair
    assert Viewer(b, "watched").first["code"] == "unknown_stream"
    raw, opened = begin(a, "watched", options={"tag": "seen"})
    viewers = [Viewer(server, "watched", "&_frames=1") for server in pair]
    assert total(raw, 2) == 6
    for viewer in viewers:
        assert viewer.first == {"type": "options", "uid": opened["uid"], "data": {"tag": "seen"}}
        assert viewer.receive() == {"type": "frame", "seq": 2, "data": {"add": 1}}
        assert viewer.receive()["data"]["total"] == 6
    # The client had not read frame 2, so it is made again. The viewers have it already.
    old, raw = raw, Raw(b.url, "watched")
    raw.ask("open", token=opened["token"], ack=2)
    # Until it lets go, the old owner greets viewers and lists the stream as its own.
    assert old.receive()["code"] == "unavailable"
    for server in pair:
        Viewer(server, "watched")
    eventually(lambda: listed(b, "q=watched")["streams"][0]["viewers"] == 2)
    assert [total(raw, 2), total(raw, 3)] == [6, 7]
    raw.ask("close")
    for viewer in viewers:
        assert [viewer.receive()["seq"] for _ in range(2)] == [3, 3]
        assert viewer.receive() == {"type": "closed", "data": {"total": 7}}


def listed(server, query):
    return json.loads(server.get(f"/v1/streams?{query}")[1])


def test_the_list_and_the_status_show_the_fleet(pair):
    eventually(lambda: all([each["state"] for each in s.status()["gateways"]] == ["ready"] * 2 for s in pair))
    clients = [begin(server, f"listed-{number}") for number, server in enumerate(pair * 2)]
    first = listed(pair[0], "q=listed&limit=3")
    second = listed(pair[1], f"q=listed&limit=3&after={first['next']}")
    streams = first["streams"] + second["streams"]
    assert [each["id"] for each in streams] == [f"listed-{number}" for number in range(len(clients))]
    assert (first["total"], second["next"], len({each["gateway"] for each in streams})) == (4, None, 2)
    printed = cli("status", "--server", pair[0].url).stdout.splitlines()
    assert ["(this one)" in line for server in pair for line in printed if server.url in line] == [
        True,
        False,
    ]


def test_sigterm_hands_over_all_that_was_accepted(start, postgres, database):
    a, b = start(), start()
    raw, opened = begin(a, "rolled")
    viewer = Viewer(b, "rolled")
    for seq in range(2, 6):
        raw.send("frame", seq=seq, data={"add": 1, "seconds": 0.02})
    eventually(lambda: viewer.receive()["seq"] == 2)
    assert a.stop() == 0
    assert [raw.receive().get("code") for _ in range(5)] == [None] * 4 + ["shutting_down"]
    assert postgres.sql("SELECT owner FROM streamproc_sessions", url=database) == [(None,)]
    raw = Raw(b.url, "rolled")
    assert raw.ask("open", token=opened["token"], ack=6)["next_seq"] == 6
    assert total(raw, 6) == 10
    eventually(lambda: len(b.status()["gateways"]) == 1)


@pytest.mark.slow
def test_a_dead_gateways_streams_are_adopted_or_else_expired_once(start, postgres, database):
    a, *others = (start("--detached-seconds=4") for _ in range(3))
    clients = [begin(a, id) for id in ("claimed", "left")]
    a.kill()
    raw = Raw(others[0].url, "claimed")
    adopted = raw.ask("open", adopt=True)
    assert (adopted["uid"], adopted["missing_from"]) == (clients[0][1]["uid"], 2)
    assert Viewer(others[1], "left").first["uid"] == clients[1][1]["uid"]
    assert "silent for" in cli("status", "--server", others[0].url).stdout
    eventually(lambda: len(postgres.sql("SELECT uid FROM streamproc_sessions", url=database)) == 1)
    eventually(lambda: sum(metric(each, "expired_sessions_total") for each in others) == 1)
    assert Raw(others[1].url, "left").ask("open", token=clients[1][1]["token"])["code"] == "session_lost"
    assert total(raw, adopted["next_seq"]) == 6


@pytest.mark.slow
def test_a_session_that_cannot_move_is_kept_for_its_own_gateway(start):
    a, b = (start("--set=scripted.recoverable=false") for _ in "ab")
    raw = Raw(a.url, "fixed")
    token = raw.ask("open")["token"]
    assert total(raw, 0) == 1
    assert Raw(b.url, "fixed").ask("open")["code"] == "stream_busy"
    assert Raw(b.url, "fixed").ask("open", token=token, ack=1)["code"] == "unavailable"
    raw, _ = reach(a, "fixed", token=token, ack=1)
    assert total(raw, 1) == 2
    a.kill()
    assert "not recoverable" in reach(b, "fixed", token=token, ack=2)[1]["message"]


def test_a_resume_at_a_gateway_with_other_code_waits_for_the_owner_to_save(start, tmp_path):
    (file := tmp_path / SCRIPTED_FILE.name).write_text(SCRIPTED_FILE.read_text() + "# newer")
    old, opened = begin(start(), "rolled")
    assert total(old, 2) == 6
    new = Raw(start(handler=f"scripted={file}:Scripted").url, "rolled")
    assert new.ask("open", token=opened["token"], ack=3)["next_seq"] == 3
    assert total(new, 3) == 7
