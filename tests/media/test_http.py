"""What a URL turns out to be: a recording, a camera, a playlist or a camera's latest picture."""

import base64
import hashlib
import http.server
import itertools
import re
import struct
import time
from types import SimpleNamespace

import av
import numpy as np
import pytest

from streamproc import SetupError
from streamproc.media import packets, video
from streamproc.media._input import address, liveness, snapshots
from tests.media.cameras import take, web
from tests.media.clips import image_file, numbers, picture, remux, write

THIRTY = list(range(30))
#: Each has a suffix, an encoder and the muxer's options.
CONTAINERS = {
    "mp4": ("mp4", "b-frames", {}),
    "fragmented mp4": ("mp4", "b-frames", {"movflags": "empty_moov+frag_every_frame"}),
    "mp4 with a first fragment": ("mp4", "b-frames", {"movflags": "frag_keyframe"}),
    "a browser's webm": ("webm", "libvpx", {"live": "1"}),
    "mkv": ("mkv", "b-frames", {}),
    "ts": ("ts", "b-frames", {}),
    "flv": ("flv", "b-frames", {"flvflags": "no_duration_filesize"}),
    "h264": ("h264", "b-frames", {}),
}


def recording(folder, container, count=30):
    suffix, kind, options = CONTAINERS[container]
    images = [picture(number) for number in range(count)]
    return write(
        folder / f"a.{suffix}",
        kind,
        images,
        prepare=lambda stream: stream.container.container_options.update(options),
    )


def over(seconds, data):
    """The data in pieces, as a camera or a slow link gives it."""
    began, size = time.monotonic(), len(data) // 50 + 1
    for at in range(0, len(data), size):
        time.sleep(max(began + seconds * at / len(data) - time.monotonic(), 0))
        yield data[at : at + size]


@pytest.mark.parametrize("framing", ["ranges", "length", "chunks", "close"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_recording_is_read_once(camera, tmp_path, caplog, container, framing):
    data = recording(tmp_path, container).read_bytes()
    source = packets(f"http://{camera(web(lambda _: data, framing)).address}/clip", wait=True)
    assert source.mode == "lossless"
    assert numbers(itertools.islice(source, 40)) == THIRTY and not caplog.text


def test_so_is_one_at_a_file_url(tmp_path):
    source = packets(recording(tmp_path, "a browser's webm").as_uri())
    assert (source.mode, numbers(source)) == ("lossless", THIRTY)


def test_an_mp4_whose_index_comes_last_needs_no_ranges(camera, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 128, 128, 3), np.uint8)
    path = write(tmp_path / "a.mp4", images=noise)
    host = camera(lambda *args: http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path))
    assert list(packets(f"http://{host.address}/a.mp4")) == list(packets(path))


def test_a_download_that_breaks_is_an_error_after_what_came(camera, tmp_path):
    data, frames = recording(tmp_path, "ts").read_bytes(), []
    with pytest.raises(SetupError, match="to its end"):
        frames += packets(f"http://{camera(web(lambda _: data[: len(data) // 2], len(data))).address}/a.ts")
    assert 5 < len(frames) < 20


