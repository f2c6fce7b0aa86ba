"""KServe v2 over gRPC: the methods of Triton's service, with the messages that its own client has."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from streamproc import errors
from streamproc._engine.engine import Engine
from streamproc._engine.frame_request import FrameReply
from streamproc._gateway.access import WRONG_KEY_DELAY_SECONDS, Access, TooManyWrongKeys, bearer_key
from streamproc._gateway.grpc_socket import GrpcCall, GrpcStatus
from streamproc._gateway.logs import refusals
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.kserve import models, tensors
from streamproc._protocol import wire
from streamproc._router.record import Caller, StreamName
from streamproc._text import one_line

_SERVICE = "/inference.GRPCInferenceService/"
_STATUSES = {
    HTTPStatus.BAD_REQUEST: GrpcStatus.INVALID_ARGUMENT,
    HTTPStatus.FORBIDDEN: GrpcStatus.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: GrpcStatus.NOT_FOUND,
    HTTPStatus.CONFLICT: GrpcStatus.ALREADY_EXISTS,
    HTTPStatus.GONE: GrpcStatus.DATA_LOSS,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: GrpcStatus.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: GrpcStatus.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: GrpcStatus.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: GrpcStatus.DEADLINE_EXCEEDED,
}
#: The field that has a tensor's values, if they are not sent raw.
_CONTENTS = {"BOOL": "bool", "BYTES": "bytes", "FP32": "fp32", "FP64": "fp64"} | {
    f"{kind.upper()}{bits}": kind + ("64" if bits == 64 else "")
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}

#: By method: the fields of its response. The first two need no key.
_QUERIES: dict[str, Callable[[Engine, Any], dict[str, Any]]] = {
    "ServerLive": lambda engine, asked: {"live": True},
    "ServerReady": lambda engine, asked: {"ready": engine.healthy},
    "ServerMetadata": lambda engine, asked: models.server_metadata(),
    "RepositoryIndex": lambda engine, asked: {"models": models.repository_index(engine)},
    "ModelReady": lambda engine, asked: {"ready": models.is_ready(engine, asked.name, asked.version)},
    "ModelMetadata": lambda engine, asked: models.KServeModel(engine, asked.name, asked.version).metadata(),
    "ModelConfig": lambda engine, asked: {
        "config": models.KServeModel(engine, asked.name, asked.version).config()
    },
}
_KEYLESS = ("ServerLive", "ServerReady")
#: About the memory that a request takes besides its frame.
_REQUEST_BYTES = 2**12


def begin(engine: Engine, access: Access, call: GrpcCall) -> None:
    """Check the call's key, and give it to its method."""
    method, socket = (
        call.headers.get(b":path", b"").decode(errors="replace").removeprefix(_SERVICE),
        call.socket,
    )
    key = bearer_key(call.headers.get(b"authorization", b"").decode(errors="replace"))
    if (caller := access.caller_for(key)) is not None:
        socket.sockets.assign(socket, caller.space)
    elif method not in _KEYLESS:
        refused = access.refusal(key, socket.address)
        refusals.log(f"refused {socket.address} on gRPC: {refused}")
        delay = WRONG_KEY_DELAY_SECONDS if isinstance(refused, TooManyWrongKeys) else 0
        asyncio.get_running_loop().call_later(delay, call.finish, GrpcStatus.UNAUTHENTICATED, str(refused))
        return
    if method in _QUERIES:
        call.listener = _UnaryCall(call, partial(_query, engine, call, method))
    elif caller is None or method not in ("ModelInfer", "ModelStreamInfer"):
        call.finish(GrpcStatus.UNIMPLEMENTED, f"this server has no method {method[:100]!r}")
    elif reason := socket.sockets.refusal(socket):
        call.finish(GrpcStatus.RESOURCE_EXHAUSTED, reason)
    elif method == "ModelInfer":
        call.listener = _UnaryCall(call, partial(_infer, engine, call, caller))
    else:
        call.listener = _StreamingCall(engine, call, caller)


