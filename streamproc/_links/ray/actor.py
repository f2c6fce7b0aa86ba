"""The actor. It holds a worker's share of a node, runs the worker as its child, and relays the bytes.

The actor is a separate process from the worker. So it can send heartbeats while a model call holds the
worker's GIL, run the watchdog, and pass on the last reports and steps of a worker that has died.
"""

import contextlib
import importlib.metadata
import selectors
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import ray

from streamproc._links import pipe
from streamproc._links.ray.sources import Sources, unpack
from streamproc._links.spawn import WorkerProcess
from streamproc._links.watchdog import POLL_SECONDS
from streamproc._protocol import link

#: The longest that `read` stays silent.
HEARTBEAT_SECONDS = 0.5
#: Ray keeps a note of each item of a generator until the generator ends.
_ITEMS_PER_READ = 1000
#: Ray lets a generator run ahead of its reader. Ending each one at this size gives back-pressure.
BYTES_PER_READ = 16 * 2**20
#: A worker that has closed its socket gets this long to exit by itself, so that we learn its status.
_EXIT_SECONDS = 0.5
#: The worker's bytes, its activity, or the reason for its end with the steps that were running.
Item = bytes | link.Activity | tuple[str, list[link.Step]]


class WorkerActor:
    def start(self, release: str, encoded_spec: bytes, sources: Sources | None, folder: str) -> str | None:
        """Start the worker. Returns None, or the reason why it cannot start."""
        if (ours := importlib.metadata.version("streamproc")) != release:
            return f"it has streamproc {ours}, and the server has {release}"
        spec = link.decode_spec(encoded_spec)
        if sources is not None:
            context = ray.get_runtime_context()
            spare = Path(context.get_temp_dir(), context.get_session_name(), "streamproc")
            path = unpack(sources, spare / context.get_actor_id())
            spec = msgspec.structs.replace(spec, target=f"{path}:{spec.target.rpartition(':')[2]}")
        # Ray has set CUDA_VISIBLE_DEVICES.
        env = {"OMP_NUM_THREADS": str(spec.threads), "PYTHONUNBUFFERED": "1"}
        self._process = WorkerProcess(spec, env=env, cwd=folder)
        self._socket, self._poll_at = self._process.socket, 0.0
        self.write(pipe.framed(spec))
        return None

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `read` tells of the worker's end
            self._socket.sendall(data)

    def ask_for_stacks(self) -> None:
        self._process.ask_for_stacks()

    def read(self) -> Iterator[Item]:
        buffer, room = memoryview(bytearray(pipe.BUFFER_BYTES)), BYTES_PER_READ
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            for _ in range(_ITEMS_PER_READ):
                if room <= 0:
                    return
                seconds = self._poll_at - time.monotonic()
                if seconds <= 0 or not selector.select(seconds):
                    self._poll_at = time.monotonic() + POLL_SECONDS
                    yield self._process.poll()
                elif size := self._receive(buffer):
                    room -= size
                    yield bytes(buffer[:size])
                else:
                    break
                if self._process.must_be_killed:
                    break
            else:
                return
        yield self._process.reap(_EXIT_SECONDS)

    def _receive(self, buffer: memoryview) -> int:
        try:
            return self._socket.recv_into(buffer)
        except ConnectionError:
            return 0


# Each group has one thread, so writes stay in order while a read waits. The router owns recovery.
RelayActor = ray.remote(concurrency_groups={"read": 1}, max_restarts=0, enable_task_events=False)(WorkerActor)
