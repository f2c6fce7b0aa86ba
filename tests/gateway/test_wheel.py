"""The base install, from a wheel, in a fresh environment. Needs a package index."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.servers import ROOT

pytestmark = pytest.mark.slow

HANDLER = """
import streamproc

class Total(streamproc.Handler):
    async def process(self, stream, frame):
        stream.state = (stream.state or 0) + frame
        return stream.state
"""
CLIENT = """
import http.client, importlib.util, sys
import streamproc

assert streamproc.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "onnxruntime", "av", "ray"]))
with streamproc.connect(f"ws://{sys.argv[1]}") as client, client.session("total") as session:
    print(list(session.map([1, 2, 3])))
for path in ["/", "/console/streamproc.js", "/metrics"]:
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request("GET", path)
    print(connection.getresponse().status)
"""


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", "--disable-pip-version-check", "-q", *args], check=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Built from just what the Dockerfile copies, which shows that to be enough."""
    home = tmp_path_factory.mktemp("install")
    (source := home / "source").mkdir()
    for names in re.findall(r"^COPY (.*) /src", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in names.split():
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, source)
    pip("wheel", "--no-deps", "--wheel-dir", home, source)
    shutil.rmtree(source)
    venv.create(home / "venv", symlinks=True)
    pip("--python", home / "venv/bin/python", "install", "--no-compile", *home.glob("*.whl"))
    return home


def start(home, program, *args):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([home / "venv/bin" / program, *args], cwd=home, env=env, **pipes)


def test_the_wheel_has_every_file_of_the_packages(home):
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    console = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("streamproc/_gateway/console/*.*")}
    assert console | {"streamproc/py.typed", "streamproc_speech/sample.ogg"} <= names
    assert not [name for name in names if name.startswith(("tests/", "sessions/", "benchmarks/"))]


def test_it_serves_a_handler_and_the_console_without_torch(home):
    (home / "total.py").write_text(HANDLER)
    with start(home, "streamproc", "serve", "total=total.py:Total", "--port", "0") as server:
        try:
            address = server.stdout.readline().strip().partition("ws://")[2]
            assert address, server.stderr.read()
            output, errors = start(home, "python", "-c", CLIENT, address).communicate()
        finally:
            server.terminate()
            server.communicate()  # It logs as it stops, so its pipes must stay open.
    assert output.splitlines() == ["[1, 3, 6]", "200", "200", "200"], errors
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("serve tracking --port 0", "tracking"),
        ("serve speech --port 0", "speech"),
        ("serve speech --ray auto", "ray"),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(home, command, extra):
    process = start(home, "streamproc", *command.split())
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and f'pip install ".[{extra}]"' in line


def test_help_needs_no_extra(home):
    process = start(home, "streamproc", "--help")
    assert "transcribe" in process.communicate()[0] and process.returncode == 0
