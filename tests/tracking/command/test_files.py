"""What `track` sends for a file, and what it says and draws."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest

from streamproc import BadFrame, Outcome
from streamproc.commands import output_names, shown
from streamproc.media import packets
from streamproc_tracking._render.video import VideoRenderer
from streamproc_tracking._runner.report import RunReport
from tests.servers import Server
from tests.tracking.scenes import SQUARES, scene, write_video

H264 = {"codec": "libx264", "pixels": "yuv420p", "crf": "15"}


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "gate.mp4", [scene(index) for index in range(12)], **H264)


@pytest.fixture(scope="module")
def telling():
    running = Server("tracking=tests.tracking.command.handlers:Telling")
    yield running
    running.kill()


def rows(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def pictures(path):
    with av.open(path) as container:
        return [picture.to_ndarray(format="rgb24").astype(int) for picture in container.decode(video=0)]


def test_a_file_s_own_packets_are_sent_with_only_the_options_given(track, telling, clip):
    status, printed = track(clip, "--detect-rate=5", on=telling)
    assert status == 0 and all("packets" in row["keys"] for row in rows(printed))
    assert rows(printed)[0]["options"] == {"detect_rate": 5}


def test_everybody_leaves_at_the_end_behind_a_stage_with_a_final_result(track, serve, clip):
    chain = serve(f"{SQUARES}+tests.tracking.command.handlers:Summing")
    status, printed = track(clip, "--zone=all=0,0,1,0,1,1,0,1", on=chain)
    assert status == 0 and [event["key"][-2:] for event in rows(printed)[-1]["events"]] == ["-3", "-4"]


def test_fps_wins_where_a_file_has_no_timestamps(track, telling, tmp_path):
    raw = write_video(tmp_path / "raw.h264", [scene(0)] * 3, **H264)
    sent = rows(track(raw, "--fps=5", on=telling)[1])
    assert [row["time"] for row in sent] == [0, 0.2, 0.4] and sent[0]["options"] == {"fps": 5}


def test_a_track_that_is_not_there_is_refused_with_those_that_are(track, clip):
    status, printed = track(clip, "--track=1")
    assert status == 1 and "no video track '1', only 0" in printed.err


def test_too_few_detections_are_warned_of_once(track, tmp_path):
    images = [scene(index % 40) for index in range(250)]
    status, printed = track(write_video(tmp_path / "a.mp4", images, **H264), "--detect-rate=1")
    warning, _summary = printed.err.splitlines()
    assert status == 0 and "detect_rate" in warning


@pytest.mark.parametrize(("degrees", "mirror", "aspect"), [(90, False, 1), (0, True, 1), (270, True, 2)])
def test_the_render_is_what_a_player_shows(track, tmp_path, degrees, mirror, aspect):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "10"}, width=160, height=120)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(degrees, hflip=mirror)
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(0), format="rgb24")))
        container.mux(stream.encode(None))
    status, printed = track(path, "--out", tmp_path, "--render")
    assert status == 0, printed.err
    played = np.rot90(scene(0).repeat(aspect, axis=1), degrees // 90)[:, :: -1 if mirror else 1]
    ys, xs = np.nonzero(played[..., 0] > 200)
    (found,) = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[-1])["tracks"]
    assert found["box"] == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=3)
    drawn = pictures(tmp_path / "a.tracked.mp4")[-1]
    x, y = int(xs.mean()), int(ys.max()) - 5
    assert drawn.shape == played.shape and drawn[y, x] == pytest.approx(played[y, x], abs=25)


def test_the_render_stays_right_after_frames_without_results(clip, tmp_path):
    renderer = VideoRenderer(tmp_path / "out.mp4", 25)
    for index, frame in enumerate(packets(clip)):
        renderer.add(frame, {"tracks": []} if index % 4 == 3 else None)
    renderer.close()
    for picture, index in zip(pictures(tmp_path / "out.mp4"), [3, 7, 11], strict=True):
        assert np.abs(picture - scene(index)).mean() < 3


def test_a_file_s_name_cannot_drive_the_terminal(track, clip):
    named = clip.rename(clip.with_name("a\x1b[2J\nb.mp4"))
    for source in named, named.with_suffix(".gone"):
        (line,) = track(source)[1].err.splitlines()
        assert "a\\x1b[2J" in line and line.isprintable()


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:hunter2@cam/gate",
        "rtsp://admin:a/hunter2@cam",
        "rtsp://admin:hunter2#1@cam/gate",
        "rtsp://admin:hunter2?@cam/gate",
        "rtsp://admin:a@hunter2@cam/gate",
        "rtsp://cam/user=admin&password=hunter2&channel=1&stream=0.sdp",
        "http://cam/video.cgi?user=admin&pwd=a@hunter2",
    ],
)
def test_a_password_is_in_no_message_or_file_name(url):
    assert "hunter2" not in shown(url) + output_names([url])[0]


def test_failures_are_told_again_after_a_minute(monkeypatch):
    monkeypatch.setattr("streamproc_tracking._runner.report.time", clock := Clock())
    report = RunReport("gate", (said := []).append)
    report.note(1, Outcome(0, {}, {"tracks": []}, None, False))
    for clock.now in [0] * 20 + [61] * 20:
        report.note(2, Outcome(1, {}, None, BadFrame("damaged"), False))
    assert said == ["gate, frame 2: damaged"] * 10


class Clock:
    now = 0

    def monotonic(self):
        return self.now
