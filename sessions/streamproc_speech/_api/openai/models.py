"""`/v1/models`, from which applications fill a menu or check a key."""

from http import HTTPStatus

from aiohttp import web

from streamproc.protocols import Refused
from streamproc_speech._api import HANDLER

#: A request may name any model, and gets the server's. Many applications look for the second name.
_MODELS = {
    name: {"id": name, "object": "model", "created": 0, "owned_by": "streamproc"}
    for name in (HANDLER, "whisper-1")
}


async def every(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": list(_MODELS.values())})


async def one(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in _MODELS:
        raise Refused(HTTPStatus.NOT_FOUND, f"there is no model {name[:60]!r}; use {' or '.join(_MODELS)}")
    return web.json_response(_MODELS[name])
