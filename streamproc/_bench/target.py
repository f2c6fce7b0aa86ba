"""A load on one handler of a streamproc server, sent through the SDK."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, TypeVar

from streamproc._bench.load import Call, Load, Measurement
from streamproc._bench.scripts import Script
from streamproc._client.client import AsyncClient, Mode, connect_async
from streamproc._client.session import AsyncSession
from streamproc._runtime import allow_many_sockets, keep_large_buffers, new_event_loop

T = TypeVar("T")


@dataclass(frozen=True)
class BenchTarget:
    url: str
    handler: str
    #: Gives a stream's script from its number.
    script: Callable[[int], Script]
    mode: Mode = "lossless"
    options: dict[str, Any] = field(default_factory=dict)
    api_key: str | None = None
    ssl: SSLContext | None = None

    async def measure(self, streams: int, load: Load) -> Measurement:
        """Open the streams, run the load on them, and give them up."""
        scripts = [self.script(number) for number in range(streams)]
        async with self.sessions(streams) as (client, sessions):
            drivers = (
                load.closed_loop(caller(session), script)
                if load.rate is None
                else load.fixed_rate(session.submit, script, phase=number / streams)
                for number, (session, script) in enumerate(zip(sessions, scripts, strict=True))
            )
            return await load.measure(drivers, functools.partial(self._totals, client))

    @contextlib.asynccontextmanager
    async def sessions(self, count: int) -> AsyncIterator[tuple[AsyncClient, list[AsyncSession]]]:
        # Random IDs, so that none of a live server's streams is replaced.
        client = connect_async(self.url, api_key=self.api_key, ssl=self.ssl)
        try:
            sessions = [
                client.session(self.handler, mode=self.mode, options=self.options) for _ in range(count)
            ]
            for opened in await asyncio.gather(*sessions, return_exceptions=True):
                if isinstance(opened, BaseException):
                    raise opened
            yield client, sessions
        finally:
            # A plain close would first work off whatever an overload left queued.
            await client._close(abort=True)

    async def _totals(self, client: AsyncClient) -> dict[str, float]:
        status = await client.status()
        totals = defaultdict(float, cpu_seconds=status["cpu_seconds"])
        for worker in status["workers"]:
            if worker["handler"] == self.handler:
                totals["cpu_seconds"] += worker["cpu_seconds"]
                totals["restarts"] += worker["restarts"]
                for name, method in worker["methods"].items():
                    totals[f"{name}.batches"] += method["batches"]
                    totals[f"{name}.items"] += method["items"]
        return totals


def caller(session: AsyncSession) -> Call:
    async def call(frame: Any) -> Any:
        future = await session.submit(frame)
        return await future.result()

    return call


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a load, with this process set up for many sockets and large frames."""
    keep_large_buffers()
    allow_many_sockets()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)
