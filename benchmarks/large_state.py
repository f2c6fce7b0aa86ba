"""What saving a frame costs at a large state: bytes written, time, and the gateway's memory. Linux only.

python -m benchmarks.large_state [--megabytes 150] [--postgres]
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import numpy as np

import streamproc
from benchmarks import processes
from benchmarks.cluster.cost import server
from benchmarks.postgres import Postgres
from benchmarks.scale import heading, row

FRAMES = 12
#: SmolLM2-135M's cache: a key and a value for each of 30 layers, with 3 heads of 64 floats.
TENSORS, HEADS, WIDTH = 60, 3, 64


class Growing(streamproc.Handler):
    """A frame adds so many megabytes to a state of the stream's kind, and saves it."""

    def open(self, kind: str) -> dict:
        empty = {
            "a list of arrays": [],
            "one array": np.empty((0, 256), np.float32),
            "a key-value cache": [np.empty((1, HEADS, 0, WIDTH), np.float32)] * TENSORS,
            "bytes": b"",
        }
        return {"kind": kind, "memory": empty[kind]}

    async def process(self, stream: streamproc.Stream, megabytes: int) -> None:
        stream.checkpoint()
        memory, floats = stream.state["memory"], megabytes * 250_000

        def new(*shape: int) -> np.ndarray:
            return np.random.default_rng().random(shape, np.float32)

        match stream.state["kind"]:
            case "a list of arrays":
                memory += [new(250_000) for _ in range(megabytes)]
            case "one array":
                memory = np.concatenate([memory, new(floats // 256, 256)])
            case "a key-value cache":
                tokens = round(floats / (TENSORS * HEADS * WIDTH))
                memory = [np.concatenate([each, new(1, HEADS, tokens, WIDTH)], axis=2) for each in memory]
            case "bytes":
                memory += new(floats).tobytes()
        stream.state["memory"] = memory


def measure(store: str, kind: str, megabytes: int) -> None:
    with (
        server(f"growing={__file__}:Growing", store) as url,
        streamproc.connect(url) as client,
        client.session("growing", options={"kind": kind}) as session,
    ):
        session.submit(megabytes).result()
        written, seconds = [], []
        for _ in range(FRAMES):
            before, began = client.status()["store"]["written_bytes"], time.perf_counter()
            session.submit(1).result()
            seconds.append(time.perf_counter() - began)
            written.append((client.status()["store"]["written_bytes"] - before) / 1e6)
        time.sleep(1.5)  # the gateway gives memory back once a second
        gateway = processes.memory_bytes([client.status()["pid"]]) / 1e6
        row(
            kind,
            f"{statistics.median(written):.2f}",
            f"{max(written):.2f}",
            f"{statistics.median(seconds):.2f}",
            f"{gateway:.0f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=150)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    title = f"A saved frame that adds 1 MB to {args.megabytes} MB"
    heading(title, "The state is", "MB written, median", "Most", "Seconds", "The gateway's MB")
    with Postgres() if args.postgres else contextlib.nullcontext() as postgres:
        for kind in ("a list of arrays", "one array", "a key-value cache", "bytes"):
            with tempfile.TemporaryDirectory() as folder:
                measure(
                    f"--state-db={postgres.url()}" if postgres else f"--state-dir={folder}",
                    kind,
                    args.megabytes,
                )


if __name__ == "__main__":
    main()
