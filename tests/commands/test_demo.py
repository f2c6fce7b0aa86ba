import streamproc
from streamproc.media import video
from streamproc_demo import _command as demo
from tests.tracking.scenes import scene, write_video


def test_the_demo_shows_ids_that_outlive_a_worker(serve, tmp_path, capsys):
    cameras = demo._own_cameras(str(write_video(tmp_path / "a.mp4", [scene(n % 20) for n in range(60)])))
    server = serve("tracking=tests.tracking.scenes:Squares")
    with streamproc.connect(server.url) as client:
        demo._track(client, cameras, tmp_path)
    printed = capsys.readouterr().out
    assert "60 frames, all answered" in printed and printed.count("red #1, blue #2") == 3
    assert server.status()["workers"][0]["restarts"] == 1
    assert video(tmp_path / "camera-3.tracked.mp4").length == 20
    assert [len(camera.frames) for camera in demo._sample_cameras().values()] == [30, 30, 30]
