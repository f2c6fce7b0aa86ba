"""Tracking without torch, installed afresh at each end of the versions that pyproject.toml allows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.servers import ROOT
from tests.tracking.models import save_yolo
from tests.tracking.scenes import photo, write_video

pytestmark = pytest.mark.slow

LIBRARY = """
import importlib.util, sys
import streamproc, streamproc_tracking

assert streamproc.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
with streamproc.local("tracking", settings={"model": "none"}) as client:
    results = client.call("tracking", [{"detections": [[1, 2, 30, 40, 0.9, 0]]}] * 3)
print(streamproc_tracking.to_arrays(results[-1]).boxes.round().tolist())
print(len(list(streamproc.media.audio(sys.argv[1]))) > 0)
"""


def newest_python():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for minor in range(20, sys.version_info.minor, -1):
        for python in [*pyenv.glob(f"3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")]:
            # A version manager's shim is on the path even when it cannot run.
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return python
    return sys.executable


def lowest_versions():
    floors = re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    return "".join(f"{name}=={version}\n" for name, version in dict(floors).items())


@pytest.fixture(scope="module", params=["newest", "lowest"])
def home(request, tmp_path_factory):
    home, lowest = tmp_path_factory.mktemp(request.param), request.param == "lowest"
    if lowest and sys.version_info[:2] != (3, 11):
        pytest.skip("the lowest versions have wheels for Python 3.11 only")
    subprocess.run([sys.executable if lowest else newest_python(), "-m", "venv", home / "venv"], check=True)
    (home / "pins.txt").write_text(lowest_versions() if lowest else "")
    run(home, "pip", "install", "--no-compile", "--constraint", "pins.txt", f"{ROOT}[tracking-onnx]")
    return home


def start(home, program, *args):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PYTHONWARNINGS"] = "error::DeprecationWarning" if program != "pip" else ""
    env["NUMBA_OPT"] = "0"  # The kernels compile sooner, and their speed does not matter here.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([home / "venv/bin" / program, *args], cwd=home, env=env, **pipes)


def run(home, *command):
    process = start(home, *command)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def test_a_clip_is_tracked_through_a_server(home):
    table = np.zeros((84, 5))
    table[0] = 32, 32, 16, 8, 0.9
    save_yolo(home / "one-car.onnx", table.T, {0: "car"})
    images = [photo(seed, size=(128, 128)) for seed in range(10)]
    write_video(home / "clip.mp4", images, codec="libx264", pixels="yuv420p", crf="20")
    # A title in Latin-1, as old cameras write it.
    (home / "clip.mp4").write_bytes(
        (home / "clip.mp4").read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler")
    )
    arguments = "serve", "tracking", "--port=0", "--set=tracking.model=one-car.onnx"
    with start(home, "streamproc", *arguments) as server:
        try:
            url = server.stdout.readline().partition(" at ")[2].strip()
            assert url, server.stderr.read()
            run(home, "streamproc", "track", "clip.mp4", "--server", url, "--out=out", "--render")
        finally:
            server.terminate()
            server.communicate()
    results = [json.loads(line) for line in (home / "out/clip.jsonl").read_text().splitlines()]
    assert len(results) == 10
    assert [(track["id"], track["label"]) for track in results[-1]["tracks"]] == [(1, "car")]
    assert (home / "out/clip.tracked.mp4").stat().st_size > 1000


def test_detections_are_tracked_from_a_file_and_from_code(home):
    (home / "boxes.txt").write_text("".join(f"{frame},-1,10,10,20,40,0.9\n" for frame in (1, 2, 3)))
    output = run(home, "streamproc", "track", "--detections=boxes.txt", "--format=mot")
    assert output.splitlines()[-1].startswith("3,1,10")
    sound = ROOT / "sessions/streamproc_speech/sample.ogg"
    assert run(home, "python", "-c", LIBRARY, sound).splitlines() == ["[[1.0, 2.0, 30.0, 40.0]]", "True"]


def test_a_checkpoint_names_the_extra_that_it_needs(home):
    process = start(home, "streamproc", "serve", "tracking", "--port=0")
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and 'pip install ".[tracking]"' in line
