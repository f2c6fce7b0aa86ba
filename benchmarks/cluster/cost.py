"""What a store costs: frames/s with none, SQLite and Postgres, and what 1,000 cameras would ask of it.

STREAMPROC_DATA=... python -m benchmarks.cluster.cost
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import streamproc
from benchmarks.postgres import Postgres
from benchmarks.scale import heading, measure, median, row
from benchmarks.tracking.cameras.clips import data, real
from benchmarks.tracking.cameras.runs import light_model
from benchmarks.tracking.mot_scores import sequences
from streamproc._bench.scripts import WORKLOADS, GruScript, Unchecked
from streamproc._bench.target import BenchTarget
from streamproc._children import server_environment
from streamproc.media import packets
from streamproc_tracking._runner.mot import read_detections

STREAMS = 64
CAMERAS = 1000


@contextlib.contextmanager
def server(*arguments: str) -> Iterator[str]:
    command = [sys.executable, "-m", "streamproc", "serve", "--port=0", "--device=cpu", "--log-level=warning"]
    environment = server_environment() | {"STREAMPROC_STATE_SECRET": "for one run"}
    with subprocess.Popen(
        [*command, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def streets() -> list[tuple[float, list[np.ndarray]]]:
    folder = data() / "mot/MOT17-yolox-valhalf"
    return [
        (fps, list(read_detections(folder / name / "det/det.txt")))
        for name, (_, fps) in sequences(folder).items()
    ]


def speed(postgres: Postgres, args: argparse.Namespace) -> None:
    scenes = [[{"detections": rows} for rows in frames] for _, frames in streets()]

    def street(stream: int) -> Unchecked:
        frames = scenes[stream % len(scenes)]
        start = 37 * stream % len(frames)
        return Unchecked(frames[start:] + frames[:start], stream)

    heading(
        f"{STREAMS} streams in a closed loop", "Handler", "Store", "Frames/s", "Of that with none", "p99 ms"
    )
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stores = {
            "none": ["--no-state"],
            "SQLite": [f"--state-dir={folder}"],
            "Postgres": [f"--state-db={postgres.url()}"],
        }
        handlers = WORKLOADS["gru"][0], "tracking", "--set=tracking.model=none"
        urls = {name: stack.enter_context(server(*handlers, *flags)) for name, flags in stores.items()}
        for handler, script in (("gru", GruScript), ("tracking", street)):
            runs = {name: [] for name in urls}
            for _ in range(args.rounds):
                for name, url in urls.items():
                    runs[name].append(measure(BenchTarget(url, handler, script), STREAMS, args.seconds))
            for name, each in runs.items():
                pairs = zip(each, runs["none"], strict=True)
                ratio = statistics.median(a.frames_per_second / b.frames_per_second for a, b in pairs)
                rate, p99 = median(each, "frames_per_second"), median(each, "p99_ms")
                row(handler, name, f"{rate:,.0f}", f"{ratio:.2f}", f"{p99:.0f}")


def cameras(postgres: Postgres, args: argparse.Namespace) -> None:
    """One camera at a time, so that each commit is one snapshot. Rates are per second of video."""
    title = f"{CAMERAS:,} cameras"
    heading(
        title, "Each sends", "Snapshots/s", "kB each", "MB/s", "MB/s of Postgres's log", "Of its own bytes"
    )
    flags = "tracking", f"--set=tracking.model={light_model()}", f"--state-db={postgres.url()}"
    with server(*flags) as url, streamproc.connect(url) as client:

        def totals() -> np.ndarray:
            store = client.status()["store"]
            ((log,),) = postgres.sql("SELECT (pg_current_wal_lsn() - '0/0')::float8")
            return np.array([store["commits"], store["written_bytes"], log])

        def used(frames: list, **options: float) -> np.ndarray:
            with client.session("tracking", options=options) as session:
                before = totals()
                for frame in frames:
                    session.submit(frame).result()
                return totals() - before

        def report(what: str, sums: np.ndarray, seconds: float, own_bytes: int = 0) -> None:
            commits, size, log = sums * CAMERAS / seconds
            row(
                what,
                f"{commits:,.0f}",
                f"{size / commits / 1e3:,.0f}",
                f"{size / 1e6:,.0f}",
                f"{log / 1e6:,.0f}",
                f"{sums[1] / own_bytes:.2f}" if own_bytes else "",
            )

        scenes = [[{"detections": rows} for rows in frames[:: round(fps / 10)]] for fps, frames in streets()]
        seconds = sum(len(frames) / fps for fps, frames in streets())
        report("boxes, 10 a second (MOT17)", sum(used(frames, fps=10) for frames in scenes), seconds)
        video = list(packets(real("MOT16-09").video))
        seconds = video[-1]["time"]
        bits = 8 * (size := real("MOT16-09").video.stat().st_size) / seconds
        report(f"H.264 at {bits / 1e6:.1f} Mbit/s (MOT16-09)", used(video, detect_rate=5), seconds, size)


def main() -> None:
    parts = {"speed": speed, "cameras": cameras}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    with Postgres() as postgres:
        for name in args.parts:
            parts[name](postgres, args)


if __name__ == "__main__":
    main()
