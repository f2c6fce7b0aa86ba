"""Sources on a network, and webcams."""

import http.server
import itertools
import math
import sys
import threading
import time

import av
import numpy as np
import pytest

from streamproc import SetupError
from streamproc.media import _video, packets, video
from streamproc.media._input import address, camera_clock, demuxer, packet_queue
from tests.media.cameras import Mjpeg, Rtsp, rtp, take
from tests.media.clips import numbers, picture, write

FIVE = [picture(number) for number in range(5)]
both = pytest.mark.parametrize("read", [video, packets])


def test_an_http_camera_is_live_and_reconnects(camera):
    start = time.time()
    source = video(f"http://{camera(Mjpeg, FIVE[:3], FIVE[3:]).address}/video")
    assert (source.mode, source.length) == ("live", None)
    frames = take(source, 5)
    assert numbers(frames) == [0, 1, 2, 3, 4]
    assert all(np.diff([frame["time"] for frame in frames]) > 0)
    assert all(start <= frame["wall_time"] <= time.time() for frame in frames)


def test_a_camera_whose_sound_outlasts_its_pictures_counts_as_broken(camera, clip, monkeypatch):
    class Hung(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with av.open(str(clip("camera", "ts"))) as source, av.open(self.wfile, "w", "mpegts") as sent:
                track, sound = sent.add_stream_from_template(source.streams[0]), sent.add_stream("mp2", 48000)
                for packet in (each for each in source.demux() if each.size):
                    packet.stream = track
                    sent.mux(packet)
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 2 * 3 * 48000), "i2"), "s16", "stereo")
                silence.rate, silence.pts = 48000, 2 * 48000
                sent.mux(sound.encode(silence))

    monkeypatch.setattr(demuxer, "NO_PICTURE_SECONDS", 0)
    with pytest.raises(SetupError, match="has stopped sending pictures"):
        list(packets(f"http://{camera(Hung).address}/live", reconnect_for=0))


@both
def test_an_rtsp_camera_may_come_back_in_mid_group_and_at_another_size(camera, clip, tmp_path, read):
    small = write(tmp_path / "small.ts", images=[picture(number, (96, 64)) for number in range(20)])
    source = read(f"rtsp://{camera(Rtsp, rtp(clip('camera', 'ts')), rtp(small, start=4)).address}/live")
    assert source.mode == "live"
    frames = take(source, 40)
    assert numbers(frames) == [*range(30), *range(10, 20)]
    assert all(("packets" in frame) == (read is packets) and "wall_time" in frame for frame in frames)
    steps = np.diff([frame["time"] for frame in frames])
    assert np.delete(steps, 29) == pytest.approx(0.04) and steps[29] > 0


@both
@pytest.mark.parametrize("kind", ["camera", "b-frames"])
@pytest.mark.parametrize("leap", [5, -5, 3 * 3600])
def test_time_goes_on_evenly_when_a_camera_s_timestamps_leap(camera, clip, read, kind, leap):
    frames = take(read(f"rtsp://{camera(Rtsp, rtp(clip(kind, 'ts'), leap=(14, leap))).address}/live"), 28)
    assert numbers(frames) == list(range(28))
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(
        0.04, abs=0.125 * (kind != "camera") + 1e-6
    )


@pytest.mark.parametrize("step", [0.3, -0.3, 13 * 3600])
def test_the_wall_clock_in_a_camera_s_reports_is_ignored(camera, clip, step):
    class WithSound(Rtsp):
        sdp = Rtsp.sdp + b"m=audio 0 RTP/AVP 0\r\n"

    frames = take(
        packets(f"rtsp://{camera(WithSound, rtp(clip('camera', 'ts'), clock_step=(14, step))).address}/"), 30
    )
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(0.04)


