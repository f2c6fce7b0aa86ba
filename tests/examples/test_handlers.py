import contextlib
import runpy
import sqlite3

import numpy as np
import pytest
from fastapi.testclient import TestClient

import streamproc
from streamproc.testing import check_handler
from tests.servers import ROOT


def run(name, capsys):
    names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return names, capsys.readouterr().out


def test_smooth_carries_its_state_and_passes_the_checks(capsys):
    _, output = run("smooth.py", capsys)
    assert len(set(output.splitlines())) == 3  # the same frame three times, and three different states
    check_handler(f"{ROOT}/examples/smooth.py:Smooth", np.random.default_rng(0).random((4, 8)))


def test_clips_makes_one_call_of_eighty(capsys):
    _, output = run("clips.py", capsys)
    assert output.splitlines() == ["one model call of 80 images", str(["fades in", "fades out"] * 5)]


def test_follow_click_keeps_the_click(capsys):
    _, output = run("follow_click.py", capsys)
    assert output.endswith("the red square ends at [204, 25]\n")


@pytest.mark.slow
def test_generate_gives_what_transformers_gives_each_prompt_alone(capsys):
    names, output = run("generate.py", capsys)
    model = names["AutoModelForCausalLM"].from_pretrained("distilbert/distilgpt2")
    tokenizer = names["AutoTokenizer"].from_pretrained("distilbert/distilgpt2")
    for prompt, count in names["prompts"].items():
        tokens = model.generate(
            **tokenizer(prompt, return_tensors="pt"), max_new_tokens=count, do_sample=False
        )
        assert tokenizer.decode(tokens[0]) in output
    (worker,) = names["status"]["workers"]
    assert worker["batches"] < worker["items"] == sum(names["prompts"].values())


def test_count_tracks_counts_each_track_once_through_kills(serve, tmp_path):
    database = tmp_path / "counts.sqlite"
    settings = ["--set", f"count.database={database}", "--set", "count.model=none"]
    server = serve("count=examples/count_tracks.py:CountTracks", *settings)

    def frames():  # a new walker every 20 frames, each in a lane of its own
        for step in range(100):
            lanes = range(step // 20 + 1)
            yield {"detections": np.array([[step, 200 * n, step + 40, 200 * n + 90, 0.95, 0] for n in lanes])}

    seen = set()
    with streamproc.connect(server.url) as client, client.session("count", "door") as session:
        for step, frame in enumerate(frames()):
            seen |= {track["id"] for track in session.submit(frame).result()["tracks"]}
            if step in (33, 77):
                server.kill_worker()
    assert server.status()["handlers"]["count"]["replayed_frames"] > 0
    with contextlib.closing(sqlite3.connect(database)) as counts:
        assert counts.execute("SELECT camera, count(*) FROM tracks GROUP BY 1").fetchall() == [("door", 5)]
    assert len(seen) == 5


def test_the_fastapi_application_keeps_each_cameras_tracks():
    def post(camera, x):
        frame = {"detections": [[x, 10, x + 40, 90, 0.9, 0]]}
        return http.post(f"/cameras/{camera}", json=frame).json()["tracks"]

    with TestClient(runpy.run_path(str(ROOT / "examples/fastapi_app.py"))["app"]) as http:
        for step in range(5):
            near, far = post("near", 10 + step), post("far", 500 - step)
        assert http.post("/cameras/near", json={"detections": "none"}).status_code == 422
    assert [track["id"] for track in near + far] == [1, 1]
    assert near[0]["box"][0] < 20 < 490 < far[0]["box"][0]
