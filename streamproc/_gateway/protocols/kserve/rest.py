"""KServe v2 over HTTP. A body is JSON, which binary tensors may follow."""

from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from streamproc import errors
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.kserve import models, tensors
from streamproc._gateway.protocols.kserve.tensors import KServeTensor
from streamproc._gateway.protocols.replies import CONVERTER
from streamproc._gateway.request import Refused, header, json_response
from streamproc._gateway.routes import CALLER, ENGINE, Route
from streamproc._protocol import codec, json_text

_JSON_LENGTH = "Inference-Header-Content-Length"
_Parameters = dict[str, bool | int | float | str]


class _RequestInput(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: _Parameters | None = None
    data: list[Any] | None = None


class _RequestedOutput(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _InferenceRequest(msgspec.Struct):
    inputs: list[_RequestInput]
    outputs: list[_RequestedOutput] | None = None
    parameters: _Parameters | None = None
    id: str | None = None


_decode_request = msgspec.json.Decoder(_InferenceRequest).decode


def routes() -> list[Route]:
    of_a_model = [
        ("GET", "", _metadata),
        ("GET", "/config", _config),
        ("GET", "/ready", _model_ready),
        ("POST", "/infer", _infer),
    ]
    return [
        exchange.route(_error_response, "GET", "/v2/health/live", _live, keyless=True),
        exchange.route(_error_response, "GET", "/v2/health/ready", _ready, keyless=True),
        exchange.route(_error_response, "GET", "/v2", _server_metadata),
        exchange.route(_error_response, "POST", "/v2/repository/index", _index),
        *(
            exchange.route(_error_response, method, f"/v2/models/{{handler}}{version}{rest}", answer)
            for version in ("", "/versions/{version}")
            for method, rest, answer in of_a_model
        ),
    ]


def fallback() -> Route:
    """For the rest of Triton's API, so that its client can read the refusal."""
    return exchange.route(_error_response, "*", "/v2/{other:.*}", _unsupported)


def _error_response(error: errors.Error, status: HTTPStatus) -> web.Response:
    if (explained := models.explained(error)) is not error:
        status = exchange.status_of(explained)
    return json_response({"error": str(explained)}, status)


async def _unsupported(request: web.Request) -> web.Response:
    raise Refused(HTTPStatus.NOT_FOUND, "this server does not have that part of Triton's API")


async def _live(request: web.Request) -> web.Response:
    return web.Response()


async def _ready(request: web.Request) -> web.Response:
    return web.Response(status=HTTPStatus.OK if request.app[ENGINE].healthy else HTTPStatus.BAD_REQUEST)


async def _model_ready(request: web.Request) -> web.Response:
    ready = models.is_ready(request.app[ENGINE], *_name_and_version(request))
    return web.Response(status=HTTPStatus.OK if ready else HTTPStatus.BAD_REQUEST)


async def _server_metadata(request: web.Request) -> web.Response:
    return json_response(models.server_metadata())


async def _index(request: web.Request) -> web.Response:
    return json_response(models.repository_index(request.app[ENGINE]))


async def _metadata(request: web.Request) -> web.Response:
    return json_response(_model(request).metadata())


async def _config(request: web.Request) -> web.Response:
    return json_response(_model(request).config())


def _name_and_version(request: web.Request) -> tuple[str, str]:
    return request.match_info["handler"], request.match_info.get("version", "")


def _model(request: web.Request) -> models.KServeModel:
    return models.KServeModel(request.app[ENGINE], *_name_and_version(request))


async def _infer(request: web.Request) -> web.Response:
    body, model = await exchange.read_body(request), _model(request)
    asked, inputs = _parse(body, header(request, _JSON_LENGTH), request.app[ENGINE].port.limits.max_elements)
    parameters = asked.parameters or {}
    wanted = {each.name: each.parameters or {} for each in asked.outputs or ()}
    for name, each in wanted.items():
        models.check_tensor_parameters(name, each)
    frame = model.request(request[CALLER], parameters, inputs, list(wanted))
    _, result = await exchange.begin(request, frame).result()

    outputs, binary = [], []
    for tensor in model.outputs(result.data, list(wanted)):
        output: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.array.shape,
        }
        if wanted.get(tensor.name, {}).get("binary_data", parameters.get("binary_data_output")):
            binary.append(tensor.as_binary())
            outputs.append(output | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            outputs.append(output | {"data": tensor.as_flat_values()})
    response = ({"id": asked.id} if asked.id else {}) | {
        "model_name": model.name,
        "model_version": models.VERSION,
        "outputs": outputs,
    }
    text = await request.app[CONVERTER].convert_data(codec.encode(response), frame.caller.space)
    if not binary:
        return web.Response(body=bytes(text), content_type="application/json")
    return web.Response(body=b"".join([bytes(text), *binary]), headers={_JSON_LENGTH: str(len(text))})


def _parse(body: bytes, json_length: str, max_elements: int) -> tuple[_InferenceRequest, list[KServeTensor]]:
    try:
        at = int(json_length or len(body))
        if not 0 <= at <= len(body):
            raise ValueError(f"{_JSON_LENGTH} is {at}, but the body has {len(body)} bytes")
        json_text.check_elements(text := body[:at], max_elements)
        asked = _decode_request(text)
    except json_text.TooManyElements as error:
        raise errors.TooLarge(f"{error}; send large tensors in binary") from None
    except codec.DECODE_ERRORS as error:
        raise errors.BadMessage(f"the request cannot be read: {str(error)[:200]}") from None
    inputs = []
    for each in asked.inputs:
        models.check_tensor_parameters(each.name, parameters := each.parameters or {})
        head, size = (each.name, each.datatype, each.shape), parameters.get("binary_data_size")
        if size is None and each.data is not None:
            inputs.append(tensors.from_values(*head, each.data, max_elements))
        elif type(size) is not int or size < 0 or each.data is not None:
            raise tensors.bad_input(each.name, "needs either data or a binary_data_size")
        elif at + size > len(body):
            raise tensors.bad_input(
                each.name, f"is cut off: the body has {len(body) - at} of its {size} bytes"
            )
        else:
            inputs.append(tensors.from_binary(*head, memoryview(body)[at : at + size], max_elements))
            at += size
    if at != len(body):
        raise errors.BadMessage(f"the body has {len(body) - at} bytes more than its inputs take")
    return asked, inputs
