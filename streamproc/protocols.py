"""Add routes to the server, as Deepgram's protocol does. docs/plug-ins.md has examples."""

from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from aiohttp import web

from streamproc._client.client import AsyncClient
from streamproc._gateway.protocols.conversation import Conversation
from streamproc._gateway.request import Refused
from streamproc._gateway.routes import CALLER, ENGINE, Route
from streamproc._run.embedded import Embedded

__all__ = ["Conversation", "Refused", "Route", "client", "shared"]

_T = TypeVar("_T")
_shared: WeakKeyDictionary[web.Application, dict[tuple[object, str | None], Any]] = WeakKeyDictionary()


def client(request: web.Request) -> AsyncClient:
    """A client of this very server, with the rights of the request's key. Use it in `async with`.

    A refusal such as `Overloaded` is raised at once, for the route to pass on.
    """
    return AsyncClient(Embedded(request.app[ENGINE], request[CALLER]), reconnect_for=0)


def shared(request: web.Request, make: Callable[[], _T], *, per_key: bool = False) -> _T:
    """This server's one result of `make`. A global would also be shared with servers on other loops.

    With `per_key` there is one for each API key, or for each group of keys that share their streams.
    """
    made, name = _shared.setdefault(request.app, {}), (make, request[CALLER].space if per_key else None)
    if name not in made:
        made[name] = make()
    return cast(_T, made[name])
