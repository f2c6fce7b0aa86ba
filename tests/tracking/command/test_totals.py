"""Totals for each interval, as CSV."""

import csv
import json
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime

import av
import pytest

from streamproc import SetupError
from streamproc_tracking._runner.store import CountStore
from streamproc_tracking._runner.tally import SourceTally
from streamproc_tracking._runner.totals import interval_at
from tests.servers import PATIENCE, eventually
from tests.tracking.peers import rows, table
from tests.tracking.scenes import scene

ZONE, LINE = "0,0,300,0,300,300,0,300", "400,0,400,300"


@pytest.fixture
def in_zone(monkeypatch):
    def change(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield change
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def boxes(tmp_path):
    """Of 50 s, one is in the zone from 5 to 25, one from 15 on, and one crosses the line at 32."""
    lines = []
    for n in range(251):
        lefts = [50] * (25 <= n <= 125) + [200] * (n >= 75) + [380 + 10 * (n - 160)] * (155 <= n < 170)
        lines += [f"{n + 1},-1,{left},100,40,100,0.9\n" for left in lefts]
    (path := tmp_path / "shop.txt").write_text("".join(lines))
    return "--detections", path, "--fps=5", f"--totals={tmp_path}/totals.csv"


def test_each_interval_has_its_counts_occupancy_and_dwell(track, boxes, tmp_path, in_zone):
    in_zone("IST-5:30")
    for _ in range(2):
        flags = (
            f"--zone=till={ZONE}",
            f"--line=door={LINE}",
            "--interval=20s",
            "--start-time=2027-01-15T02:30Z",
        )
        status, printed = track(*boxes, *flags)
    assert status == 0 and "till: 0 inside, 2 entered" in printed.err
    # The first stay lasts a frame longer, since the tracker shows a track through a blink.
    start, middle, end, after = (f"2027-01-15 08:{each}" for each in ("00:00", "00:20", "00:40", "01:00"))
    with (tmp_path / "totals.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1:] == [
            f"{start},{middle},5.5,shop,door,,0,0,0,0,0,0,0,0,,20".split(","),
            f"{start},{middle},5.5,shop,till,red,0,0,2,0,2,2,1,0,,20".split(","),
            f"{middle},{end},5.5,shop,door,red,1,0,0,0,0,0,0,0,,20".split(","),
            f"{middle},{end},5.5,shop,till,red,0,0,0,1,1,2,1.26,20.2,20.2,20".split(","),
            f"{end},{after},5.5,shop,door,,0,0,0,0,0,0,0,0,,10".split(","),
            f"{end},{after},5.5,shop,till,red,0,0,0,1,0,1,1,35,35,10".split(","),
        ]
    last = json.loads(printed.out.splitlines()[-1])
    assert (last["frame"], last["time"], last["tracks"]) == (251, 50, [])
    assert last["events"][0]["wall_time"] == datetime.fromisoformat("2027-01-15T02:30:50Z").timestamp()


def test_names_stay_text_in_a_spreadsheet(track, boxes, tmp_path):
    changed = ["=1+1", "+x", "-x", "@x", "\tx", "007", "1-2", "TRUE", "Mar 1", "'x"]
    kept = ['Tür "2", Ost;=1', "入口", "market"]
    assert (
        track(*boxes, "--start-time=2027-01-15", *(f"--line={name}={LINE}" for name in changed + kept))[0]
        == 0
    )
    assert (tmp_path / "totals.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert {row["place"] for row in table(tmp_path / "totals.csv")} == {*kept, *(f"'{x}" for x in changed)}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "does not say when it was recorded"),
        (["--start-time=1799999999"], "is not like 2027-01-15T08:00:00"),
        (["--start-time=2027-01-15"] * 2, "once for each of the 1 sources"),
        (["--start-time=2027-01-15", "--interval=90m"], "must divide an hour"),
        (["--start-time=2027-01-15", "--totals=."], "not an ordinary file"),
    ],
)
def test_what_would_give_wrong_totals_is_refused(track, boxes, tmp_path, flags, words):
    status, printed = track(*boxes, f"--line=door={LINE}", *flags)
    assert status == 1 and words in printed.err and not (tmp_path / "totals.csv").exists()