def _fail(call: GrpcCall, error: errors.Error) -> None:
    error = models.explained(error)
    if error.seq is None:
        refusals.log(f"refused {call.socket.address} on gRPC: {one_line(str(error))[:300]}")
    call.finish(_STATUSES.get(exchange.status_of(error), GrpcStatus.INTERNAL), str(error))


class _UnaryCall:
    """Gives a call's one message to `answer`."""

    def __init__(self, call: GrpcCall, answer: Callable[[bytes], None]) -> None:
        self._call, self._answer = call, answer

    def on_message(self, data: bytes) -> None:
        self._call.listener = None
        try:
            self._answer(data)
        except errors.Error as error:
            _fail(self._call, error)

    def on_end(self) -> None:
        _fail(self._call, errors.BadMessage("the call has no message"))

    def on_sent(self) -> None:
        pass


def _query(engine: Engine, call: GrpcCall, method: str, data: bytes) -> None:
    fields = _QUERIES[method](engine, _parse(getattr(messages, f"{method}Request"), data))
    call.send(ParseDict(fields, getattr(messages, f"{method}Response")()).SerializeToString())
    call.finish()


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise errors.BadMessage(f"the message is not a valid {kind.__name__}") from None


class _Inference:
    """One request, and what its responses repeat of it."""

    def __init__(self, engine: Engine, caller: Caller, asked: Any) -> None:
        self._model = model = models.KServeModel(engine, asked.model_name, asked.model_version)
        self._id, self._wanted = asked.id, [each.name for each in asked.outputs]
        for each in (*asked.inputs, *asked.outputs):
            if each.parameters:
                models.check_tensor_parameters(each.name, each.parameters)
        parameters = {
            name: getattr(value, field)
            for name, value in asked.parameters.items()
            if (field := value.WhichOneof("parameter_choice"))
        }
        self.frame = model.request(
            caller, parameters, _inputs(asked, engine.port.limits.max_elements), self._wanted
        )
        self.window = model.traits.window

    def respond(self, response: Any, data: Any) -> None:
        response.model_name, response.model_version, response.id = self._model.name, models.VERSION, self._id
        for tensor in self._model.outputs(data, self._wanted):
            response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.array.shape)
            response.raw_output_contents.append(tensor.as_binary())


def _inputs(asked: Any, max_elements: int) -> list[tensors.KServeTensor]:
    raw = asked.raw_input_contents
    if raw and len(raw) != len(asked.inputs):
        raise errors.BadFrame(f"the request has {len(asked.inputs)} inputs, and raw contents for {len(raw)}")
    inputs = []
    for index, each in enumerate(asked.inputs):
        head = each.name, each.datatype, tuple(each.shape)
        if raw:
            inputs.append(tensors.from_binary(*head, raw[index], max_elements))
            continue
        values = getattr(each.contents, f"{_CONTENTS.get(each.datatype, 'bytes')}_contents")
        if len(values) > max_elements:
            raise errors.TooLarge(f"an input has over {max_elements} values (--max-elements); send it raw")
        inputs.append(tensors.from_values(*head, list(values), max_elements))
    return inputs


def _infer(engine: Engine, call: GrpcCall, caller: Caller, data: bytes) -> None:
    inference = _Inference(engine, caller, _parse(messages.ModelInferRequest, data))
    inference.frame.traceparent = _traceparent(call)
    engine.requests.submit(inference.frame, _UnaryRequester(call, inference))


def _traceparent(call: GrpcCall) -> str:
    return call.headers.get(b"traceparent", b"").decode(errors="replace")


