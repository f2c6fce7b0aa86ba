"""A server reached over the network. No proxy is ever used."""

import asyncio
import errno
import http.client
import json
import logging
import os
import time
import weakref
from collections.abc import Coroutine, Sequence
from ssl import SSLCertVerificationError, SSLContext, SSLError, create_default_context
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from websockets import http11
from websockets.client import ClientProtocol
from websockets.uri import WebSocketURI

from streamproc import errors
from streamproc._client.endpoint import Channel, Target
from streamproc._client.multiplex import ClientMultiplexer
from streamproc._protocol.multiplex import MAX_NAME_LENGTH
from streamproc._websocket import Listener, WebSocket

_DIAL_SECONDS = 10.0
_EXPORT_SECONDS = 120.0
#: Thousands of sessions that redial at once must not swamp the server.
_MAX_DIALS = 128
#: How long a server or proxy that has no shared route is not asked for it again.
_UNSHARED_SECONDS = 60.0
_PAGE = 1000

_quiet = logging.getLogger("streamproc.websockets")
_quiet.setLevel(logging.WARNING)  # at debug level the library logs every header, keys included


class _DirectChannel(WebSocket):
    """A `Channel` that is a whole connection."""

    shared = False

    def __init__(self, core: ClientProtocol, request: http11.Request) -> None:
        super().__init__(core)
        self.answered: asyncio.Future[http11.Response] = asyncio.get_running_loop().create_future()
        self._lost, self._signs = False, 0
        core.send_request(request)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.flush()

    def start(self, listener: Listener) -> None:
        self.listener = listener
        if self._lost:
            asyncio.get_running_loop().call_soon(self.connection_lost, None)
        self.set_reading(True)

    def signs_of_life(self) -> int:
        self._signs, self.heard = self._signs + self.heard, False
        return self._signs

    def on_handshake(self, event: http11.Request | http11.Response) -> None:
        if isinstance(event, http11.Response) and not self.answered.done():
            self.set_reading(False)  # until `start` gives it a listener
            self.answered.set_result(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        super().connection_lost(exc)
        if not self.answered.done():
            self.answered.set_exception(ConnectionError("it closed the connection without an answer"))
            self.answered.exception()  # or asyncio logs it if the dial was given up


class _SharedConnection:
    """A multiplexer with the dial of its socket, so that streams can join while that is under way."""

    def __init__(self, dial: Coroutine[Any, Any, _DirectChannel]) -> None:
        self.loop = asyncio.get_running_loop()
        self.multiplexer = ClientMultiplexer(self.loop.call_soon, self._answer)
        #: The streams that have used this connection. A stream that dials again was refused or got no
        #: answer here, so it is given a new connection.
        self.targets: weakref.WeakSet[Target] = weakref.WeakSet()
        self.shares: asyncio.Future[bool] = self.loop.create_future()
        self._dialling = self.loop.create_task(dial)
        self._dialling.add_done_callback(self._dialled)

    def _dialled(self, dialling: asyncio.Task[_DirectChannel]) -> None:
        if dialling.cancelled() or dialling.exception() is not None:
            self.multiplexer.on_closed(False)
        elif self.multiplexer.closed:
            dialling.result().abort()
        else:
            self.multiplexer.connect(dialling.result())

    def _answer(self, shares: bool) -> None:
        self._dialling.cancel()
        self.shares.set_result(shares)


class Remote:
    """The `Endpoint` of one URL."""

    def __init__(self, url: str, api_key: str | None, ssl: SSLContext | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"ws://{url}")
            secure = parts.scheme in ("wss", "https")
            self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        except ValueError as error:
            raise errors.SetupError(f"the server's URL is not valid: {error}") from None
        if not self._host or parts.scheme not in ("ws", "wss", "http", "https"):
            raise errors.SetupError("the server's URL must look like ws://127.0.0.1:8765")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise errors.SetupError("an API key holds printable ASCII only")
        self._prefix = parts.path.rstrip("/")
        self._ssl = (ssl or create_default_context()) if secure else None
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._dials = asyncio.Semaphore(_MAX_DIALS)
        self._shared: _SharedConnection | None = None
        self._unshared_until = 0.0

    async def start(self) -> None:
        """Connections are made as streams need them."""

    async def dial(self, target: Target, share: bool) -> Channel:
        name = f"{quote(target.handler, safe='')}/{quote(target.stream_id, safe='')}"
        # An overlong name would end a shared connection for all its streams, so it is sent on its own.
        fits = max(len(target.handler), len(target.stream_id)) <= MAX_NAME_LENGTH
        share = share and fits and time.monotonic() >= self._unshared_until
        if share and (channel := await self._share(target)) is not None:
            return channel
        if target.watch:
            return await self._connect(f"/v1/watch/{name}", f"_binary=1&_options=1&_frames={target.frames:d}")
        socket = await self._connect(f"/v1/streams/{name}")
        if share:
            self._unshared_until = time.monotonic() + _UNSHARED_SECONDS
        return socket

    async def _share(self, target: Target) -> Channel | None:
        """A channel on the shared connection, or None on any failure. A direct dial then names the cause."""
        shared, loop = self._shared, asyncio.get_running_loop()
        if shared is None or shared.multiplexer.closed or target in shared.targets or shared.loop is not loop:
            shared = self._shared = _SharedConnection(self._connect("/v1/shared"))
        shared.targets.add(target)
        channel, shares = shared.multiplexer.channel(target), False
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                shares = await asyncio.shield(shared.shares)
        except TimeoutError:
            pass
        finally:
            if not shares:
                channel.abort()
        return channel if shares else None

    async def _connect(self, path: str, query: str = "") -> _DirectChannel:
        uri = WebSocketURI(self._ssl is not None, self._host, self._port, self._prefix + path, query)
        core = ClientProtocol(uri, max_size=None, logger=_quiet)
        request = core.connect()
        request.headers.update(self._headers)
        socket, loop = _DirectChannel(core, request), asyncio.get_running_loop()
        try:
            async with self._dials, asyncio.timeout(_DIAL_SECONDS):
                await loop.create_connection(lambda: socket, self._host, self._port, ssl=self._ssl)
                response = await socket.answered
            if core.handshake_exc is not None:
                raise self._refusal(response.status_code, response.body)
            if socket.transport.is_closing():
                raise ConnectionError("it closed the connection")
        except BaseException as error:
            if hasattr(socket, "transport"):
                socket.abort()
            if isinstance(error, OSError):
                raise self._unreachable(error) from None
            raise
        return socket

    async def status(self, seconds: float | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(self.request, "GET", "/v1/status", seconds)

    async def streams(self, query: dict[str, str], seconds: float | None) -> dict[str, Any]:
        path = f"/v1/streams?{urlencode(query | {'limit': _PAGE})}"
        return await asyncio.to_thread(self.request, "GET", path, seconds)

    async def drain(self, worker: str, stop_first: bool) -> dict[str, Any]:
        path = f"/v1/workers/{quote(worker, safe='')}/drain?stop_first={stop_first:d}"
        return await asyncio.to_thread(self.request, "POST", path)

    async def scale(self, handler: str, workers: int) -> dict[str, Any]:
        path = f"/v1/handlers/{quote(handler, safe='')}/scale?workers={workers:d}"
        return await asyncio.to_thread(self.request, "POST", path)

    def export(self, handler: str, stream_id: str, space: str | None) -> bytes:
        query = "" if space is None else f"?{urlencode({'_space': space})}"
        path = f"/v1/export/{quote(handler, safe='')}/{quote(stream_id, safe='', errors='replace')}{query}"
        return self._fetch("GET", path, _EXPORT_SECONDS)

    async def close(self) -> None:
        """A connection closes with its last stream."""

    def request(self, method: str, path: str, seconds: float | None = None) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = json.loads(self._fetch(method, path, seconds or _DIAL_SECONDS))
        except ValueError as error:
            raise self._unreachable(error) from None
        return answer

    def _fetch(self, method: str, path: str, seconds: float) -> bytes:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=seconds, context=self._ssl)
            if self._ssl
            else http.client.HTTPConnection(self._host, self._port, timeout=seconds)
        )
        try:
            connection.request(method, self._prefix + path, headers=self._headers)
            response = connection.getresponse()
            body = response.read()
            if response.status >= 300:
                raise self._refusal(response.status, body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        finally:
            connection.close()
        return body

    def _unreachable(self, error: Exception) -> errors.Error:
        where = f"the server at {self._host}:{self._port}"
        if isinstance(error, SSLCertVerificationError):
            return errors.SetupError(
                f"{where} has a certificate that is not trusted: {error.verify_message} "
                "(to trust a private one, use --ca-cert, or ssl= in the SDK)"
            )
        if isinstance(error, SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return errors.SetupError(f"{where} does not speak TLS; try ws://")
        refused = isinstance(error, ConnectionError) and error.errno
        cause = os.strerror(refused) if refused else str(error) or "it did not answer in time"
        if self._ssl is None and isinstance(error, ConnectionError) and refused != errno.ECONNREFUSED:
            cause += " (a server with TLS needs wss://)"
        return errors.Unavailable(f"cannot reach {where}: {cause}")

    def _refusal(self, status: int, body: bytes | bytearray) -> errors.Error:
        try:
            message = str(json.loads(body)["message"])
        except (ValueError, TypeError, KeyError):
            message = f"{self._host}:{self._port} answered with HTTP {status}; is it a streamproc server?"
        kind = (
            errors.Unauthorized
            if status in (401, 403)
            else errors.Unavailable
            if status >= 500
            else errors.SetupError
        )
        return kind(message)


def remotes(urls: str | Sequence[str], api_key: str | None, ssl: SSLContext | None) -> list[Remote]:
    """An endpoint for each URL in a list, or in a text with commas between them."""
    listed = [url.strip() for url in (urls.split(",") if isinstance(urls, str) else urls)]
    return [Remote(url, api_key, ssl) for url in dict.fromkeys(filter(None, listed)) or [""]]
