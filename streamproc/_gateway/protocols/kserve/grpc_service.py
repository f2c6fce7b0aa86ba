"""KServe v2 over gRPC: the methods of Triton's service, with the messages that its own client has."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from streamproc import errors
from streamproc._engine.engine import Engine
from streamproc._engine.frame_request import FrameReply
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.kserve import models, tensors
from streamproc._protocol import wire
from streamproc._router.record import Caller, StreamName

NAME = "inference.GRPCInferenceService"
#: A stream of requests is not read while it has this many without a response that has been sent.
_MAX_UNANSWERED = 1024
#: The field that has a tensor's values, if they are not sent raw.
_CONTENTS = {"BOOL": "bool", "BYTES": "bytes", "FP32": "fp32", "FP64": "fp64"} | {
    f"{kind.upper()}{bits}": kind + ("64" if bits == 64 else "")
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}

#: By method: the fields of its response. The first two need no key.
QUERIES: dict[str, Callable[[Engine, Any], dict[str, Any]]] = {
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
KEYLESS = ("ServerLive", "ServerReady")


async def query(method: str, engine: Engine, caller: Caller, data: bytes) -> bytes:
    fields = QUERIES[method](engine, _parse(getattr(messages, f"{method}Request"), data))
    response: bytes = ParseDict(fields, getattr(messages, f"{method}Response")()).SerializeToString()
    return response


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


async def infer(engine: Engine, caller: Caller, data: bytes) -> bytes:
    inference = _Inference(engine, caller, _parse(messages.ModelInferRequest, data))
    engine.requests.submit(inference.frame, waiting := exchange.Exchange())
    _, result = await waiting.result()
    inference.respond(response := messages.ModelInferResponse(), result.data)
    return bytes(response.SerializeToString())


class InferenceStream:
    """A call of `ModelStreamInfer`. Its requests may be of any sequences, and an error ends none of them."""

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self._engine, self._caller = engine, caller
        #: Encoded, each with whether it is its request's last. None ends the stream.
        self._responses: asyncio.Queue[tuple[bytes, bool] | None] = asyncio.Queue()
        self._unanswered = self._unsent_bytes = 0
        #: The requests that are with the engine, and their bytes.
        self._submitted: Counter[StreamName] = Counter()
        self._submitted_bytes = 0
        self._progress = asyncio.Event()

    async def read(self, requests: AsyncIterator[bytes]) -> None:
        try:
            async for data in requests:
                await self._take(data)
            await self._until(lambda: not self._unanswered)
        finally:
            self._responses.put_nowait(None)

    async def responses(self) -> AsyncIterator[bytes]:
        while (item := await self._responses.get()) is not None:
            yield item[0]
            self._unsent_bytes -= len(item[0])
            self._unanswered -= item[1]
            self._progress.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    async def _take(self, data: bytes) -> None:
        limit, id = self._engine.port.limits.window_bytes, ""
        await self._until(
            lambda: (
                self._unanswered < _MAX_UNANSWERED and max(self._submitted_bytes, self._unsent_bytes) < limit
            )
        )
        self._unanswered += 1
        try:
            id = (asked := _parse(messages.ModelInferRequest, data)).id
            inference = _Inference(self._engine, self._caller, asked)
        except errors.Error as error:
            return self._fail(id, error)
        # A client may send far ahead, so it is slowed down where an HTTP request would be refused.
        frame = inference.frame
        await self._until(lambda: self._submitted[frame.name] < inference.window)
        self._submitted[frame.name] += 1
        self._submitted_bytes += len(frame.data or b"")
        frame.partials = True
        self._engine.requests.submit(frame, _StreamRequester(self, inference, id))

    def add_partial(self, inference: _Inference, partial: wire.PartialResult) -> None:
        if self._unsent_bytes < exchange.MAX_UNREAD_PARTIAL_BYTES:
            with contextlib.suppress(errors.HandlerError):
                inference.respond(
                    (response := messages.ModelStreamInferResponse()).infer_response, partial.data
                )
                self._add(response, is_last=False)

    def add_reply(self, inference: _Inference, id: str, reply: FrameReply) -> None:
        name = inference.frame.name
        self._submitted_bytes -= len(inference.frame.data or b"")
        self._submitted[name] -= 1
        if not self._submitted[name]:
            del self._submitted[name]
        response = messages.ModelStreamInferResponse()
        try:
            inference.respond(response.infer_response, exchange.result_of(reply).data)
        except errors.Error as error:
            return self._fail(id, error)
        self._add(response, is_last=True)

    def _fail(self, id: str, error: errors.Error) -> None:
        response = messages.ModelStreamInferResponse(error_message=str(models.explained(error)))
        response.infer_response.id = id
        self._add(response, is_last=True)

    def _add(self, response: Any, is_last: bool) -> None:
        response.infer_response.parameters["triton_final_response"].bool_param = is_last
        self._responses.put_nowait((data := response.SerializeToString(), is_last))
        self._unsent_bytes += len(data)


class _StreamRequester:
    def __init__(self, stream: InferenceStream, inference: _Inference, id: str) -> None:
        self._stream, self._inference, self._id = stream, inference, id
        self._next_index = 0

    def partial(self, partial: wire.PartialResult) -> None:
        # After a crash the frame starts over, and responses that were sent cannot be taken back.
        if partial.index >= self._next_index:
            self._next_index = partial.index + 1
            self._stream.add_partial(self._inference, partial)

    def reply(self, reply: FrameReply) -> None:
        self._stream.add_reply(self._inference, self._id, reply)
