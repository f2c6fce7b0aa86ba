"""The list of streams, in pages. A page is merged from those of each gateway's memory, and of the store."""

import base64
import heapq
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from streamproc._engine.stores.backend import SleeperQuery, SleepingSession
from streamproc._router.record import Caller, StreamName
from streamproc._router.router import Router
from streamproc._router.states import ASLEEP
from streamproc._router.stream_stats import NO_ERRORS, StreamStats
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
    #: Only the streams that have had an error.
    errors: bool = False

    def sleeper_query(self) -> SleeperQuery:
        """The same query, for the store. Raises if it is not valid."""
        if not 1 <= self.limit <= MAX_PAGE:
            raise SetupError(f"limit must be a number from 1 to {MAX_PAGE}, not {self.limit}")
        space, start = None if self.caller.admin else self.caller.space, _read_cursor(self.after)
        return SleeperQuery(space, self.handler, self.search.casefold(), start, self.limit + 1)


def page(router: Router, query: StreamQuery) -> Page:
    """A page of the streams in this process. Its total leaves out sleeping ones, which the store counts."""
    space, handler, search, start, limit = query.sleeper_query()
    registry, now = router.registry, router.clock()
    failed = {
        name: each
        for name, each in router.history.failed.items()
        if query.errors or each.stats.failing or not each.ended
    }
    names = [
        name
        for name in registry.names() | failed.keys()
        if space in (None, name.space) and handler in ("", name.handler) and search in name.id.casefold()
        if not query.errors or name in failed or registry[name].stats.has_failed
    ]

    def describe(name: StreamName) -> dict[str, Any]:
        session, earlier = registry.named(name), failed.get(name)
        return _combine(
            [each for each in (session and session.describe(), earlier and earlier.describe(now)) if each]
        )

    def is_asleep(name: StreamName) -> bool:
        return session.state is ASLEEP if (session := registry.named(name)) else not failed[name].ended

    following = heapq.nsmallest(limit, (name for name in names if _order(name) > start), key=_order)
    total = len(names) if query.errors else sum(not is_asleep(name) for name in names)
    return _page({name: describe(name) for name in following}, total, query)


def sleepers_page(sleepers: list[SleepingSession], total: int, query: StreamQuery) -> Page:
    idle = {"state": "asleep", "worker": None, "attached": False, "lag": 0.0, "viewers": 0}
    idle |= StreamStats(0).read(0)
    found = {
        name: {"handler": name.handler, "id": name.id, "uid": uid, "mode": "live" if live else "lossless"}
        | idle
        for name, uid, live in sleepers
    }
    return _page(found, total, query)


def merge(pages: list[Page], query: StreamQuery) -> Page:
    # Two gateways have a stream for a moment after a move, and the store has those that are asleep.
    copies: defaultdict[StreamName, list[dict[str, Any]]] = defaultdict(list)
    for stream in (stream for each in pages for stream in each["streams"]):
        copies[StreamName(stream.get("space", ""), stream["handler"], stream["id"])].append(stream)
    found = {name: _combine(each) for name, each in copies.items()}
    return _page(found, sum(each["total"] for each in pages), query, any(each["next"] for each in pages))


def _combine(copies: list[dict[str, Any]]) -> dict[str, Any]:
    """The liveliest of a stream's entries. If it has no errors, it gets those of an earlier one."""
    best = max(
        copies, key=lambda each: (each["attached"], each["worker"] is not None, each["state"] != "failed")
    )
    if best["last_error"] or not (failed := next((each for each in copies if each["last_error"]), None)):
        return best
    errors = {field: failed.get(field) for field in NO_ERRORS}
    return best | errors | {"failing": errors["failing"] and not best["results"]}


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
