"""The OpenAPI description of the server's own HTTP routes. A test holds it to the routes that exist."""

import re
from importlib.metadata import version
from typing import Any

from aiohttp import web

from streamproc._gateway.request import json_response
from streamproc._gateway.routes import Route

Json = dict[str, Any]

_TEXT, _FLAG, _ANY = {"type": "string"}, {"type": "boolean"}, Json()
_COUNT, _SECONDS = {"type": "integer", "minimum": 0}, {"type": "number", "minimum": 0}
_SWITCH = {"type": "integer", "enum": [0, 1]}


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _named(schema: str) -> Json:
    return {"$ref": f"#/components/schemas/{schema}"}


def _json(schema: Json = _ANY) -> Json:
    return {"application/json": {"schema": schema}}


_TENSOR = {"name": _TEXT, "datatype": _TEXT, "shape": _list({"type": "integer"})}
_TENSOR_WITH_DATA = _object(_TENSOR, data=_list(_ANY), parameters=_object({}, binary_data_size=_COUNT))
_SCHEMAS = {
    "Reply": _object({"uid": _TEXT, "seq": {"type": ["integer", "null"]}, "data": _ANY}, missing_from=_COUNT),
    "Error": _object(
        {"type": {"const": "error"}, "code": _TEXT, "message": _TEXT, "retryable": _FLAG},
        seq=_COUNT | {"description": "Set if this is the outcome of that frame, which left no trace."},
        retry_after=_SECONDS,
    ),
    "Refusal": _object({"message": _TEXT}),
    "InferenceRequest": _object(
        {
            "inputs": _list(_TENSOR_WITH_DATA),
            "parameters": _object(
                {"sequence_id": {"type": ["integer", "string"]}},
                sequence_start=_FLAG,
                sequence_end=_FLAG,
                timeout=_COUNT | {"description": "In microseconds."},
                binary_data_output=_FLAG,
            ),
        },
        id=_TEXT,
        outputs=_list(_object({"name": _TEXT}, parameters=_object({}, binary_data=_FLAG))),
    ),
    "InferenceResponse": _object(
        {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(_TENSOR_WITH_DATA)}, id=_TEXT
    ),
    "ModelMetadata": _object(
        {"name": _TEXT, "versions": _list(_TEXT), "platform": _TEXT}
        | dict.fromkeys(["inputs", "outputs"], _list(_object(_TENSOR)))
    ),
    "KServeError": _object({"error": _TEXT}),
    "TorchServeError": _object({"code": _COUNT, "type": _TEXT, "message": _TEXT}),
}
_FRAME = _json() | {"application/octet-stream": Json()}


def _parameter(name: str, schema: Json, description: str, place: str = "query") -> Json:
    return {"name": name, "in": place, "schema": schema, "description": description}


_OPTIONS = _parameter(
    "options", {"type": "object", "additionalProperties": _TEXT}, "The handler's options, for a new stream."
)


def _operation(
    summary: str,
    reply: Json | None,
    *parameters: Json,
    body: Json | None = None,
    error: str = "Refusal",
    status: str = "200",
    keyless: bool = False,
) -> Json:
    responses = {
        status: {"description": "Success."} | ({"content": reply} if reply else {}),
        "default": {"description": "An error.", "content": _json(_named(error))},
    }
    return (
        {"summary": summary, "parameters": list(parameters), "responses": responses}
        | ({"requestBody": {"required": True, "content": body}} if body else {})
        | ({"security": []} if keyless else {})
    )


def _frames() -> dict[str, Json]:
    seq = _parameter("_seq", _COUNT, "The frame's number, from 0. A repeat gets the first answer again.")
    send = _operation(
        "Apply one frame to a stream",
        _json(_named("Reply")) | {"text/event-stream": {"schema": _TEXT}},
        _parameter("_start", _SWITCH, "1 opens the stream, which must not exist."),
        seq,
        _parameter("_timeout", _SECONDS, "After this many seconds the frame fails, and leaves no trace."),
        _OPTIONS,
        body=_FRAME,
        error="Error",
    )
    after = _parameter("_seq", _COUNT, "The number of frames that come before it.")
    close = _operation(
        "Close a stream, and get its final result", _json(_named("Reply")), after, error="Error"
    )
    return {"/v1/frames/{handler}/{id}": {"post": send, "delete": close}}


