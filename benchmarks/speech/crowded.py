"""What speech's threads cost beside a busy process, against one thread, which never spins. Linux only."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import streamproc
from benchmarks import processes
from benchmarks.speech import corpus
from benchmarks.speech.delays import BYTES_PER_SECOND, Speaker
from streamproc._cli.own_server import launched

CHUNK_BYTES = 4 * BYTES_PER_SECOND
FILE = {"language": "en", "latency": 28, "interim": False}


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def cost(client: streamproc.Client, pcm: bytes) -> tuple[float, float]:
    """The worker's CPU seconds, and the seconds that pass."""
    worker = [client.status()["workers"][0]["pid"]]
    cpu, started = processes.cpu_seconds(worker), time.perf_counter()
    with client.session("speech", options=FILE) as session:
        list(session.map([pcm[first : first + CHUNK_BYTES] for first in range(0, len(pcm), CHUNK_BYTES)]))
    return processes.cpu_seconds(worker) - cpu, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech.crowded", description=__doc__)
    parser.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    speech = b"".join(Speaker.load(path, None).pcm for path in corpus.recordings(parser.parse_args().data))
    arguments = "speech", "--device=cpu", f"--set=speech.model={corpus.MODEL}"
    sounds = {"speech": speech, "silence": bytes(3600 * BYTES_PER_SECOND)}
    with contextlib.ExitStack() as stack:
        clients = []
        for threads in (1, len(os.sched_getaffinity(0))):
            os.environ["OMP_NUM_THREADS"] = str(threads)
            clients.append(
                stack.enter_context(streamproc.connect(stack.enter_context(launched(*arguments))[0]))
            )
            clients[-1].call("speech", speech[:CHUNK_BYTES], options=FILE)
        print("| Sound | Beside | CPU time over one thread's | Speed over one thread's |\n|---|---|--:|--:|")
        for name, pcm in sounds.items():
            for beside, neighbour in (("nothing", contextlib.nullcontext), ("a busy process", busy_process)):
                with neighbour():
                    (alone_cpu, alone), (cpu, seconds) = (cost(client, pcm) for client in clients)
                print(f"| {name} | {beside} | {cpu / alone_cpu:.2f} | {alone / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