def test_a_recording_s_own_start_time_dates_its_events_and_it_still_replaces_its_files(track, tmp_path):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        container.metadata["creation_time"] = "2026-05-01T10:00:00Z"
        stream = container.add_stream("libx264", 25, width=160, height=120)
        for index in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(index), format="rgb24")))
        container.mux(stream.encode(None))
    for _ in range(2):
        assert track(path, "--line=door=60,0,60,60", "--out", tmp_path / "out")[0] == 0
    (written,) = (tmp_path / "out").iterdir()
    (event,) = [event for row in rows(written) for event in row["events"]]
    began = datetime.fromisoformat("2026-05-01T10:00:00Z").timestamp()
    assert event["time"] == pytest.approx(0.9, abs=0.1) and event["wall_time"] == began + event["time"]
    (site := tmp_path / "site.toml").write_text(
        '[cameras.a]\nsource = "a.mp4"\nlines.door = [[60, 0], [60, 60]]\n'
    )
    assert json.loads(track("--config", site)[1].out)["time"] == pytest.approx(event["wall_time"], abs=0.01)
    site.write_text(site.read_text() + "start_time = 2026-05-01T12:00:00+01:00")
    assert json.loads(track("--config", site)[1].out)["time"] == pytest.approx(began + 3600.9, abs=0.1)


@pytest.mark.parametrize(("day", "hours"), [("2027-03-28", 23), ("2027-10-31", 25)])
@pytest.mark.parametrize("seconds", [900, 3600, 7200, 86400])
def test_intervals_tile_a_day_on_which_the_clocks_change(in_zone, day, hours, seconds):
    in_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    midnight = int(datetime.fromisoformat(day).timestamp())
    intervals = sorted({interval_at(midnight + 300 * n, seconds) for n in range(12 * hours)})
    assert [start for start, _ in intervals] == [midnight, *(end for _, end in intervals[:-1])]
    assert intervals[-1][1] == midnight + 3600 * hours


def test_the_hour_that_comes_twice_has_two_rows(track, boxes, tmp_path, in_zone):
    in_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    assert track(*boxes, f"--line=door={LINE}", "--start-time=2027-10-31T00:59:30Z")[0] == 0
    hours = [(x["start"][11:], x["end"][11:], x["utc_offset_hours"]) for x in table(tmp_path / "totals.csv")]
    assert hours == [("02:00:00", "03:00:00", "2"), ("02:00:00", "03:00:00", "1")]


def test_a_camera_s_totals_are_exact_through_kills_of_track(server, camera, tmp_path):
    camera.up.set()
    command = [
        sys.executable,
        "-m",
        "streamproc",
        "track",
        camera.url,
        "--server",
        server.url,
        "--out",
        tmp_path,
    ]
    command += [
        "--line=door=60,0,60,60",
        "--zone=all=0,0,1,0,1,1,0,1",
        f"--totals={tmp_path}/t.csv",
        "--interval=1s",
    ]

    def last_counts():
        files = sorted(tmp_path.glob("*.jsonl"), key=lambda path: len(path.name))
        return [{"door": {"in": 0}}, *(row["counts"] for path in files for row in rows(path))][-1]

    for end in subprocess.Popen.kill, subprocess.Popen.terminate:
        count = last_counts()["door"]["in"]
        with subprocess.Popen(command) as process:
            try:
                eventually(lambda count=count: last_counts()["door"]["in"] > count + 1)
            finally:
                end(process)
                process.wait(PATIENCE)
    totals, counts = Counter(), last_counts()
    for row in table(tmp_path / "t.csv"):
        totals.update({name: int(row[name]) for name in ("in", "out", "entered", "left")})
    entered = counts["all"]["entered"]
    assert counts["all"]["inside"] == 0 and counts["door"]["in"] > 1
    assert totals == Counter(counts["door"] | {"entered": entered, "left": entered})


def test_events_wait_in_memory_while_the_store_fails(tmp_path, monkeypatch):
    store, said = CountStore(tmp_path / "t.sqlite", 3600), []
    tally = SourceTally("gate", store, True, said.append)

    def cross(number):
        event = {
            "key": f"u-{number}",
            "name": "door",
            "type": "in",
            "id": number,
            "label": "red",
            "wall_time": 1.8e9,
        }
        tally.take({"tracks": [], "events": [event], "counts": {"door": {"in": number}}})

    def full(_):
        raise SetupError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(store, "_queue", full)
        cross(1)
        cross(2)
    tally.commit()
    assert len(said) == 1 and [row["in"] for *_, row in store.totals()] == [2] and not tally.problem
