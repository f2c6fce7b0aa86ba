"""RTSP cameras, a server and `streamproc track`, through a camera's reboot, a worker kill and a restart.

It needs ffmpeg and mediamtx, and listens on loopback only. Lag is from a picture's arrival at `track` to its
line on standard output. A second `track` renders one of the cameras.
"""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import streamproc
from benchmarks import processes
from benchmarks.tracking.cameras import clips, runs
from benchmarks.tracking.cameras.tables import RATE, heading, row
from streamproc._children import server_environment
from streamproc._cli.own_server import launched

CAMERAS = {"street": "MOT16-09", "square": "MOT16-09", "crossing": "KITTI-17"}
REBOOTED, RENDERED = "square", "crossing"
#: As shares of the run. Of ten minutes, the reboot takes 90 s.
FAULTS = {"camera off": 0.2, "camera on": 0.35, "worker kill": 0.55, "server restart": 0.75}
#: After the start and after a fault, lag may be over a second for this long.
RECOVERY_SECONDS = 10
#: Queues fill during a fault, and the allocator keeps their room.
MAX_GROWTH_MIB = 40

MEDIAMTX = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
paths:
  all_others:
"""


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Site:
    """The processes, and the faults that befall them."""

    def __init__(self, stack: contextlib.ExitStack, mediamtx: str, out: Path) -> None:
        self._stack, self._out = stack, out
        self._state = stack.enter_context(tempfile.TemporaryDirectory())
        self._rtsp_port, self._port = _free_port(), _free_port()
        (out / "mediamtx.yml").write_text(MEDIAMTX.format(port=self._rtsp_port))
        rtsp = self._start("mediamtx", [mediamtx, out / "mediamtx.yml"])
        while not processes.listens(self._rtsp_port):
            if rtsp.poll() is not None:
                raise SystemExit(f"mediamtx did not start: see {out}/mediamtx.log")
            time.sleep(0.1)
        self._cameras = {name: self._camera(name) for name in CAMERAS}
        self._serve()
        track = [sys.executable, "-m", "streamproc", "track", f"--server={self._url}", "--classes=person"]
        track.append(f"--detect-rate={RATE}")
        self.track = self._start("track", [*track, *map(self._address, CAMERAS)], subprocess.PIPE)
        self.render = self._start("render", [*track, self._address(RENDERED), f"--out={out}", "--render"])

    def inflict(self, fault: str) -> None:
        if fault == "camera off":
            processes.stop(self._cameras[REBOOTED])
        elif fault == "camera on":
            self._cameras[REBOOTED] = self._camera(REBOOTED)
        elif fault == "worker kill":
            with streamproc.connect(self._url) as client:
                os.kill(client.status()["workers"][0]["pid"], signal.SIGKILL)
        else:
            processes.stop(self._server)
            self._serve()

    def mebibytes(self) -> dict[str, float]:
        parts = {"server": self._server, "track": self.track, "track --render": self.render}
        for name, process in parts.items():
            if process.poll() is not None:
                raise SystemExit(f"{name} ended with status {process.returncode}: see {self._out}")
        return {
            name: processes.memory_bytes(processes.tree(each.pid)) / 2**20 for name, each in parts.items()
        }

    def _address(self, name: str) -> str:
        return f"rtsp://127.0.0.1:{self._rtsp_port}/{name}"

    def _camera(self, name: str) -> subprocess.Popen:
        replay = ["-re", "-stream_loop", "-1", "-i", clips.real(CAMERAS[name]).video, "-c", "copy"]
        publish = ["-f", "rtsp", "-rtsp_transport", "tcp", self._address(name)]
        return self._start(name, ["ffmpeg", "-nostdin", "-v", "warning", *replay, *publish])

    def _serve(self) -> None:
        flags = (
            f"--port={self._port}",
            f"--state-dir={self._state}",
            f"--set=tracking.model={runs.light_model()}",
        )
        started = launched("tracking", "--device=cpu", *flags, log=self._out / "server.log")
        self._url, self._server = self._stack.enter_context(started)

    def _start(self, name: str, command: list, stdout: int | None = None) -> subprocess.Popen:
        with (self._out / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=stdout or log, stderr=log, env=server_environment())
        self._stack.callback(processes.stop, process)
        return process


def run(seconds: float, mediamtx: str, out: Path) -> str | None:
    """Gives what went wrong, if anything did."""
    out.mkdir(parents=True, exist_ok=True)
    # For each camera and result: when it came, its lag, and the highest ID in it.
    results, memory, faults = defaultdict(list), [], {"start": 0.0}
    with contextlib.ExitStack() as stack:
        site, began = Site(stack, mediamtx, out), time.time()

        def read() -> None:
            for line in site.track.stdout:
                result, now = json.loads(line), time.time()
                newest = max((track["id"] for track in result["tracks"]), default=0)
                results[result["source"]].append((now - began, now - result["wall_time"], newest))

        (reader := threading.Thread(target=read, daemon=True)).start()
        while (now := time.time() - began) < seconds:
            memory.append((now / seconds, site.mebibytes()))
            for fault, share in FAULTS.items():
                if fault not in faults and now >= share * seconds:
                    print(f"{now:4.0f} s  {fault}", flush=True)
                    faults[fault] = now
                    site.inflict(fault)
            time.sleep(1)
        for process in site.track, site.render:
            process.terminate()
            process.wait(30)
        reader.join()
    problems = [*_judge_results(results, faults, seconds), *_judge_memory(memory)]
    videos = sorted(out.glob("*.mp4"))
    print("\nRendered:", *videos)
    return "; ".join(problems if videos else [*problems, "nothing was rendered"]) or None


def _judge_results(results: dict, faults: dict[str, float], seconds: float):
    heading(
        "Camera", "Results", "Lag p50, s", "p99", "Most", "Most while recovering", "Longest gap, s", "IDs"
    )
    if len(results) != len(CAMERAS):
        yield f"only {len(results)} of {len(CAMERAS)} cameras gave results"
    for name, rows in results.items():
        at, lag, newest = np.array(rows).T
        since = at[:, None] - [when for fault, when in faults.items() if fault != "camera off"]
        recovering = ((since >= 0) & (since < RECOVERY_SECONDS)).any(axis=1)
        gap = np.diff([0, *at, seconds]).max()
        usual = np.percentile(lag[~recovering], [50, 99, 100])
        row(name, len(at), *usual, lag[recovering].max(initial=0), gap, int(newest.max()))
        if usual[2] >= 1:
            yield f"{name} lagged by {usual[2]:.1f} s"
        if gap > RECOVERY_SECONDS + (faults["camera on"] - faults["camera off"]) * (REBOOTED in name):
            yield f"{name} gave nothing for {gap:.0f} s"
        # A stream that had lost its state would count from 1 again.
        for fault, when in faults.items():
            if newest[at > when].max(initial=0) < newest[at <= when].max(initial=0):
                yield f"{name}'s IDs began again after the {fault}"


def _judge_memory(memory: list):
    # The first two are within the life of one worker.
    spans = (0.1, 0.2), (0.45, 0.55), (0.9, 1.0)
    heading("MiB", *(f"{low:.0%} to {high:.0%} of the run" for low, high in spans))
    for name in memory[0][1]:
        sizes = [statistics.median(each[name] for at, each in memory if a <= at < b) for a, b in spans]
        row(name, *map(round, sizes))
        if max(sizes) > sizes[0] + MAX_GROWTH_MIB:
            yield f"{name} grew from {sizes[0]:.0f} to {max(sizes):.0f} MiB"
