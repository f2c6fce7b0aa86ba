"""Which code a worker runs, and that answered frames are never replayed through other code unannounced."""

import os
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamproc
from tests.servers import eventually

pytestmark = pytest.mark.slow

HANDLER = """
import dataclasses, os, streamproc, beside, installed

@dataclasses.dataclass
class State:
    total: int = 0

class Sum(streamproc.Handler):
    def __init__(self, gain: int=1, gate: str = ""):
        self.gain = gain
        from folder import built
        if built.WAITS:
            open(gate).read()

    def open(self):
        return State()

    async def process(self, stream, frame):
        import lazy
        if frame == "checkpoint":
            stream.checkpoint()
        elif isinstance(frame, str):
            await stream.run_in_thread(lambda: os.path.exists(frame) and open(frame).read())
        else:
            stream.state.total += 1 * frame * self.gain * beside.GAIN * lazy.GAIN * installed.GAIN
        return stream.state.total
"""
NEW_FIELD = {
    "int = 0": "int = 0\n    seen: list = dataclasses.field(default_factory=list)",
    "import lazy": "import lazy; stream.state.seen.append(frame)",
}


class Project:
    def __init__(self, folder, serve, stack):
        self.folder, self._serve, self._stack = folder, serve, stack
        (folder / "site-packages").mkdir()
        (folder / "handler.py").write_text(textwrap.dedent(HANDLER))
        for name in "beside.py", "lazy.py", "site-packages/installed.py":
            (folder / name).write_text("GAIN = 1")
        (folder / "folder").mkdir()
        (folder / "folder/built.py").write_text("GAIN = 1; WAITS = False")

    def start(self, *flags):
        """Returns a session whose total of 3 is in no snapshot."""
        env = {"PYTHONPATH": str(self.folder / "site-packages"), "PYTHONDONTWRITEBYTECODE": ""}
        self.server = self._serve(f"sum={self.folder}/handler.py:Sum", *flags, env=env)
        self.client = streamproc.connect(self.server.url)
        self._stack.callback(self.client.__exit__, Exception)
        session = self.client.session("sum", "s")
        assert list(session.map([1, 1, 1])) == [1, 2, 3]
        return session

    def edit(self, name, changes=None):
        """By default a gain of 1 becomes 9, which keeps the file's size."""
        text = (self.folder / name).read_text()
        for old, new in (changes or {"= 1": "= 9"}).items():
            assert old in text
            text = text.replace(old, new)
        (self.folder / name).write_text(text)

    def versions(self):
        self.server.wait_until_ready()
        return [worker["version"] for worker in self.server.status()["workers"]]


@pytest.fixture
def project(tmp_path, serve, stack):
    return Project(tmp_path, serve, stack)


def test_only_a_roll_brings_new_code(project):
    session = project.start()
    (deployed,) = project.versions()
    project.edit("handler.py")
    project.edit("lazy.py")
    (project.folder / "beside.py").unlink()
    (project.folder / "folder").rename(project.folder / "away")
    project.server.kill_worker()
    assert session.submit(1).result() == 4
    project.client.scale("sum", 2)
    assert project.versions() == [deployed] * 2
    (project.folder / "beside.py").write_text("GAIN = 1")
    (project.folder / "away").rename(project.folder / "folder")
    project.client.roll("sum")
    assert session.submit(1).result() == 4 + 81
    assert len(set(project.versions()) - {deployed}) == 1


def test_a_changed_library_is_told_and_the_snapshot_can_be_adopted(project):
    session = project.start()
    (saved := project.client.session("sum")).submit(5).result()
    saved.submit("checkpoint").result()
    project.edit("site-packages/installed.py", {"1": "10"})
    project.server.kill_worker()
    with pytest.raises(streamproc.SessionLost, match="frames from 0 on were answered by version"):
        session.submit(0).result()
    assert saved.submit(1).result() == 15
    adopted = project.client.session("sum", "s", adopt=True)
    assert (adopted.missing_from, adopted.submit(0).result()) == (0, 0)
    eventually(lambda: "installed code has changed (installed)" in project.server.log)


