"""What the chaos run breaks: a real server, and a relay on loopback whose connections can be cut."""

import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from streamproc._children import server_environment

HANDLERS = Path(__file__).with_name("handler.py")
KEY, RIVAL_KEY = "the-well-behaved-key", "the-key-that-makes-trouble"
#: Short, so that a run is not spent waiting. The waits that are reported include them.
LIMITS = {"max-call-seconds": 2, "max-thread-seconds": 2, "frozen-seconds": 2, "abandoned-seconds": 2}
HOST = "127.0.0.1"
WORKERS = 2
#: Anything that takes longer has hung.
PATIENCE_SECONDS = 120
#: How long the ends of a silenced connection stay open, unless the SDK or the server gives up first.
HALF_OPEN_SECONDS = 2.0


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.002)


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Server:
    def __init__(self, folder: Path, handler: str, flags: dict[str, Any], database: str | None) -> None:
        self.port = 0
        self.log = folder / "server.log"
        self.shared = database is not None
        flags = LIMITS | flags | ({"state-db": database} if database else {"state-dir": folder / "state"})
        self._arguments = [
            f"tally={HANDLERS}:{handler}",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]

    @property
    def url(self) -> str:
        return f"ws://{HOST}:{self.port}"

    async def start(self) -> None:
        """On the port and the state folder that it had before."""
        flags = "--device=cpu", f"--host={HOST}", f"--port={self.port}", f"--workers={WORKERS}"
        keys = {
            "STREAMPROC_ADMIN_KEYS": KEY,
            "STREAMPROC_API_KEYS": RIVAL_KEY,
            "STREAMPROC_STATE_SECRET": KEY,
        }
        with self.log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "streamproc", "serve", *flags, *self._arguments),
                env=server_environment() | keys,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        assert self.process.stdout is not None
        self.port = int((await self.process.stdout.readline()).rpartition(b":")[2])

    async def stop(self) -> int:
        self.process.terminate()
        return await self.process.wait()

    async def kill(self) -> None:
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    async def status(self, condition: Callable[[Any], object] = bool) -> Any:
        """The first status that meets the condition."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(status := await self._request("GET", "/v1/status")):
                await asyncio.sleep(0.02)
        return status

    async def share_out(self, streams: int) -> list[Any]:
        """Wait until every worker is ready and has its share of the streams. Returns the workers."""

        def placed(status: Any) -> bool:
            workers = status["workers"]
            ready = all(worker["state"] == "ready" for worker in workers)
            return ready and sum(worker["streams"] for worker in workers) == streams

        await self.status(placed)
        await self._request("POST", f"/v1/handlers/tally/scale?workers={WORKERS}")
        status = await self.status(
            lambda status: (
                placed(status) and min(w["streams"] for w in status["workers"]) >= streams // WORKERS
            )
        )
        return list(status["workers"])

    async def kill_worker(self, worker: Any, how: signal.Signals = signal.SIGKILL) -> None:
        """Returns once the server has noticed."""
        with contextlib.suppress(ProcessLookupError):  # a frame has killed it first
            os.kill(worker["pid"], how)
        await self.status(lambda status: all(each["pid"] != worker["pid"] for each in status["workers"]))

    async def _request(self, method: str, path: str) -> Any:
        def request() -> Any:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url, headers = f"http://{HOST}:{self.port}{path}", {"Authorization": f"Bearer {KEY}"}
            with opener.open(urllib.request.Request(url, headers=headers, method=method)) as reply:
                return json.load(reply)

        return await asyncio.to_thread(request)


class _End(asyncio.Protocol):
    """One of a relayed connection's two sockets. What it reads goes to the other."""

    transport: asyncio.Transport

    def __init__(self, other: "_End | None" = None) -> None:
        self.other = other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other is not None and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other is not None:
            self.other.transport.close()


class _ClientEnd(_End):
    def __init__(self, relay: "Relay") -> None:
        super().__init__()
        self._relay = relay
        self._early = b""
        self._joining = asyncio.ensure_future(self._join())

    async def _join(self) -> None:
        try:
            _, other = await asyncio.get_running_loop().create_connection(
                lambda: _End(self), HOST, self._relay.server.port
            )
        except OSError:
            return self.transport.abort()
        if self.transport.is_closing():
            return other.transport.abort()
        self.other = other
        self._relay.joined.add(self)
        self.data_received(self._early)

    def data_received(self, data: bytes) -> None:
        if self.other is None and not self._joining.done():
            self._early += data
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.joined.discard(self)
        super().connection_lost(exc)


class Relay:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.joined: set[_ClientEnd] = set()

    async def listen(self) -> str:
        self._listener = await asyncio.get_running_loop().create_server(lambda: _ClientEnd(self), HOST, 0)
        return f"ws://{HOST}:{self._listener.sockets[0].getsockname()[1]}"

    async def cut(self, silently: bool) -> None:
        """Close a connection at both ends, or leave both open and discard what they send."""
        await until(lambda: self.joined)
        self.joined.remove(near := random.choice(list(self.joined)))
        far = near.other
        assert far is not None
        near.other = far.other = None
        for end in (near, far):
            asyncio.get_running_loop().call_later(HALF_OPEN_SECONDS if silently else 0, end.transport.abort)
