"""The console's static files: the page at `/`, and what it loads from `/console/`."""

from importlib import resources
from pathlib import PurePosixPath

from aiohttp import web

from streamproc._gateway.routes import Route

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
# `blob:` is a video file that the user picked. With trusted types required, no text can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def routes() -> list[Route]:
    """A route for each file, so that a request's text never becomes a path."""
    root = resources.files(__name__)
    return [
        _route(prefix + each.name, each.read_bytes())
        for prefix, folder in (("", root), ("client/", root / "client"))
        for each in folder.iterdir()
        if PurePosixPath(each.name).suffix in _TYPES
    ]


def _route(name: str, body: bytes) -> Route:
    headers = {
        "Content-Type": _TYPES[PurePosixPath(name).suffix],
        "Content-Security-Policy": _POLICY,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "same-origin",
    }

    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=body, headers=headers)

    # The page is served only at `/`, since its URLs are relative to that.
    return Route("GET", "/" if name == "index.html" else f"/console/{name}", answer, keyless=True)
