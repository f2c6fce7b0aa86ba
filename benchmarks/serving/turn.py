"""One server on one case, measured from inside that server's venv. Prints the measurement as JSON."""

import dataclasses
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

import uvloop

from benchmarks import processes
from benchmarks.serving import peers
from streamproc._bench.load import Load, Measurement
from streamproc._bench.scripts import WORKLOADS
from streamproc._children import server_environment
from streamproc._runtime import take_turns

WARM_UP_SECONDS = 0.4
START_SECONDS = 60


async def measure(
    peer: ModuleType, workload: str, count: int, seconds: float, port: int, pid: int
) -> Measurement:
    scripts = [WORKLOADS[workload][1](number) for number in range(count)]
    load = Load(seconds, WARM_UP_SECONDS)
    async with peer.streams(workload, port, count) as calls:
        tree = processes.tree(pid)

        async def probe() -> dict[str, float]:
            return {"cpu_seconds": processes.cpu_seconds(tree)}

        return await load.measure(map(load.closed_loop, calls, scripts), probe)


def wait_for_port(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if processes.listens(port):
            return
        time.sleep(0.05)
    sys.exit("the server did not start")


def main(name: str, workload: str, counts: list[int], seconds: float) -> None:
    peer = peers.load(name)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    # What tunes this client must not reach a server that did not ask for it.
    environment = {
        key: value for key, value in server_environment().items() if key not in peers.CLIENT_ENVIRONMENT
    }
    with tempfile.TemporaryDirectory(prefix=f"serving-{name}-") as folder:
        command = peer.command(workload, port, Path(folder))
        # Every server gets the scheduling policy that streamproc picks, since it speeds the peers up too.
        server = subprocess.Popen(
            command, env=environment | peer.ENVIRONMENT, stdout=sys.stderr, preexec_fn=take_turns
        )
        try:
            wait_for_port(server, port)
            for count in counts:
                measurement = uvloop.run(measure(peer, workload, count, seconds, port, server.pid))
                if server.poll() is not None:
                    sys.exit(f"the server died with status {server.returncode}")
                print(json.dumps(dataclasses.asdict(measurement)), flush=True)
        finally:
            processes.stop(server)
            # Triton leaves its shared memory behind when it crashes.
            for region in Path("/dev/shm").glob(f"{Path(folder).name}*"):
                region.unlink()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], [int(count) for count in sys.argv[3].split(",")], float(sys.argv[4]))
