"""What a client does apart from streams: status and listing, and drains and scales that it waits for."""

import asyncio
from collections.abc import Callable
from typing import Any

from streamproc._client.endpoint import Endpoint
from streamproc._client.failover import Endpoints, all_failed
from streamproc.errors import Error, SetupError, Unavailable

Status = dict[str, Any]

_POLL_SECONDS = 0.1
#: The timeout for an endpoint when another one can answer in its place.
_SHORT_TIMEOUT_SECONDS = 2.0


async def first_status(endpoints: Endpoints) -> Status:
    order, failures = sorted(endpoints.all, key=endpoints.failed_recently), []
    for endpoint in order:
        try:
            return await endpoint.status(None if endpoint is order[-1] else _SHORT_TIMEOUT_SECONDS)
        except Unavailable as error:
            endpoints.note(endpoint, answers=False)
            failures.append(error)
    raise all_failed(failures)


async def all_streams(endpoints: Endpoints, handler: str, search: str, errors: bool) -> list[dict[str, Any]]:
    """The streams of every endpoint that answers. One that has moved is listed where it is attached."""
    seconds = _SHORT_TIMEOUT_SECONDS if len(endpoints.all) > 1 else None
    query = {"handler": handler, "q": search, "errors": str(int(errors))}
    answers = await asyncio.gather(*(_pages(each, query, seconds) for each in endpoints.all))
    if not (lists := [answer for answer in answers if isinstance(answer, list)]):
        raise all_failed([answer for answer in answers if isinstance(answer, Error)])
    found = sorted((stream for each in lists for stream in each), key=lambda stream: stream["attached"])
    by_uid = {stream["uid"]: stream for stream in found if errors or stream["state"] != "failed"}
    return sorted(by_uid.values(), key=lambda stream: (stream["handler"], stream["id"]))


async def _pages(
    endpoint: Endpoint, query: dict[str, str], seconds: float | None
) -> list[dict[str, Any]] | Error:
    found, query = [], query | {"after": ""}
    try:
        while query["after"] is not None:
            page = await endpoint.streams(query, seconds)
            found += page["streams"]
            query["after"] = page["next"]
    except Unavailable as error:
        return error
    return found


async def drain(endpoint: Endpoint, worker_id: str, stop_first: bool) -> Status:
    status = await endpoint.drain(worker_id, stop_first)
    return await _settled(
        endpoint, status, lambda each: each["id"] != worker_id or each["state"] == "ready", draining=worker_id
    )


async def roll(endpoint: Endpoint, handler: str, stop_first: bool) -> Status:
    status = await endpoint.status()
    if handler not in status["handlers"]:
        raise SetupError(f"no handler {handler[:100]!r}; this server has: {', '.join(status['handlers'])}")
    ids = list(dict.fromkeys(each["id"] for each in status["workers"] if each["handler"] == handler))
    for done, worker_id in enumerate(ids):
        try:
            if any(each["id"] == worker_id for each in status["workers"]):  # a `scale` may have removed it
                status = await drain(endpoint, worker_id, stop_first)
        except Unavailable as error:
            raise Unavailable(f"after {done} of {len(ids)} workers, {error}") from None
    return status


async def scale(endpoint: Endpoint, handler: str, workers: int) -> Status:
    status = await endpoint.scale(handler, workers)
    # A client made by `local` from a class answers to any name.
    name = handler if handler in status["handlers"] else next(iter(status["handlers"]))
    return await _settled(
        endpoint,
        status,
        lambda each: each["handler"] != name or (each["state"] == "ready" and not each["leaving"]),
    )


async def _settled(
    endpoint: Endpoint, first: Status, is_settled: Callable[[Status], bool], draining: str = ""
) -> Status:
    status = first
    while unsettled := [worker["handler"] for worker in status["workers"] if not is_settled(worker)]:
        earlier = status["handlers"][unsettled[0]]["failed_starts"]
        await asyncio.sleep(_POLL_SECONDS)
        status = await endpoint.status()
        for worker in status["workers"]:
            if worker["id"] == draining and worker["drain_error"]:
                raise Unavailable(
                    f"{draining} goes on with its old code, because the new worker cannot start: "
                    f"{worker['drain_error']} (--stop-first replaces it anyway, and needs no room for both)"
                )
        if (handler := status["handlers"][unsettled[0]])["failed_starts"] > earlier:
            raise Unavailable(
                f"the new worker cannot start, and the server keeps trying: {handler['start_error']}"
            )
    return status