def _kserve() -> dict[str, Json]:
    def get(summary: str, reply: Json | None, keyless: bool = False) -> Json:
        return {"get": _operation(f"KServe: {summary}", reply, error="KServeError", keyless=keyless)}

    binary = {"application/octet-stream": Json()}
    infer = _operation(
        "KServe: one request of a sequence",
        _json(_named("InferenceResponse")) | binary,
        _parameter(
            "Inference-Header-Content-Length", _COUNT, "The JSON's length, if tensors follow it.", "header"
        ),
        body=_json(_named("InferenceRequest")) | binary,
        error="KServeError",
    )
    of_a_model = {
        "": get("a model's tensors", _json(_named("ModelMetadata"))),
        "/config": get("a model's configuration, in Triton's form", _json()),
        "/ready": get("whether a model has a ready worker", None),
        "/infer": {"post": infer},
    }
    return {
        "/v2": get("the server's name, version and extensions", _json()),
        "/v2/health/live": get("whether the server runs", None, keyless=True),
        "/v2/health/ready": get("whether the server is healthy", None, keyless=True),
        "/v2/repository/index": {"post": _operation("KServe: the models", _json(), error="KServeError")},
    } | {
        f"/v2/models/{{handler}}{versioned}{rest}": item
        for versioned in ("", "/versions/{version}")
        for rest, item in of_a_model.items()
    }


def _torchserve() -> dict[str, Json]:
    predict = _operation(
        "TorchServe: one request of a sequence",
        _FRAME | {"text/plain": {"schema": _TEXT}},
        _parameter(
            "ts_request_sequence_id", _TEXT, "Without it, the reply's header has a new one.", "header"
        ),
        _parameter("ts_request_sequence_start", _FLAG, "The sequence must be new.", "header"),
        _parameter("ts_request_sequence_end", _FLAG, "Close the sequence after this request.", "header"),
        _OPTIONS,
        body=_FRAME | {"multipart/form-data": Json()},
        error="TorchServeError",
    )
    ping = _operation("TorchServe: health", _json(), error="TorchServeError", keyless=True)
    paths = ["/predictions/{handler}", "/predictions/{handler}/{version}"]
    return {"/ping": {"get": ping}} | {path: {"post": predict, "put": predict} for path in paths}


def _operations() -> dict[str, Json]:
    streams = [
        _parameter("handler", _TEXT, "Only this handler's."),
        _parameter("q", _TEXT, "Only those whose ID has this text."),
        _parameter("limit", _COUNT, "The size of a page."),
        _parameter("after", _TEXT, "Where the previous page ended."),
        _parameter("errors", _SWITCH, "1 lists only those that have had an error."),
    ]
    stop_first = _parameter("stop_first", _SWITCH, "1 stops the worker before its successor starts.")
    workers = _parameter("workers", _COUNT, "How many.") | {"required": True}
    return {
        "/healthz": {"get": _operation("Health; 503 if the server is not healthy", _json(), keyless=True)},
        "/metrics": {"get": _operation("Prometheus metrics", {"text/plain": {"schema": _TEXT}})},
        "/openapi.json": {"get": _operation("This description", _json(), keyless=True)},
        "/v1/status": {"get": _operation("Handlers, workers and the store", _json())},
        "/v1/streams": {"get": _operation("A page of the streams", _json(), *streams)},
        "/v1/export/{handler}/{id}": {
            "get": _operation(
                "A stream's snapshots and frames, for `streamproc replay`",
                {"application/octet-stream": Json()},
                _parameter("_space", _TEXT, "Needed only if several spaces have this ID."),
            )
        },
        "/v1/workers/{worker}/drain": {
            "post": _operation("Replace a worker", _json(), stop_first, status="202")
        },
        "/v1/handlers/{handler}/scale": {
            "post": _operation("Set the number of workers", _json(), workers, status="202")
        },
    }


def description() -> Json:
    paths = _frames() | _kserve() | _torchserve() | _operations()

    def in_path(path: str) -> list[Json]:
        names = re.findall(r"{(\w+)}", path)
        return [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in names]

    return {
        "openapi": "3.1.0",
        "info": {
            "title": "streamproc",
            "version": version("streamproc"),
            "description": "The websockets, and the routes that plug-ins add, are not described here.",
        },
        "paths": {path: item | {"parameters": in_path(path)} for path, item in paths.items()},
        "components": {"schemas": _SCHEMAS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def route() -> Route:
    async def answer(request: web.Request) -> web.Response:
        return json_response(description())

    return Route("GET", "/openapi.json", answer, keyless=True)
