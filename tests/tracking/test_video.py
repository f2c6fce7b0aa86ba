import http.server
import io
import itertools
import socketserver
import struct
import threading

import numpy as np
import pytest
from PIL import Image

from streamproc import SetupError
from streamproc.media import video
from tests.tracking.scenes import encode, photo, scene, squares_in, write_video

SCENES = [scene(index) for index in range(5)]


def left_edges(frames):
    return [squares_in(np.asarray(Image.open(io.BytesIO(frame["image"]))))[0][0] for frame in frames]


def test_a_file_gives_jpegs_with_times(tmp_path):
    source = video(write_video(tmp_path / "12:30.mp4", SCENES))
    assert (source.mode, source.length, source.fps) == ("lossless", 5, 25)
    frames = list(source)
    assert left_edges(frames) == [10, 12, 14, 16, 18]
    assert [frame["time"] for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])


def test_a_variable_rate_keeps_each_frames_time(tmp_path):
    path = write_video(tmp_path / "a.mkv", SCENES, milliseconds=[500, 520, 700, 733, 1900])
    assert [frame["time"] for frame in video(path)] == pytest.approx([0, 0.02, 0.2, 0.233, 1.4])


def test_an_avi_with_reordered_frames_has_even_times(tmp_path):
    images = [scene(index) for index in range(20)]
    path = write_video(tmp_path / "a.avi", images, codec="libx264", pixels="yuv420p", crf="20")
    assert np.diff([frame["time"] for frame in video(path)]) == pytest.approx(0.04)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotation_tag_is_applied(tmp_path, turns):
    path = write_video(tmp_path / "a.mp4", [np.rot90(image, -turns) for image in SCENES], rotation=90 * turns)
    np.testing.assert_array_equal([frame["image"] for frame in video(path, quality=None)], SCENES)


def test_a_cut_off_file_gives_what_it_has_and_says_so(tmp_path, caplog):
    path = write_video(tmp_path / "a.avi", [photo(seed) for seed in range(100)], codec="png")
    assert len(list(video(path))) == 100 and not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 40 < len(list(video(path))) < 60 and "a.avi is cut off" in caplog.text


def test_odd_dimensions(tmp_path):
    odd = [image[:119, :157] for image in SCENES]
    frames = video(write_video(tmp_path / "a.mp4", odd), quality=None)
    np.testing.assert_array_equal([frame["image"] for frame in frames], odd)


def test_joined_recordings_may_change_size_and_restart_their_clock(tmp_path):
    options = {"codec": "libx264", "pixels": "yuv420p"}
    parts = [SCENES, [image[::2, ::2] for image in SCENES]]
    joined = b"".join(write_video(tmp_path / "part.ts", part, **options).read_bytes() for part in parts)
    (tmp_path / "a.ts").write_bytes(joined)
    frames = list(video(tmp_path / "a.ts", quality=None))
    assert [frame["image"].shape[1] for frame in frames] == [160] * 5 + [80] * 5
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(0.04)


def test_a_folder_goes_by_number_and_leaves_other_files(tmp_path):
    for name in ["frame10.jpg", "frame9.jpg", "Frame11.PNG", "frame1.jpg", "._frame1.jpg", "notes.txt"]:
        (tmp_path / name).write_text(name)
    frames = list(video(tmp_path, fps=10))
    assert [frame["image"] for frame in frames] == [
        b"frame1.jpg",
        b"frame9.jpg",
        b"frame10.jpg",
        b"Frame11.PNG",
    ]
    assert [frame["time"] for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("gone.mp4", None, "No such file"),
        ("empty.mp4", b"", "Invalid data"),
        ("notes.txt", b"hello there\n" * 500, "no video"),
    ],
)
def test_an_unreadable_file_is_named_at_once(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"{name}.*{reason}"):
        video(tmp_path / name)


def test_an_empty_folder_and_a_missing_webcam(tmp_path):
    with pytest.raises(SetupError, match="holds no images"):
        video(tmp_path)
    with pytest.raises(SetupError, match="cannot read 987"):
        video(987)


@pytest.fixture
def host():
    servers = []

    def start(handler):
        servers.append(server := socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"127.0.0.1:{server.server_address[1]}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def mjpeg_camera(visits):
    """Each visit gets its images and is then cut off. After the last, the camera is out of order."""

    class Camera(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not visits:
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=edge")
            self.end_headers()
            for image in visits.pop(0):
                jpeg = encode(image, "JPEG", quality=95)
                head = b"--edge\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                self.wfile.write(head + jpeg + b"\r\n")

    return Camera


def test_an_http_camera_is_live_and_reconnects(host):
    source = video(f"http://{host(mjpeg_camera([SCENES[:3], SCENES[3:]]))}/video")
    assert (source.mode, source.length) == ("live", None)
    frames = list(itertools.islice(source, 5))
    assert left_edges(frames) == [10, 12, 14, 16, 18]
    assert all(np.diff([frame["time"] for frame in frames]) > 0)
    source.close()
    assert list(source) == []


def test_a_camera_that_stays_away_is_an_error_without_its_password(host):
    source = video(f"http://me:secret@{host(mjpeg_camera([SCENES]))}/video?key=secret", reconnect_for=0.3)
    with pytest.raises(SetupError, match=r"cannot read http://127.*/video: .*gave up after 0.3 s") as caught:
        list(source)
    assert "secret" not in str(caught.value)


def test_a_recording_over_http_is_lossless_and_ends(host, tmp_path):
    write_video(tmp_path / "a.mkv", SCENES)
    address = host(lambda *args: http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path))
    source = video(f"http://{address}/a.mkv")
    assert source.mode == "lossless"
    assert left_edges(source) == [10, 12, 14, 16, 18]


class RtspCamera(socketserver.StreamRequestHandler):
    """Plays 30 frames of H.264 at 25 a second, inside the TCP connection, and hangs up."""

    units = ()

    def handle(self):
        while request := list(itertools.takewhile(bytes.strip, self.rfile)):
            method, body = request[0].split()[0], b""
            head = b"RTSP/1.0 200 OK\r\nSession: 1\r\n" + next(x for x in request if x.startswith(b"CSeq"))
            if method == b"DESCRIBE":
                body = b"v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
            elif method == b"SETUP":
                head += b"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            self.wfile.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            if method == b"PLAY":
                return self.play()

    def play(self):
        ticks = 0
        for number, unit in enumerate(self.units):
            is_picture = unit[0] & 31 in (1, 5)
            packet = struct.pack("!BBHII", 0x80, 96 | is_picture << 7, number, ticks, 1) + unit
            self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)
            ticks += 3600 * is_picture


def test_an_rtsp_camera_is_live_and_reconnects(host, tmp_path):
    path = write_video(tmp_path / "a.h264", [scene(i) for i in range(30)], codec="libx264", pixels="yuv420p")
    units = [unit.rstrip(b"\0") for unit in path.read_bytes().split(b"\0\0\1")[1:]]
    source = video(f"rtsp://{host(type('Camera', (RtspCamera,), {'units': units}))}/live")
    assert source.mode == "live"
    frames = list(itertools.islice(source, 40))
    assert left_edges(frames) == [*range(10, 70, 2), *range(10, 30, 2)]
    steps = np.diff([frame["time"] for frame in frames])
    assert steps[:29] == pytest.approx(0.04) and steps[29] > 0
