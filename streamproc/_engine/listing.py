"""The list of streams, in pages. A page is merged from those of each gateway's memory, and of the store."""

import base64
import heapq
from typing import Any, NamedTuple

import msgspec

from streamproc._engine.stores.backend import SleeperQuery, SleepingSession
from streamproc._router.record import Caller, StreamName
from streamproc._router.router import Router
from streamproc._router.states import ASLEEP
from streamproc._router.stream_stats import StreamStats
from streamproc.errors import SetupError

MAX_PAGE = 1000

Page = dict[str, Any]


class StreamQuery(NamedTuple):
    caller: Caller
    handler: str = ""
    search: str = ""
    limit: int = 100
    #: An earlier page's `next`. Streams that come and go meanwhile shift no other.
    after: str = ""

    def sleeper_query(self) -> SleeperQuery:
        """The same query, for the store. Raises if it is not valid."""
        if not 1 <= self.limit <= MAX_PAGE:
            raise SetupError(f"limit must be a number from 1 to {MAX_PAGE}, not {self.limit}")
        space, start = None if self.caller.admin else self.caller.space, _read_cursor(self.after)
        return SleeperQuery(space, self.handler, self.search.casefold(), start, self.limit + 1)


def page(router: Router, query: StreamQuery) -> Page:
    """A page of the streams in this process. Its total leaves out sleeping ones, which the store counts."""
    space, handler, search, start, limit = query.sleeper_query()
    names = [
        name
        for name in router.registry.names()
        if space in (None, name.space) and handler in ("", name.handler) and search in name.id.casefold()
    ]
    following = heapq.nsmallest(limit, (name for name in names if _order(name) > start), key=_order)
    total = sum(router.registry[name].state is not ASLEEP for name in names)
    return _page({name: router.registry[name].describe() for name in following}, total, query)


def sleepers_page(sleepers: list[SleepingSession], total: int, query: StreamQuery) -> Page:
    idle = {"state": "asleep", "worker": None, "attached": False, "lag": 0.0, "viewers": 0} | StreamStats(
        0
    ).read()
    found = {
        name: {"handler": name.handler, "id": name.id, "uid": uid, "mode": "live" if live else "lossless"}
        | idle
        for name, uid, live in sleepers
    }
    return _page(found, total, query)


def merge(pages: list[Page], query: StreamQuery) -> Page:
    found: dict[StreamName, dict[str, Any]] = {}
    for stream in (stream for each in pages for stream in each["streams"]):
        name = StreamName(stream.get("space", ""), stream["handler"], stream["id"])
        # Two gateways have a stream for a moment after a move, and the store has those that are asleep.
        if name not in found or stream["attached"]:
            found[name] = stream
    return _page(found, sum(each["total"] for each in pages), query, any(each["next"] for each in pages))


def _page(
    found: dict[StreamName, dict[str, Any]], total: int, query: StreamQuery, more: bool = False
) -> Page:
    shown, admin = sorted(found, key=_order)[: query.limit], query.caller.admin
    return {
        "streams": [found[name] | ({"space": name.space} if admin else {}) for name in shown],
        "total": total,
        "next": _cursor(shown[-1], admin) if more or len(found) > query.limit else None,
    }


def _order(name: StreamName) -> tuple[str, str, str]:
    return name.handler, name.id, name.space


def _cursor(name: StreamName, admin: bool) -> str:
    # A space is a hash of a key, so only admins see one. "~" sorts after any of them.
    place = _order(name if admin else name._replace(space="~"))
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(place)).decode()


def _read_cursor(cursor: str) -> tuple[str, str, str]:
    if not cursor:
        return "", "", ""
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor), type=tuple[str, str, str])
    except (ValueError, msgspec.MsgspecError):
        raise SetupError("after must be the `next` of an earlier page") from None
