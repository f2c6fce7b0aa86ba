"""Whole sites, against a real server."""

import json
import signal
from collections import Counter, defaultdict

import av
import pytest
from websockets.sync.client import connect

import streamproc
from tests.servers import PATIENCE, eventually
from tests.tracking.peers import LINE, Track, lose_sessions, needs_mosquitto, rows, table
from tests.tracking.scenes import SQUARES, scene, write_video

ZONE = "zones.till = [[80, 10], [150, 10], [150, 60], [80, 60]]"
EVERYWHERE = "zones.all = [[0, 0], [1, 0], [1, 1], [0, 1]]"
TO_FILE = '[receivers.log]\nfile = "events.jsonl"\n'


def recording(path, frames, turn=40):
    """The squares go back and forth."""
    images = [scene(abs((index + turn) % (2 * turn) - turn)) for index in range(frames)]
    return write_video(path, images, codec="libx264", pixels="yuv420p", crf="15").name


def cameras(url, **keys):
    return "".join(f'[cameras.{name}]\nsource = "{url}"\n{more}\n' for name, more in keys.items())


def crossings(event):
    return event["counts"]["in"] + event["counts"]["out"]


def assert_counted_on(events):
    """Each event of a line is there, and none of its counts starts again."""
    counts = list(map(crossings, {event["key"]: event for event in events}.values()))
    assert counts == sorted(counts) and counts[-1] == len(counts)


def test_a_site_of_recordings_ends_with_its_events_counts_and_render(track, tmp_path):
    (site := tmp_path / "site.toml").write_text(
        cameras(recording(tmp_path / "a.mp4", 80), gate=f"{LINE}\n{ZONE}")
    )
    status, printed = track("--config", site, "--out", tmp_path / "out", "--render")
    events = [json.loads(line) for line in printed.out.splitlines()]
    assert status == 0 and [event["type"] for event in events] == ["in", "enter", "leave", "out"]
    assert events[-1]["camera"] == "gate" and events[-1]["counts"] == {"in": 1, "out": 1}
    assert "gate, door: 1 in, 1 out" in printed.err
    with av.open(tmp_path / "out/gate.tracked.mp4") as container:
        picture = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert picture[50, 59:62].max() > 200 and picture[59:62, 110].max() > 200 and picture[100, 60].max() < 90


def test_lines_and_zones_can_be_flags(track, tmp_path):
    source = tmp_path / recording(tmp_path / "a.mp4", 40)
    status, printed = track(source, "--line=door=60,0,60,60", "--zone=left=0,0,.3,0,.3,1,0,1")
    counts = json.loads(printed.out.splitlines()[-1])["counts"]
    assert status == 0 and counts["door"] == {"in": 1, "out": 0} and counts["left"]["entered"] >= 1


def test_sighup_changes_some_cameras_and_leaves_the_rest(serve, camera, tmp_path):
    server, site = serve(SQUARES), tmp_path / "site.toml"
    camera.up.set()

    def of(name):
        return [event for event in rows(tmp_path / "events.jsonl") if event["camera"] == name]

    def streams():
        return set(server.status()["workers"][0]["stream_ids"])

    def sessions(name):
        return {event["key"].rpartition("-")[0] for event in of(name)}

    site.write_text(TO_FILE + cameras(camera.url, same=LINE, moved=LINE, tuned=LINE, gone=LINE))
    with Track(site, "--server", server.url) as track:
        track.until(lambda: all(map(of, ["same", "moved", "tuned", "gone"])))
        site.write_text(cameras(camera.url, same="detect_rat = 1"))
        track.send_signal(signal.SIGHUP)
        track.until(lambda: "nothing was changed" in track.log)
        moved, tuned = LINE.replace("60,", "50,") + "\n" + ZONE, LINE + "\nkeep_lost = 1"
        site.write_text(TO_FILE + cameras(camera.url, same=LINE, moved=moved, tuned=tuned, new=LINE))
        track.send_signal(signal.SIGHUP)
        track.until(
            lambda: (
                of("new") and len(sessions("tuned")) == 2 and streams() == {"same", "moved", "tuned", "new"}
            )
        )
        track.until(lambda: any(event["name"] == "till" for event in of("moved")))
        assert (
            "camera moved changed, camera tuned changed, camera gone removed, camera new added" in track.log
        )
        with connect(f"{server.url}/v1/watch/tracking/moved", proxy=None, max_queue=None) as viewer:
            result = next(each["data"] for each in map(json.loads, viewer) if each["type"] == "result")
            assert result["places"]["door"][0] == [50, 0]
        track.terminate()
        assert track.wait(PATIENCE) == 143
    assert len(sessions("same")) == len(sessions("moved")) == 1 and "same: carrying on" not in track.log
    for name in "same", "moved", "tuned":
        assert_counted_on([event for event in of(name) if event["name"] == "door"])


