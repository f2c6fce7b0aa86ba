"""Changes to a server's workers, each followed until it is done."""

import asyncio
from collections.abc import Callable
from typing import Any

from streamproc._client.endpoint import Endpoint
from streamproc.errors import SetupError, Unavailable

Status = dict[str, Any]

_POLL_SECONDS = 0.1


async def drain(server: Endpoint, worker_id: str, stop_first: bool) -> Status:
    status = await server.drain(worker_id, stop_first)
    return await _settled(
        server, status, lambda each: each["id"] != worker_id or each["state"] == "ready", draining=worker_id
    )


async def roll(server: Endpoint, handler: str, stop_first: bool) -> Status:
    status = await server.status()
    if handler not in status["handlers"]:
        raise SetupError(f"no handler {handler[:100]!r}; this server has: {', '.join(status['handlers'])}")
    ids = list(dict.fromkeys(each["id"] for each in status["workers"] if each["handler"] == handler))
    for done, worker_id in enumerate(ids):
        try:
            if any(each["id"] == worker_id for each in status["workers"]):  # a `scale` may have removed it
                status = await drain(server, worker_id, stop_first)
        except Unavailable as error:
            raise Unavailable(f"after {done} of {len(ids)} workers, {error}") from None
    return status


async def scale(server: Endpoint, handler: str, workers: int) -> Status:
    status = await server.scale(handler, workers)
    # A client made by `local` from a class answers to any name.
    name = handler if handler in status["handlers"] else next(iter(status["handlers"]))
    return await _settled(
        server,
        status,
        lambda each: each["handler"] != name or (each["state"] == "ready" and not each["leaving"]),
    )


async def _settled(
    server: Endpoint, first: Status, is_settled: Callable[[Status], bool], draining: str = ""
) -> Status:
    status = first
    while unsettled := [worker["handler"] for worker in status["workers"] if not is_settled(worker)]:
        earlier = status["handlers"][unsettled[0]]["failed_starts"]
        await asyncio.sleep(_POLL_SECONDS)
        status = await server.status()
        for worker in status["workers"]:
            if worker["id"] == draining and worker.get("drain_error"):
                raise Unavailable(
                    f"{draining} goes on with its old code, because the new worker cannot start: "
                    f"{worker['drain_error']} (--stop-first replaces it anyway, and needs no room for both)"
                )
        if (handler := status["handlers"][unsettled[0]])["failed_starts"] > earlier:
            raise Unavailable(
                f"the new worker cannot start, and the server keeps trying: {handler['start_error']}"
            )
    return status
