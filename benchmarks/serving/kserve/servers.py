"""Starts either server on loopback, with a port for HTTP and one for gRPC."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import tritonclient.http

from benchmarks import processes
from benchmarks.serving import venvs
from benchmarks.serving.peers import KEEP_LARGE_BUFFERS, triton
from benchmarks.serving.turn import wait_for_port
from streamproc._children import server_environment
from streamproc._runtime import take_turns

#: Gives a server's command, from a folder for its files and its ports for HTTP and gRPC.
Command = Callable[[Path, int, int], list[str]]


class Running(NamedTuple):
    pid: int
    ports: dict[str, int]


def triton_with(add_models: Callable[[Path], object]) -> Command:
    def command(folder: Path, http: int, grpc: int) -> list[str]:
        add_models(folder / "models")
        program = (
            "import json, pathlib, benchmarks.serving.peers.triton as t; "
            f"print(json.dumps(t.server_command(pathlib.Path({str(folder)!r}), {grpc}, {http})))"
        )
        python = venvs.python("triton", triton.REQUIREMENTS)
        return json.loads(subprocess.check_output([python, "-c", program], cwd=venvs.ROOT))

    return command


def streamproc_with(handler: str, stored: bool = True) -> Command:
    def command(folder: Path, http: int, grpc: int) -> list[str]:
        flags = [f"--port={http}", f"--grpc-port={grpc}", f"--state-dir={folder}" if stored else "--no-state"]
        return [sys.executable, "-m", "streamproc", "serve", handler, "--device=cpu", *flags]

    return command


@contextlib.contextmanager
def running(command: Command) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"http": one.getsockname()[1], "grpc": other.getsockname()[1]}
    with tempfile.TemporaryDirectory(prefix="kserve-") as folder:
        server = subprocess.Popen(
            command(Path(folder), *ports.values()),
            cwd=venvs.ROOT,
            env=server_environment() | KEEP_LARGE_BUFFERS,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=take_turns,
        )
        try:
            for port in ports.values():
                wait_for_port(server, port)
            with tritonclient.http.InferenceServerClient(f"127.0.0.1:{ports['http']}") as client:
                while not client.is_server_ready():
                    time.sleep(0.1)
            yield Running(server.pid, ports)
        finally:
            processes.stop(server)
            # Triton leaves its shared memory behind when it crashes.
            for region in Path("/dev/shm").glob(f"{Path(folder).name}*"):
                region.unlink()