@pytest.mark.slow
def test_two_sites_with_a_camera_of_one_name_each_keep_their_own_stream(server, camera, tmp_path):
    camera.up.set()

    def site(name, more=LINE):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "site.toml").write_text(TO_FILE + cameras(camera.url, porch=more))
        return Track(tmp_path / name / "site.toml", "--server", server.url)

    def events(name):
        return rows(tmp_path / name / "events.jsonl")

    def counts_on(track, name):
        count = len(events(name))
        track.until(lambda: len(events(name)) > count + 1)

    with site("north") as north:
        counts_on(north, "north")
    with site("south") as south:
        counts_on(south, "south")
        with site("north") as north:
            counts_on(north, "north")
    with site("south") as south:
        counts_on(south, "south")
    uids = [{event["key"].rpartition("-")[0] for event in events(name)} for name in ("north", "south")]
    assert len(uids[0]) == len(uids[1]) == 1 and uids[0] != uids[1]
    for name in "north", "south":
        assert_counted_on(events(name))


@pytest.mark.parametrize("stopped", [False, True])
def test_everybody_leaves_the_zones_of_a_camera_that_is_removed(track, server, camera, tmp_path, stopped):
    camera.up.set()
    (site := tmp_path / "site.toml").write_text(TO_FILE + cameras(camera.url, hall=EVERYWHERE))
    other = TO_FILE + cameras(recording(tmp_path / "a.mp4", 3), other="")
    with Track(site, "--server", server.url) as running:
        running.until(lambda: rows(tmp_path / "events.jsonl"))
        site.write_text(other)
        running.send_signal(signal.SIGKILL if stopped else signal.SIGHUP)
        if not stopped:
            assert running.wait(PATIENCE) == 0
    assert track("--config", site)[0] == 0
    events = {event["key"]: event["type"] for event in rows(tmp_path / "events.jsonl")}
    assert Counter(events.values())["enter"] == Counter(events.values())["leave"] > 0


@pytest.mark.slow
def test_counts_and_ids_carry_on_from_a_stream_that_the_server_cannot_restore(serve, camera, tmp_path):
    server, site = serve("tracking=tests.tracking.command.handlers:Unreadable"), tmp_path / "site.toml"
    site.write_text(TO_FILE + cameras(camera.url, gate=f"{LINE}\n{EVERYWHERE}"))
    camera.up.set()

    def sessions():
        by_uid = defaultdict(list)
        for event in rows(tmp_path / "events.jsonl"):
            if event["name"] == "door":
                by_uid[event["key"].rpartition("-")[0]].append(event)
        return [*by_uid.values()]

    for count in 1, 2:
        with Track(site, "--server", server.url) as track:
            track.until(lambda count=count: len(sessions()) == count)
            track.terminate()
            track.wait(PATIENCE)
        with streamproc.connect(server.url) as client:
            eventually(lambda: [(x["id"], x["state"]) for x in client.streams()] == [("gate", "asleep")])
    first, second = sessions()
    assert_counted_on(first + second)
    assert second[0]["id"] > first[-1]["id"]


