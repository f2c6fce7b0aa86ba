"""The gRPC port: its keys, its TLS and its limits, which are those of the HTTP port."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

# gRPC reads these when it is imported. Workers are started and never forked, so its hooks only add noise.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

from streamproc import errors
from streamproc._engine.engine import Engine
from streamproc._gateway.access import WRONG_KEY_DELAY_SECONDS, Access, TooManyWrongKeys, bearer_key
from streamproc._gateway.logs import refusals
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.kserve import grpc_service, models
from streamproc._gateway.tls import Certificate
from streamproc._router.limits import Limits
from streamproc._router.record import Caller
from streamproc._text import one_line

_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    HTTPStatus.GONE: grpc.StatusCode.DATA_LOSS,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}
#: An error's text travels in a header, and clients refuse more than 8 kB of those.
_MAX_DETAIL_BYTES = 2000
_CALLS_PER_CONNECTION = 1024

_Unary = Callable[[Engine, Caller, bytes], Awaitable[bytes]]


@contextlib.asynccontextmanager
async def grpc_server(
    engine: Engine, access: Access, address: str, port: int, certificate: Certificate | None
) -> AsyncIterator[int]:
    """Gives the port that it listens on."""
    if not 0 <= port < 2**16:
        raise errors.SetupError(f"--grpc-port must be from 0 to 65535, not {port}")
    server = grpc.aio.server(handlers=[_Methods(engine, access)], options=_options(engine.port.limits))
    target = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    try:
        if certificate is None:
            port = server.add_insecure_port(target)
        else:
            port = server.add_secure_port(target, _credentials(certificate))
    except RuntimeError:
        raise errors.SetupError(f"cannot listen for gRPC on {address} port {port}; is it in use?") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=1)


def _options(limits: Limits) -> list[tuple[str, int]]:
    def milliseconds(seconds: float) -> float:
        return seconds * 1000

    options = {
        # Otherwise a second server would share the port, and get some of the connections.
        "so_reuseport": 0,
        "max_receive_message_length": limits.max_message_bytes,
        "max_allowed_incoming_connections": limits.max_connections,
        "max_concurrent_streams": _CALLS_PER_CONNECTION,
        "server_handshake_timeout_ms": milliseconds(limits.open_seconds),
        "max_connection_idle_ms": milliseconds(limits.idle_seconds),
        "keepalive_time_ms": milliseconds(limits.keepalive_seconds),
        "keepalive_timeout_ms": milliseconds(limits.keepalive_seconds),
    }
    return [(f"grpc.{name}", int(min(value, 2**31 - 1))) for name, value in options.items()]


def _credentials(certificate: Certificate) -> Any:
    def current() -> Any:
        return grpc.ssl_server_certificate_configuration([certificate.key_and_chain])

    return grpc.dynamic_ssl_server_credentials(current(), current)


class _Methods(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine, self._access = engine, access
        self._unary: dict[str, _Unary] = {
            name: partial(grpc_service.query, name) for name in grpc_service.QUERIES
        }
        self._unary["ModelInfer"] = grpc_service.infer

    def service(self, call: Any) -> Any:
        """gRPC calls this before it reads a call's messages, so a caller without a key has none read."""
        name = call.method.removeprefix(f"/{grpc_service.NAME}/")
        key = bearer_key(
            ", ".join(value for each, value in call.invocation_metadata if each == "authorization")
        )
        caller = Caller() if name in grpc_service.KEYLESS else self._access.caller_for(key)
        if caller is None:
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, key))
        if name == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(partial(self._stream, caller))
        if name in self._unary:
            return grpc.unary_unary_rpc_method_handler(partial(self._answer, self._unary[name], caller))
        return None

    async def _refuse(self, key: bytes | None, requests: Any, context: Any) -> None:
        address = context.peer().rpartition(":")[0]
        refused = self._access.refusal(key, address)
        refusals.log(f"refused {address} on gRPC: {refused}")
        if isinstance(refused, TooManyWrongKeys):
            await asyncio.sleep(WRONG_KEY_DELAY_SECONDS)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refused))

    async def _answer(self, method: _Unary, caller: Caller, request: bytes, context: Any) -> bytes | None:
        try:
            return await method(self._engine, caller, request)
        except errors.Error as raised:
            error = models.explained(raised)
        if error.seq is None:
            refusals.log(f"refused a call on gRPC: {one_line(str(error))[:300]}")
        details = str(error).encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        await context.abort(_CODES.get(exchange.status_of(error), grpc.StatusCode.INTERNAL), details)
        return None

    async def _stream(self, caller: Caller, requests: AsyncIterator[bytes], context: Any) -> None:
        stream = grpc_service.InferenceStream(self._engine, caller)
        reader = asyncio.create_task(stream.read(requests))
        try:
            async for response in stream.responses():
                await context.write(response)
            await reader
        finally:
            reader.cancel()