@pytest.mark.parametrize("kind", ["b-frames", "open"])
def test_an_rtsp_camera_with_b_frames(camera, clip, kind):
    frames = take(packets(f"rtsp://{camera(Rtsp, rtp(clip(kind, 'ts'))).address}/live"), 28)
    assert numbers(frames) == list(range(28))
    assert np.diff([frame["time"] for frame in frames]) == pytest.approx(0.04)


@both
def test_a_slow_reader_gets_the_newest_picture(camera, clip, monkeypatch, read):
    monkeypatch.setattr(packet_queue, "STALE_SECONDS", -1)
    monkeypatch.setattr(camera_clock, "MAX_HOLD_SECONDS", 0)
    host = camera(Rtsp, rtp(clip("camera", "ts")))
    source = read(f"rtsp://{host.address}/live")
    host.turned_away.wait()
    frames = take(source, 1)
    assert numbers(frames) == [29]
    assert read is video or len(frames[0]["packets"]) == 10  # Earlier groups were let go.


@both
@pytest.mark.parametrize(("start", "pictures", "warnings"), [(0, 30, 0), (21, 0, 1)])
def test_a_camera_that_sends_no_keyframe_gets_one_warning(
    camera, clip, monkeypatch, caplog, read, start, pictures, warnings
):
    # The packets come all at once, and are made to look a second apart.
    seconds = itertools.count(1)
    monkeypatch.setattr(camera_clock.CameraClock, "schedule", lambda *_: next(seconds))
    monkeypatch.setattr(_video, "_FIRST_PICTURE_SECONDS", 5)
    source = read(f"rtsp://{camera(Rtsp, rtp(clip('camera', 'ts'), start)).address}/live", reconnect_for=0)
    frames = []
    with pytest.raises(SetupError, match="gave up"):
        frames.extend(source)
    assert (len(frames), caplog.text.count("without a picture that can be decoded")) == (pictures, warnings)


def test_a_camera_that_stays_away_is_an_error_without_its_password(camera, caplog):
    source = video(f"http://me:secret@{camera(Mjpeg, FIVE).address}/video?key=secret", reconnect_for=1)
    with pytest.raises(SetupError, match=r"cannot read http://127.*/video: .*gave up after 1 s") as caught:
        list(source)
    assert "reconnecting" in caplog.text and "secret" not in str(caught.value) + caplog.text


def test_a_camera_that_is_down_is_waited_for_only_when_asked(camera):
    host = camera(Mjpeg)
    with pytest.raises(SetupError, match="cannot read"):
        video(f"http://{host.address}/video")
    source = video(f"http://{host.address}/video", wait=True, reconnect_for=math.inf)
    assert source.mode == "live"
    host.visits += [503, FIVE]
    assert numbers(take(source, 5)) == [0, 1, 2, 3, 4]


def test_a_wrong_password_is_not_waited_for(camera):
    with pytest.raises(SetupError, match="401"):
        video(f"http://{camera(Mjpeg, 401).address}/video", wait=True)


def test_closing_wakes_a_waiting_reader(camera):
    host = camera(Mjpeg)
    source = video(f"http://{host.address}/video", wait=True, reconnect_for=math.inf)
    host.turned_away.clear()
    threading.Thread(target=lambda: (host.turned_away.wait(), source.close())).start()
    assert list(source) == []


def test_a_macs_webcam_is_asked_for_30_frames_a_second_and_may_say_try_again(camera, clip, monkeypatch):
    open_input, opened = address.open_input, []

    class Webcam:
        def __init__(self, target, kind, container_options, timeout):
            opened.append((target, kind, container_options))
            self.file = open_input(str(clip()))
            self.packets = self.file.demux()

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def demux(self):
            yield next(self.packets, None) or threading.Event().wait()
            raise BlockingIOError

    monkeypatch.setattr(address, "open_input", Webcam)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert numbers(take(video(0), 5)) == [0, 1, 2, 3, 4]
    assert opened == [("0", "avfoundation", {"framerate": "30"})]