@pytest.mark.slow
def test_counts_carry_on_through_each_way_that_track_or_its_server_can_end(serve, camera, webhook, tmp_path):
    server, site = serve(SQUARES), tmp_path / "site.toml"
    site.write_text(
        f'totals = "t.csv"\ninterval = "1s"\n{TO_FILE}[receivers.hook]\nwebhook = "{webhook.url}"\n'
        + cameras(camera.url, gate=f"{LINE}\n{EVERYWHERE}")
    )
    camera.up.set()
    webhook.status = 503

    def three_more(track):
        count = len(rows(tmp_path / "events.jsonl"))
        track.until(lambda: len(rows(tmp_path / "events.jsonl")) > count + 3)

    for number in signal.SIGKILL, signal.SIGTERM, signal.SIGKILL:
        with Track(site, "--server", server.url) as track:
            three_more(track)
            track.send_signal(number)
            track.wait(PATIENCE)
    webhook.status = 200
    with Track(site, "--server", server.url) as track:
        three_more(track)
        assert len({event["key"].rpartition("-")[0] for event in rows(tmp_path / "events.jsonl")}) == 1
        lose_sessions(server, tmp_path)
        three_more(track)
        track.terminate()
        track.wait(PATIENCE)
    events = list({event["key"]: event for event in rows(tmp_path / "events.jsonl")}.values())
    assert_counted_on([event for event in events if event["name"] == "door"])
    kinds, totals = Counter(event["type"] for event in events), table(tmp_path / "t.csv")
    for column, kind in {"in": "in", "out": "out", "entered": "enter", "left": "leave"}.items():
        assert sum(int(row[column]) for row in totals) == kinds[kind]
    last = [event for event in events if event["name"] == "all"][-1]
    assert kinds["enter"] - kinds["leave"] == last["counts"]["inside"]
    dwell = sum(event.get("seconds", 0) for event in events)
    assert sum(float(row["dwell_seconds"]) for row in totals) == pytest.approx(dwell, abs=0.1)
    assert {event["key"] for event in webhook.events} == {event["key"] for event in events}
    assert "hunter2" not in track.log + json.dumps(events)


@pytest.mark.slow
@needs_mosquitto
def test_kills_of_workers_and_the_server_change_no_event_at_the_broker(serve, broker, tmp_path):
    server, site = serve(SQUARES, "--workers=2", "--state-dir", tmp_path / "state"), tmp_path / "site.toml"
    text = f'server = "{server.url}"\n{TO_FILE}[receivers.broker]\nmqtt = "{broker.url}"\n'
    text += f"[defaults]\n{LINE}\n{ZONE}\n"
    text += cameras(recording(tmp_path / "a.mp4", 1200), a="detect_rate = 5")
    site.write_text(text + cameras(recording(tmp_path / "b.mp4", 1200, turn=35), b=""))

    def run(*faults):
        broker.messages.clear()
        (tmp_path / "events.jsonl").unlink(missing_ok=True)
        with Track(site) as track:
            for fault in faults:
                count = len(broker.events())
                track.until(lambda count=count: len(broker.events()) > count + 5)
                assert server.status()["handlers"]["tracking"]["streams"] == 2
                fault()
            assert track.wait(PATIENCE) == 0
        written = {event["key"] for event in rows(tmp_path / "events.jsonl")}
        eventually(lambda: {event["key"] for event in broker.events()} == written)
        # A key begins with its session's uid, which differs from run to run.
        events = [event | {"key": event["key"].rpartition("-")[2]} for event in broker.events()]
        counts = sorted(line for line in track.log.splitlines() if line.startswith(("a, ", "b, ")))
        return sorted(events, key=lambda event: event["camera"]), counts

    events, counts = run()
    assert len(events) > 100 and "a, door: 15 in, 15 out" in counts
    assert run(server.kill_worker, lambda: (server.kill(), server.start()), server.kill_worker) == (
        events,
        counts,
    )