@pytest.mark.parametrize("container", ["mp4 with a first fragment", "flv"])
def test_one_with_no_length_that_ends_inside_a_packet_says_so(camera, tmp_path, caplog, container):
    path = recording(tmp_path, container)
    with av.open(str(path)) as whole:
        keyframe = [packet for packet in whole.demux() if packet.is_keyframe][2]
    data = path.read_bytes()[: keyframe.pos + keyframe.size // 2]
    assert numbers(packets(f"http://{camera(web(lambda _: data, 'chunks')).address}/a"))[:20] == THIRTY[:20]
    assert "is cut off: it ends in the middle of a packet" in caplog.text


def test_a_recording_that_is_down_at_the_start_is_read_whole_and_once(camera, tmp_path):
    answers = iter([503, recording(tmp_path, "ts", 10).read_bytes()])
    source = packets(f"http://{camera(web(lambda _: next(answers))).address}/a.ts", wait=True)
    assert numbers(source) == THIRTY[:10]


@pytest.mark.parametrize(
    ("container", "framing"),
    [("fragmented mp4", "chunks"), ("a browser's webm", "close"), ("ts", 999_999_999), ("flv", "close")],
)
def test_a_stream_that_only_its_pace_marks_as_live_is_reconnected(
    camera, tmp_path, monkeypatch, container, framing
):
    monkeypatch.setattr(liveness.PaceMeter, "is_live", lambda *_, **__: True)
    (tmp_path / "b").mkdir()
    later = write(
        tmp_path / f"b/a.{CONTAINERS[container][0]}",
        "libvpx" if "webm" in container else "camera",
        [picture(50)] * 5,
        prepare=lambda stream: stream.container.container_options.update(CONTAINERS[container][2]),
    )
    answers = iter([recording(tmp_path, container).read_bytes(), 503, later.read_bytes()])
    source = packets(f"http://{camera(web(lambda _: next(answers, 503), framing)).address}/live")
    assert (source.mode, source.length, source.start_time) == ("live", None, None)
    frames = take(source, 31)
    assert numbers(frames)[:28] == THIRTY[:28] and numbers(frames)[-1] == 50
    assert all(np.diff([frame["time"] for frame in frames]) > 0) and "wall_time" in frames[0]


def an_hour_on(folder):
    """A fragmented MP4 from a camera that has been running for an hour."""
    data = recording(folder, "fragmented mp4").read_bytes()
    later = 3600 * int.from_bytes(data[data.index(b"mdhd") + 16 :][:4])
    return re.sub(
        b"(?<=tfdt\1\0\0\0).{8}", lambda at: (int.from_bytes(at[0]) + later).to_bytes(8), data, flags=re.S
    )


def unfinished_avi(folder):
    """As FFmpeg writes one to a pipe, with 2**30 for its count of frames."""
    data = bytearray(write(folder / "a.avi", "mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 2**30)
    return bytes(data[:4] + b"\xff" * 4 + data[8 : data.index(b"idx1")])


@pytest.mark.parametrize("make", [an_hour_on, unfinished_avi])
def test_a_header_that_only_seems_to_state_a_duration_leaves_it_to_the_pace(
    camera, tmp_path, monkeypatch, caplog, make
):
    data = make(tmp_path)
    url = f"http://{camera(web(lambda _: data, 'chunks')).address}/a"
    source = packets(url)
    assert (source.mode, source.length, numbers(source), caplog.text) == ("lossless", 30, THIRTY, "")
    monkeypatch.setattr(liveness.PaceMeter, "is_live", lambda *_, **__: True)
    source = packets(url)
    assert (source.mode, numbers(take(source, 2))) == ("live", [0, 1])


@pytest.mark.slow
def test_a_download_too_slow_to_be_known_for_one_is_not_read_again(camera, tmp_path, caplog):
    data = recording(tmp_path, "ts", 50).read_bytes()
    visits = iter([over(5, data), data])
    source = packets(f"http://{camera(web(lambda _: next(visits), 'chunks')).address}/a.ts")
    assert numbers(itertools.islice(source, 60)) == list(range(50)) and not caplog.text


def judge(monkeypatch, arrival_of, length=600, stated=0.0):
    """The verdict on so many seconds of video, and when it falls. `arrival_of` maps timestamps to times."""
    now = 0
    monkeypatch.setattr(liveness, "time", SimpleNamespace(monotonic=lambda: now))
    track = SimpleNamespace(untimed=False, fps=25, timestamp=lambda packet: packet.seconds)
    meter = liveness.PaceMeter(track, stated)
    for seconds in np.arange(25 * length) / 25:
        now = max(arrival_of(seconds), 0)
        meter.add(SimpleNamespace(seconds=seconds, size=10_000))
        if (live := meter.is_live()) is not None:
            return live, now
    return meter.is_live(ended=True), now


@pytest.mark.parametrize(
    ("arrival_of", "options", "live", "within"),
    [
        pytest.param(lambda t: t - 1, {}, True, 2.5, id="a camera"),
        pytest.param(lambda t: t - 1, {"stated": 1}, True, 2.5, id="with its first fragments as a duration"),
        pytest.param(lambda t: t - 1, {"length": 2}, True, 2.5, id="that breaks at once"),
        pytest.param(lambda t: t // 2 * 2 - 2, {"stated": 2}, True, 4.5, id="in long fragments"),
        pytest.param(lambda t: t - 10, {}, True, 2.5, id="behind a relay's buffer"),
        pytest.param(lambda t: max(t / 5, t - 10), {}, True, 4.5, id="whose buffer comes slowly"),
        pytest.param(lambda t: t / 100, {}, False, 0.5, id="a download"),
        pytest.param(lambda t: t / 100, {"length": 1}, False, 0.5, id="a short one"),
        pytest.param(lambda t: t / 3, {}, False, 11, id="a slow one"),
        pytest.param(lambda t: t / 3, {"length": 8}, False, 3, id="a slow and short one"),
        pytest.param(lambda t: t / 100 + (t > 1), {}, False, 2, id="one that pauses"),
        pytest.param(lambda t: t, {"length": 8, "stated": 8}, False, 8, id="one that states its duration"),
    ],
)
def test_the_pace_tells_a_camera_from_a_download(monkeypatch, arrival_of, options, live, within):
    verdict, when = judge(monkeypatch, arrival_of, **options)
    assert verdict is live and when <= within


class Playlist:
    """HLS of six segments, each of ten pictures. `states` gives each request's count of them, or a status."""

    def __init__(self, folder, states):
        whole = write(folder / "whole.ts", images=[picture(number) for number in range(60)])
        self.segments = [
            remux(
                whole, folder / "part.ts", lambda all_packets, at=at: all_packets[at : at + 10]
            ).read_bytes()
            for at in range(0, 60, 10)
        ]
        self.states = list(states)

    def __call__(self, request):
        if request.path.endswith(".ts"):
            return self.segments[int(request.path[1])]
        count = self.states.pop(0) if len(self.states) > 1 else self.states[0]
        if count > 100:
            return count
        entries = "".join(f"#EXTINF:0.4,\n{number}.ts\n" for number in range(count))
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}{'#EXT-X-ENDLIST' * (count == 6)}\n".encode()


def test_a_closed_playlist_is_a_recording(camera, tmp_path):
    source = packets(f"http://{camera(web(Playlist(tmp_path, [6]))).address}/a.m3u8")
    assert (source.mode, numbers(source)) == ("lossless", list(range(60)))


@pytest.mark.parametrize("states", [[3, 6], [3, 503, 503, 4, 6]], ids=["steady", "with an outage"])
def test_a_live_playlist_gives_each_picture_once_at_an_even_pace_until_it_is_closed(camera, tmp_path, states):
    source = packets(f"http://{camera(web(Playlist(tmp_path, states))).address}/a.m3u8")
    assert source.mode == "live"
    frames, given_at = zip(*((frame, time.time()) for frame in itertools.islice(source, 70)), strict=True)
    assert numbers(frames) == list(range(60))
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(0.04)
    due = np.array([frame["wall_time"] for frame in frames])
    assert np.median(np.diff(due)) > 0.03 and all(given_at >= due - 0.02)


def test_a_playlist_that_stands_still_is_not_played_again(camera, tmp_path, monkeypatch):
    monkeypatch.setitem(address._HLS_OPTIONS, "m3u8_hold_counters", "2")
    frames = []
    with pytest.raises(SetupError, match="gave up after 1 s"):
        frames += packets(f"http://{camera(web(Playlist(tmp_path, [3]))).address}/a.m3u8", reconnect_for=1)
    assert numbers(frames) == THIRTY


def latest_picture(kind="JPEG", repeats=1):
    requests = itertools.count()
    return lambda _: image_file(picture(next(requests) // repeats), kind)


@pytest.mark.parametrize("read", [video, packets])
@pytest.mark.parametrize(
    ("path", "kind", "framing"),
    [
        ("cgi-bin/image.cgi?channel=1", "JPEG", "close"),
        ("a.jpg", "JPEG", "chunks"),
        ("a.png", "PNG", "length"),
    ],
)
def test_a_snapshot_url_is_polled(camera, caplog, read, path, kind, framing):
    source = read(f"http://{camera(web(latest_picture(kind), framing)).address}/{path}", fps=20)
    assert (source.mode, source.fps, source.length) == ("live", 20, None)
    frames = take(source, 6)
    assert list(np.diff(numbers(frames))) == [1] * 5 and not caplog.text
    assert frames[-1]["time"] > 0.1 and "wall_time" in frames[0]


def test_an_image_s_url_is_a_camera_if_it_changes_and_else_a_file(camera, monkeypatch):
    monkeypatch.setattr(snapshots, "_WATCH_SECONDS", 0)
    changing = video(f"http://{camera(web(latest_picture(repeats=4))).address}/latest.jpg")
    assert (changing.mode, changing.fps, numbers(take(changing, 2))) == ("live", 5, [0, 1])
    still = video(f"http://{camera(web(lambda _: image_file(picture(7)))).address}/photo.jpg")
    assert (still.mode, list(still)) == ("lossless", [{"image": image_file(picture(7)), "time": 0}])


@pytest.mark.parametrize(("seconds", "seen"), [(60, [0, 1, 2, 3]), (0, [0, 0, 0, 1])])
def test_a_snapshot_that_has_not_changed_is_repeated_only_now_and_then(camera, monkeypatch, seconds, seen):
    monkeypatch.setattr(snapshots, "_REPEAT_SECONDS", seconds)
    assert (
        numbers(take(video(f"http://{camera(web(latest_picture(repeats=4))).address}/a", fps=100), 4)) == seen
    )


@pytest.mark.parametrize("failure", [500, b"", b"<html>Busy</html>"])
def test_polling_waits_for_a_camera_and_goes_on_after_a_failure(camera, caplog, failure):
    answers = iter(
        [503, *(image_file(picture(number)) for number in (0, 0, 1)), failure, *[image_file(picture(2))] * 2]
    )
    source = video(f"http://{camera(web(lambda _: next(answers, 503))).address}/a.jpg", fps=100, wait=True)
    assert numbers(take(source, 3)) == [0, 1, 2] and "reconnecting" in caplog.text


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_a_snapshot_url_may_need_a_login(camera, scheme):
    def md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    def guarded(request):
        request.challenge, given = (
            f'{scheme} realm="cam", nonce="1"',
            request.headers.get("Authorization", ""),
        )
        digest = md5(f"{md5('me:cam:p@ss/w')}:1:{md5(f'GET:{request.path}')}")
        right = f'response="{digest}"' if scheme == "Digest" else base64.b64encode(b"me:p@ss/w").decode()
        return pictures(request) if right in given else 401

    pictures, host = latest_picture(), camera(web(guarded)).address
    assert list(np.diff(numbers(take(video(f"http://me:p%40ss%2Fw@{host}/snap.jpg", fps=100), 3)))) == [1, 1]
    with pytest.raises(SetupError, match="401"):
        video(f"http://me:wrong@{host}/snap.jpg", wait=True)
