"""What is shown of a URL, in messages, stream IDs and the names of files."""

import contextlib
import re

import pytest

from streamproc import SetupError
from streamproc._cli import main
from streamproc.commands import output_names, shown
from streamproc.media import packets
from tests.media.cameras import Mjpeg, Rtsp, rtp, take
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
    with pytest.raises(SetupError, match=r"neither a file nor a URL|Protocol not found") as caught:
        packets(source, wait=True)
    assert "hunter" not in str(caught.value) + shown(source) + output_names([source])[0]


def test_a_pasted_url_may_have_capitals_in_its_scheme_and_space_around_it(camera):
    source = packets(f" HTTP://{camera(Mjpeg, [picture(3)] * 5).address}/video\n")
    assert numbers(take(source, 1)) == [3]


@pytest.mark.parametrize(
    ("url", "name", "stem"),
    [
        ("rtsp://me:p@ss@host:554/live?key=secret", "rtsp://host:554/live", "live"),
        ("rtsp://[::1]:554/cam2/", "rtsp://[::1]:554/cam2", "cam2"),
        ("rtsp://host/Streaming/Channels/101", "rtsp://host/.../101", "101"),
        ("http://host/hunter2/gate.m3u8", "http://host/.../gate.m3u8", "gate"),
        ("https://host/2024/episode-12.mp3", "https://host/.../episode-12.mp3", "episode-12"),
        ("rtsp://host/front_door", "rtsp://host/front_door", "front_door"),
        ("http://host:8080?key=secret", "http://host:8080/", "host"),
        ("rtsp://me:secret@host/hunter2?a=b#name=front%20door", "front door", "front door"),
        ("file:///clips/PETS09-S2L1.avi", "file:///clips/PETS09-S2L1.avi", "PETS09-S2L1"),
    ],
)
def test_a_url_is_named_by_its_host_and_a_plain_last_part(url, name, stem):
    assert (shown(url), output_names([url])) == (name, [stem])


@pytest.mark.parametrize("secret", ["opensesame", "abcd-efgh-ijkl", "s3cr3t", "aBcDeF", "493817", "mykey"])
@pytest.mark.parametrize(
    "form",
    [
        "rtsp://host/{}",
        "rtsp://host/{}/stream",
        "http://host/live/{}.m3u8",
        "http://host/gate.{}",
        "http://host/gate.ts;jsessionid={}",
        "rtsp://host/user=me&password=a/{}",
        "rtsp://host/user=me&password=a@{}",
        "http://host/video?password=a@{}/gate",
        "rtsp://me:{}?a@host/live",
        "localhost/{}",
    ],
)
def test_a_secret_is_left_out_wherever_it_is(form, secret):
    url = form.format(secret)
    assert secret[-4:] not in shown(url) + output_names([url])[0]


def test_hidden_paths_get_names_that_differ_and_outlast_a_change_of_login():
    [first], [second], [again] = (
        output_names([f"http://{login}@host/a1b2c3d4e{number}.mp3?key={login}"])
        for login, number in [("me:old", 1), ("me:old", 2), ("me:new", 1)]
    )
    assert re.fullmatch("host-[0-9a-f]{8}", first) and first == again != second
    assert shown("http://host/a1b2c3d4e1.mp3") == f"http://host/...{first[-8:]}"


def test_the_name_that_a_user_gives_is_not_sent_to_the_camera(camera, clip):
    asked = []

    class Listening(Rtsp):
        def handle(self):
            asked.append(self.rfile.peek().split()[1])
            super().handle()

    url = f"rtsp://{camera(Listening, rtp(clip('camera', 'ts'))).address}/entrance"
    source = packets(url + "#name=door")
    assert (source.name, numbers(take(source, 1)), asked[0]) == ("door", [0], url.encode())


@pytest.mark.parametrize("arguments", [["track", "a.mp4", "--out", "out"], []])
def test_a_url_in_the_wrong_place_on_the_command_line_is_not_repeated(capsys, arguments):
    with contextlib.suppress(SystemExit):
        main([*arguments, "rtsp://admin:hunter2@host/gate"])
    said = capsys.readouterr().err
    assert "--help" in said and "hunter2" not in said


def test_a_file_keeps_its_name_however_like_a_url_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "12:30@gate.mp4").touch()
    for name in "12:30@gate.mp4", "gone@2x.png", "/gone/aB3dEf9hIjKlMnOp.mp4":
        assert shown(name) == name
