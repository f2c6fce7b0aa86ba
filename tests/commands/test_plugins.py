"""Commands come from packages by entry point, ours as anyone's."""

import os
import re
import subprocess
import sys

import pytest

from tests.servers import ROOT, cli

#: The example in the manual.
COMMAND = re.search(r"```python\n(.*?)```", (ROOT / "docs/plug-ins.md").read_text(), re.DOTALL)[1]
POINTS = """
[streamproc.commands]
lines = their_command
absent = no_such_module
leaving = their_exit
track = their_exit
serve = their_exit
[streamproc.handlers]
count = their_handler:Count
"""
HANDLER = """
import streamproc

class Count(streamproc.Handler):
    async def process(self, stream, frame):
        stream.state = (stream.state or 0) + len(frame.split())
        return stream.state
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment in which somebody's package is installed."""
    site = tmp_path_factory.mktemp("site")
    (info := site / "aardvark-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: aardvark\nVersion: 1\n")
    (info / "entry_points.txt").write_text(POINTS)
    (site / "their_command.py").write_text(COMMAND)
    (site / "their_handler.py").write_text(HANDLER)
    (site / "their_exit.py").write_text("raise SystemExit('100% broken')")
    return os.environ | {"PYTHONPATH": str(site), "COLUMNS": "200"}


def test_a_plug_in_runs_its_jobs_and_one_that_fails_harms_no_other(installed, tmp_path):
    (tmp_path / "a.txt").write_text("one two\nthree\n")
    done = cli("lines", "count", tmp_path / "gone.txt", tmp_path / "a.txt", env=installed)
    assert (done.returncode, done.stdout) == (1, f"{tmp_path / 'a.txt'}: 2\n{tmp_path / 'a.txt'}: 3\n")
    assert done.stderr == f"streamproc: {tmp_path / 'gone.txt'}: No such file or directory\n"


def test_help_lists_plug_ins_and_names_those_that_are_broken(installed):
    done = cli("--help", env=installed)
    listed = dict(re.findall(r"^    (\w+)\s+(.*)", done.stdout, re.MULTILINE))
    assert done.returncode == 0 and listed["lines"].startswith("send each line")
    assert "No module named 'no_such_module'" in listed["absent"] and "100% broken" in listed["leaving"]
    assert listed["track"].startswith("track objects") and listed["serve"].startswith("serve handlers")


def test_a_broken_plug_in_gets_one_line(installed):
    done = cli("absent", env=installed)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "'absent' (no_such_module) cannot be loaded" in line


def loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run([sys.executable, "-c", f"{report}\n{code}"], capture_output=True, text=True)
    assert done.returncode == 0 and "cannot be loaded" not in " ".join(done.stdout.split()), done
    return {name.partition(".")[0] for name in done.stderr.split()}


def test_help_loads_no_heavy_library():
    loaded = loaded_by("from streamproc._cli import main; main(['--help'])")
    assert {"streamproc_tracking", "streamproc_speech", "streamproc_demo"} <= loaded
    assert not loaded & {"torch", "transformers", "onnxruntime", "scipy", "av", "PIL", "cv2", "ray"}


def test_the_library_and_its_own_commands_load_no_handler_s_package():
    loaded = loaded_by("import streamproc.commands, streamproc._cli as c; c.main(['serve', '--help'])")
    assert not [name for name in loaded if name.startswith("streamproc_")]


def test_the_library_never_imports_a_handler_s_package():
    imports = re.compile(r"^\s*(from|import) streamproc_", re.MULTILINE)
    assert [path for path in (ROOT / "streamproc").rglob("*.py") if imports.search(path.read_text())] == []