@pytest.mark.parametrize("changed", ["beside.py", "lazy.py", "folder/built.py", "a setting"])
def test_a_killed_server_replays_only_through_the_code_that_answered(project, tmp_path, changed):
    session = project.start("--state-dir", tmp_path / "state")
    if changed == "a setting":
        project.server.kill()
        project.server.args.append("--set=sum.max_streams=5")
        project.server.start()
        assert session.submit(1).result() == 4
        project.server.args.append("--set=sum.gain=9")
    else:
        project.edit(changed)
    project.server.kill()
    project.server.start()
    with pytest.raises(streamproc.SessionLost, match="cannot be replayed"):
        session.submit(0).result()


@pytest.mark.parametrize("refused", [False, True])
def test_a_worker_that_dies_during_a_roll_loses_nothing_and_skips_no_trial(project, gate, refused):
    session = project.start(f"--set=sum.gate={gate.path}")
    project.edit("folder/built.py", {"False": "True"})
    project.edit("handler.py", NEW_FIELD if refused else {"+= 1": "+= 9"})
    with ThreadPoolExecutor(1) as pool:
        roll = pool.submit(project.client.roll, "sum")
        gate.wait_until_reached()
        os.kill(project.server.status()["workers"][0]["pid"], signal.SIGKILL)
        eventually(lambda: "died with 1 streams" in project.server.log)
        gate.open()
        assert isinstance(roll.exception(), streamproc.Unavailable) == refused
    assert session.submit(1).result() == 3 + (1 if refused else 9)


def test_code_that_cannot_read_a_stored_session_is_refused_and_deletes_nothing(project, tmp_path):
    project.start("--state-dir", tmp_path / "state").detach()
    project.server.stop()
    project.server.start()
    project.edit("handler.py", {"State": "Totals"})
    with pytest.raises(streamproc.Unavailable, match="cannot read the snapshot"):
        project.client.roll("sum")
    project.client.roll("sum", stop_first=True)
    for _ in range(2):
        with pytest.raises(streamproc.SessionLost, match="cannot read the snapshot"):
            project.client.session("sum", "s", adopt=True)
    project.edit("handler.py", {"Totals": "State"})
    project.client.roll("sum")
    assert project.client.session("sum", "s", adopt=True).submit(1).result() == 4


def test_a_stopped_server_brings_new_code_to_the_state_that_it_saved(project, tmp_path):
    session = project.start("--state-dir", tmp_path / "state")
    project.server.stop()
    project.edit("beside.py")
    project.server.start()
    assert session.submit(1).result() == 3 + 9


@pytest.mark.parametrize("stream_is", ["running", "checkpointed", "asleep"])
def test_a_roll_that_would_fail_every_frame_is_refused_and_leaves_no_trace(project, stream_is):
    session, before = project.start(), project.versions()
    if stream_is == "checkpointed":
        session.submit("checkpoint").result()
    if stream_is == "asleep":
        session.detach()
    project.edit("handler.py", NEW_FIELD)
    with pytest.raises(
        streamproc.Unavailable, match=r"failed in a replay: AttributeError.*handler\.py, line"
    ):
        project.client.roll("sum")
    assert project.server.status()["handlers"]["sum"]["failed_starts"] == 0
    project.server.kill_worker()
    if stream_is == "asleep":
        session = project.client.session("sum", "s", adopt=True)
    assert (session.submit(1).result(), project.versions()) == (4, before)


def test_a_stream_that_a_drain_cannot_wait_for_is_saved_by_the_old_code(project, gate):
    session = project.start("--drain-seconds=0.1")
    held = session.submit(gate.path)
    gate.wait_until_reached()
    project.edit("handler.py", {"+= 1": "+= 9", "os.path.exists(frame) and": "False and"})
    project.client.roll("sum")
    assert (held.result(), session.submit(1).result()) == (3, 12)
