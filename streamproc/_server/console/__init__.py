"""The console's static files: the page at `/`, and what it loads from `/console/`."""

from functools import cache
from http import HTTPStatus
from importlib import resources
from pathlib import PurePosixPath

from websockets.datastructures import Headers
from websockets.http11 import Response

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


def file(path: list[str]) -> Response | None:
    """The answer to a GET of this path, or None if it is not one of the console's."""
    match path:
        case [""]:
            name = "index.html"
        # The page's relative URLs work from `/` alone.
        case ["console", name] if name != "index.html":
            pass
        case _:
            return None
    if (body := _files().get(name)) is None:
        return None
    headers = {
        "Content-Type": _TYPES[PurePosixPath(name).suffix],
        "Content-Length": str(len(body)),
        "Content-Security-Policy": _POLICY,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
    }
    return Response(HTTPStatus.OK.value, HTTPStatus.OK.phrase, Headers(headers), body)


@cache
def _files() -> dict[str, bytes]:
    """Read once, so a request's text never becomes a path."""
    entries = resources.files(__name__).iterdir()
    return {each.name: each.read_bytes() for each in entries if PurePosixPath(each.name).suffix in _TYPES}