class _UnaryRequester(NamedTuple):
    call: GrpcCall
    inference: _Inference

    def partial(self, partial: wire.PartialResult) -> None:
        pass

    def reply(self, reply: FrameReply) -> None:
        try:
            self.inference.respond(response := messages.ModelInferResponse(), exchange.result_of(reply).data)
        except errors.Error as error:
            return _fail(self.call, error)
        self.call.send(response.SerializeToString())
        self.call.finish()


class _StreamingCall:
    """`ModelStreamInfer`. Its requests may be of any sequences, and an error ends none of them.

    A client may send far ahead, so it is slowed down where a unary call would be refused.
    """

    def __init__(self, engine: Engine, call: GrpcCall, caller: Caller) -> None:
        self._engine, self._call, self._caller = engine, call, caller
        #: Of the requests without a reply: how many each stream has, the streams with no room, and the bytes.
        self._unanswered: Counter[StreamName] = Counter()
        self._full: set[StreamName] = set()
        self._unanswered_bytes = 0
        self._client_is_done = False

    def on_message(self, data: bytes) -> None:
        id = ""
        try:
            id = (asked := _parse(messages.ModelInferRequest, data)).id
            inference = _Inference(self._engine, self._caller, asked)
        except errors.Error as error:
            self._send_error(id, error)
        else:
            frame = inference.frame
            frame.partials, frame.traceparent = True, _traceparent(self._call)
            self._unanswered[frame.name] += 1
            self._unanswered_bytes += _REQUEST_BYTES + len(frame.data or b"")
            if self._unanswered[frame.name] >= inference.window:
                self._full.add(frame.name)
            self._engine.requests.submit(frame, _StreamRequester(self, inference, id))
        self._pace()

    def on_end(self) -> None:
        self._client_is_done = True
        self._pace()

    def on_sent(self) -> None:
        self._pace()

    def _pace(self) -> None:
        held_bytes = max(self._unanswered_bytes, self._call.unsent_bytes)
        self._call.set_reading(not self._full and held_bytes < self._call.socket.limits.window_bytes)
        if self._client_is_done and not self._unanswered:
            self._call.finish()

    def send_partial(self, inference: _Inference, partial: wire.PartialResult) -> None:
        if self._call.unsent_bytes < exchange.MAX_UNREAD_PARTIAL_BYTES:
            with contextlib.suppress(errors.HandlerError):
                inference.respond(
                    (response := messages.ModelStreamInferResponse()).infer_response, partial.data
                )
                self._send(response, is_last=False)

    def send_reply(self, inference: _Inference, id: str, reply: FrameReply) -> None:
        name, response = inference.frame.name, messages.ModelStreamInferResponse()
        self._unanswered_bytes -= _REQUEST_BYTES + len(inference.frame.data or b"")
        self._unanswered[name] -= 1
        self._full.discard(name)
        if not self._unanswered[name]:
            del self._unanswered[name]
        try:
            inference.respond(response.infer_response, exchange.result_of(reply).data)
        except errors.Error as error:
            self._send_error(id, error)
        else:
            self._send(response, is_last=True)
        self._pace()

    def _send_error(self, id: str, error: errors.Error) -> None:
        response = messages.ModelStreamInferResponse(error_message=str(models.explained(error)))
        response.infer_response.id = id
        self._send(response, is_last=True)

    def _send(self, response: Any, is_last: bool) -> None:
        response.infer_response.parameters["triton_final_response"].bool_param = is_last
        self._call.send(response.SerializeToString())


class _StreamRequester:
    def __init__(self, stream: _StreamingCall, inference: _Inference, id: str) -> None:
        self._stream, self._inference, self._id = stream, inference, id
        self._next_index = 0

    def partial(self, partial: wire.PartialResult) -> None:
        # After a crash the frame starts over, and responses that were sent cannot be taken back.
        if partial.index >= self._next_index:
            self._next_index = partial.index + 1
            self._stream.send_partial(self._inference, partial)

    def reply(self, reply: FrameReply) -> None:
        self._stream.send_reply(self._inference, self._id, reply)
