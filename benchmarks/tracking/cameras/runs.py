"""One clip through the script, through a streamproc server, or through the decoder alone."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import av

import streamproc
from benchmarks import processes
from benchmarks.serving import venvs
from benchmarks.tracking import mot_scores
from benchmarks.tracking.cameras.clips import Clip, data
from streamproc._cli.own_server import launched
from streamproc.media import packets
from streamproc_tracking._runner.mot import mot_lines


@dataclass
class Run:
    #: CPU milliseconds a frame, by process.
    cpu: dict[str, float]
    #: The tracks, as a MOTChallenge file.
    rows: str = ""
    detections: int | None = None

    @property
    def total(self) -> float:
        return sum(self.cpu.values())


def light_model() -> Path:
    return data() / "models/yolox_nano.onnx"


def peer_python() -> Path:
    return venvs.python("camera-script", ["trackers==2.6.1", "onnxruntime"])


def script(clip: Clip, stride: int = 1) -> Run:
    python = peer_python()
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.txt")
        command = [
            python,
            Path(__file__).with_name("script.py"),
            clip.video,
            light_model(),
            rows,
            str(stride),
        ]
        spent = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return Run({"script": 1000 * spent["seconds"] / spent["frames"]}, rows.read_text())


def decoding(clip: Clip) -> Run:
    began = time.process_time()
    with av.open(clip.video) as container:
        container.streams.video[0].thread_count = 1
        frames = sum(1 for _ in container.decode(video=0))
    return Run({"decoder": 1000 * (time.process_time() - began) / frames})


@dataclass
class Server:
    url: str
    pid: int

    def track(self, clip: Clip, url: str | None = None, **options) -> Run:
        """This process is the client. Like the script's, its CPU time leaves out starting up."""
        gateway, *others = processes.tree(self.pid)

        def spent():
            return time.process_time(), processes.cpu_seconds([gateway]), processes.cpu_seconds(others)

        with streamproc.connect(url or self.url) as client:
            before = spent()
            with client.session("tracking", "camera", options={"classes": ["person"], **options}) as session:
                results = list(session.map(packets(clip.video)))
            each = [1000 * (end - start) / len(results) for start, end in zip(before, spent(), strict=True)]
        rows = "".join(mot_lines(number, result) for number, result in enumerate(results, 1))
        cpu = dict(zip(("client", "gateway", "worker"), each, strict=True))
        return Run(cpu, rows, sum(result["detected"] for result in results))

    def bytes_sent(self, clip: Clip) -> int:
        """All that the client writes to its socket, counted by a relay."""
        port, sent = int(self.url.rpartition(":")[2]), []

        def pump(source, sink, sizes):
            with contextlib.suppress(OSError):
                while chunk := source.recv(2**20):
                    sizes.append(len(chunk))
                    sink.sendall(chunk)
                sink.shutdown(socket.SHUT_WR)

        def relay(listener):
            with contextlib.suppress(OSError):
                while True:
                    near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                    for ends in (near, far, sent), (far, near, []):
                        threading.Thread(target=pump, args=ends, daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=relay, args=(listener,), daemon=True).start()
            self.track(clip, f"ws://127.0.0.1:{listener.getsockname()[1]}", detect_rate=2)
        return sum(sent)


@contextlib.contextmanager
def server(model: Path | None, *flags: str):
    """With no model, the default detector."""
    choice = [f"--set=tracking.model={model}"] if model else []
    with launched("tracking", "--device=cpu", *choice, *flags) as (url, process):
        yield Server(url, process.pid)


def hota(clip: Clip, run: Run) -> float:
    with tempfile.TemporaryDirectory() as folder:
        truth, results = Path(folder, "truth"), Path(folder, "results")
        shutil.copytree(clip.truth, truth / clip.name)
        results.mkdir()
        (results / f"{clip.name}.txt").write_text(run.rows)
        return mot_scores.score(truth, results)["HOTA"]
