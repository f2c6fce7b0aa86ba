import re

import pytest

from streamproc._cli import main
from streamproc_tracking._site.config import read_site
from tests.servers import ROOT

CAMERA = '[cameras.door]\nsource = "rtsp://admin:hunter2@127.0.0.1:1/door"\n'
HOOK = CAMERA + '[receivers.hook]\nwebhook = "http://127.0.0.1:1/hunter2"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manual_s_file_reads_however_it_is_saved(tmp_path, monkeypatch, encoding):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/cameras.md").read_text(), re.DOTALL)[1]
    (tmp_path / "shop.toml").write_text(text, encoding, newline="\r\n")
    monkeypatch.setenv("CAMERA_PASSWORD", "hunter2")
    site = read_site(tmp_path / "shop.toml")
    assert site.cameras["door"].source == "rtsp://admin:hunter2@door.local/stream"
    assert [camera.options["detect_rate"] for camera in site.cameras.values()] == [10, 5]
    assert (site.receivers["log"].file, site.state) == (
        str(tmp_path / "events.jsonl"),
        str(tmp_path / "shop.sqlite"),
    )


def test_places_can_be_added_again_and_again_and_the_last_of_a_name_wins(tmp_path):
    line, moved, zone = [[0, 0], [1, 1]], [[0, 1], [1, 0]], [[0, 0], [1, 0], [1, 1]]
    text = f"[defaults.zones]\nfloor = {zone}\n{CAMERA}[cameras.door.lines]\na = {line}\nb = {line}\n"
    text += CAMERA.replace("door]", "yard]")
    text += f"[[cameras.door.places]]\nb = {zone}\nc = {line}\n[[cameras.door.places]]\nc = {moved}\n"
    (tmp_path / "site.toml").write_text(text)
    door, yard = (camera.options for camera in read_site(tmp_path / "site.toml").cameras.values())
    assert door == {"lines": {"a": line, "c": moved}, "zones": {"floor": zone, "b": zone}}
    assert yard == {"zones": {"floor": zone}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "there are no cameras"),
        (CAMERA + "detect_rate = \n", "is not TOML: Invalid value (at line 3"),
        (CAMERA + CAMERA, "line 3"),
        ((CAMERA + "# caméra").encode("latin-1"), "line 3: this is not UTF-8"),
        (CAMERA.replace("cameras", "camera"), "camera: unknown key; did you mean cameras?"),
        (CAMERA.replace("[cameras.door]", "[[cameras]]"), "cameras: Expected table, got array"),
        (CAMERA.replace("source", "url"), "cameras.door: a camera is a table [cameras.door] with source"),
        (CAMERA.replace("rtsp://", ""), "cameras.door.source: this is neither a URL"),
        (CAMERA.replace("admin", "${NOBODY_S}"), "cameras.door.source: the variable NOBODY_S is not set"),
        (CAMERA + "start_time = '01/02/2027'", "cameras.door.start_time: the start time '01/02/2027' is not"),
        ("totals = 't.csv'\ninterval = '7m'\n" + CAMERA, "interval: the interval '7m' must divide"),
        ("interval = '1h'\n" + CAMERA, "interval: this has no meaning without totals"),
        (CAMERA + "mode = 'fast'", "cameras.door.mode: "),
        (CAMERA + "detect_rat = 5", "cameras.door: unknown option 'detect_rat'; did you mean 'detect_rate'?"),
        (CAMERA + "keep_lost = 2027-01-01", "cameras.door: "),
        (CAMERA.replace("door]", '"back door"]') + "lines.a = [[1, 2]]", "cameras.\"back door\": line 'a'"),
        (CAMERA + "places.a = [[1, 2], [3, 4]]", "cameras.door.places: write [[cameras.door.places]]"),
        (CAMERA + "[[cameras.door.places]]\na = [[1, 2]]", "cameras.door: line 'a' has 1 points"),
        (CAMERA + "[defaults]\nclasses = ['rad']", "defaults: there is no class 'rad'"),
        (CAMERA + "[receivers.a]\nbacklog = 5", "receivers.a: give exactly one of"),
        (CAMERA + "[receivers.a]\nmqtt = 'site:hunter2@127.0.0.1'", "receivers.a.mqtt: this is not a URL"),
        (CAMERA + "[receivers.a]\nmqtt = 'mqtt://a:hunter2/x@127.0.0.1'", "write / ? # as"),
        (CAMERA + "[receivers.a]\nmqtt = 'mqtt://127.0.0.1:1'\ntopic = 'a/#'", "receivers.a.topic: "),
        (HOOK + "topic = 'a'", "receivers.hook.topic: this has no meaning with webhook"),
        (HOOK + "backlog = 0", "receivers.hook.backlog: Expected int >= 1"),
        (HOOK + "ca_cert = 'gone.pem'", "receivers.hook.ca_cert: No such file"),
        (HOOK + 'headers.Authorization = "hunter2\\n"', "receivers.hook.headers.Authorization: "),
    ],
)
def test_a_mistake_names_its_place_and_no_password(track, tmp_path, text, words):
    (path := tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    status, printed = track("--config", path)
    (line,) = printed.err.splitlines()
    assert status == 1 and str(path) in line and words in line and "hunter2" not in line


@pytest.mark.parametrize("flag", ["a.mp4", "--classes=car", "--frames=3", "--totals=t.csv"])
def test_what_a_site_would_ignore_is_refused(flag, capsys):
    assert main(["track", "--config=site.toml", flag]) == 1 and "--config" in capsys.readouterr().err
