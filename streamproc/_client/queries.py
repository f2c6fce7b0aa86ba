"""Questions that any of a client's servers can answer."""

import asyncio
from typing import Any

from streamproc import errors
from streamproc._client.endpoint import Endpoint
from streamproc._client.failover import Endpoints, all_failed

#: How long a server is waited for, where another can answer.
_HURRIED_SECONDS = 2.0


async def status(servers: Endpoints) -> dict[str, Any]:
    order, failures = sorted(servers.all, key=servers.shuns), []
    for server in order:
        try:
            return await server.status(None if server is order[-1] else _HURRIED_SECONDS)
        except errors.Unavailable as error:
            servers.note(server, answers=False)
            failures.append(error)
    raise all_failed(failures)


async def streams(servers: Endpoints, handler: str, search: str) -> list[dict[str, Any]]:
    """From every server that answers. A session that has moved is listed where its client is."""
    seconds = _HURRIED_SECONDS if len(servers.all) > 1 else None
    answers = await asyncio.gather(*(_pages(each, handler, search, seconds) for each in servers.all))
    if not (lists := [answer for answer in answers if isinstance(answer, list)]):
        raise all_failed([answer for answer in answers if isinstance(answer, errors.Error)])
    found = sorted((stream for each in lists for stream in each), key=lambda stream: stream["attached"])
    by_uid = {stream["uid"]: stream for stream in found}
    return sorted(by_uid.values(), key=lambda stream: (stream["handler"], stream["id"]))


async def _pages(
    server: Endpoint, handler: str, search: str, seconds: float | None
) -> list[dict[str, Any]] | errors.Error:
    found, query = [], {"handler": handler, "q": search, "after": ""}
    try:
        while query["after"] is not None:
            page = await server.streams(query, seconds)
            found += page["streams"]
            query["after"] = page["next"]
    except errors.Unavailable as error:
        return error
    return found
