"""What is shown of a URL, in messages, stream IDs and the names of files."""

import random
import string
import uuid

import pytest

from streamproc import SetupError
from streamproc.commands import output_names, shown
from streamproc.media import packets
from tests.media.cameras import Mjpeg, take
from tests.media.clips import numbers, picture

MISTYPED = [
    "admin:hunter2@127.0.0.1:1/gate",
    "admin:hunter2@127.0.0.1",
    "admin;hunter2@127.0.0.1/gate",
    "hunter2@127.0.0.1:1",
    "//admin:hunter2@127.0.0.1:1/gate",
    "rtsp:/admin:hunter2@127.0.0.1:1/gate",
    "rtsp:admin:hunter2@127.0.0.1:1/gate",
    "rtsp//admin:hunter2@127.0.0.1:1/gate",
    "rtsp;//admin:hunter2@127.0.0.1:1/gate",
    r"rtsp:\\admin:hunter2@127.0.0.1:1\gate",
    "rtsp ://admin:hunter2@127.0.0.1:1/gate",
    "rtps://admin:hunter2@127.0.0.1:1/gate",
    "'rtsp://admin:hunter2@127.0.0.1:1/gate'",
    "admin:hunter2@rtsp://127.0.0.1:1/gate",
    "rtsp://admin:hunter2127.0.0.1/gate",
    "rtsp://admin:hunter2#127.0.0.1/gate",
    "rtsp://127.0.0.1@admin:hunter2/gate",
    "rtsp://admin:hunter2/x@127.0.0.1:1/gate",
    "rtsp:/admin:hunter2127.0.0.1/gate",
    "127.0.0.1:1/video?key=hunter2",
    "http:/127.0.0.1:1/user=admin&password=hunter2",
    "127.0.0.1:1/live/hunter2Xq9Zk4",
]


@pytest.mark.parametrize("source", MISTYPED)
def test_a_mistyped_url_is_refused_at_once_without_its_password(source):
    with pytest.raises(
        SetupError, match=r"neither a file nor a URL|is mistyped|Protocol not found"
    ) as caught:
        packets(source, wait=True)
    assert "hunter" not in str(caught.value) + shown(source) + output_names([source])[0]


def test_a_pasted_url_may_have_capitals_in_its_scheme_and_space_around_it(camera):
    source = packets(f" HTTP://{camera(Mjpeg, [picture(3)] * 5).address}/video\n")
    assert numbers(take(source, 1)) == [3]


@pytest.mark.parametrize(
    ("url", "name", "stem"),
    [
        ("rtsp://me:se/c@r#et@host:554/live", "rtsp://host:554/live", "live"),
        ("rtsp://me:sec?ret@host/live", "rtsp://...", "source"),
        ("http://host/video?user=a@b&key=secret", "http://...", "source"),
        (
            "rtsp://host/user=me&password=se/cret&channel=1",
            "rtsp://host/user=me&password=...&channel=1",
            None,
        ),
        ("rtsps://nvr:7441/aB3dEf9hIjKlMnOp?enableSrtp", "rtsps://nvr:7441/...", "nvr"),
        ("rtmp://host/live/a1bc-d3ef-g5hi-j7kl", "rtmp://host/live/...", "live"),
        ("http://host/hls/9f8e7d6c5b4a/gate.m3u8", "http://host/hls/.../gate.m3u8", "gate"),
        ("http://host/gate/eyJhbGciOiJIUzI1NiJ9.e30.m3u8", "http://host/gate/...", "gate"),
        ("http://host/key/opensesame/gate.ts", "http://host/key/.../gate.ts", "gate"),
        ("http://host/token=abc/gate.ts", "http://host/token=.../gate.ts", "gate"),
        ("http://host/gate.ts;jsessionid=abc", "http://host/gate.ts;jsessionid=...", None),
        ("rtsp://[::1]:554/gate", "rtsp://[::1]:554/gate", "gate"),
    ],
)
def test_a_url_is_named_without_its_secrets(url, name, stem):
    assert shown(url) == name
    assert stem is None or output_names([url]) == [stem]


@pytest.mark.parametrize(
    "path",
    [
        "Streaming/Channels/101",
        "h264Preview_01_main",
        "axis-media/media.amp",
        "cgi-bin/mjpg/snapshot.cgi",
        "frontDoorCam1/ch0_0.h264",
        "clips/PETS09-S2L1.avi",
        "2024-01-15T10:00:00/ch01_20240115100000.mp4",
        "Eingangst%C3%BCr",
    ],
)
def test_an_ordinary_path_is_kept(path):
    assert shown(f"rtsp://host/{path}") == f"rtsp://host/{path}"


@pytest.mark.parametrize("letters", [string.ascii_letters, string.ascii_lowercase, "ABCDEF"])
def test_random_tokens_are_left_out(letters):
    dice = random.Random(0)
    tokens = ["".join(dice.choices(letters + string.digits, k=dice.randint(16, 40))) for _ in range(200)]
    tokens += [str(uuid.UUID(int=dice.getrandbits(128))) for _ in range(200)]
    assert {shown(f"rtsp://host/{token}") for token in tokens} == {"rtsp://host/..."}


def test_a_file_keeps_its_name_however_like_a_url_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "12:30@gate.mp4").touch()
    for name in "12:30@gate.mp4", "gone@2x.png", "/gone/aB3dEf9hIjKlMnOp.mp4":
        assert shown(name) == name
