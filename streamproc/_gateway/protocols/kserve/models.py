"""A handler as a KServe model, whatever the transport: its description, its requests and its outputs."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from msgspec import Raw

from streamproc import errors
from streamproc._engine.engine import Engine
from streamproc._engine.frame_request import FrameRequest
from streamproc._gateway.protocols.kserve.tensors import KServeTensor, bad_input, from_result
from streamproc._protocol import codec, link
from streamproc._router import admission
from streamproc._router.record import Caller, StreamName

#: A handler has no versions. This is the one that Triton would give it.
VERSION = "1"
#: The name of the one output of a result that is not a map.
_LONE_OUTPUT = "output"
_RESERVED_PARAMETERS = {
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "timeout",
    "priority",
    "binary_data_output",
}
_UNSUPPORTED_PARAMETERS = {"shared_memory_region", "classification"}


def server_metadata() -> dict[str, Any]:
    extensions = ["sequence", "binary_tensor_data", "parameters", "model_configuration"]
    return {"name": "streamproc", "version": version("streamproc"), "extensions": extensions}


def repository_index(engine: Engine) -> list[dict[str, str]]:
    return [
        {"name": name, "version": VERSION, "state": "READY" if is_ready(engine, name, "") else "UNAVAILABLE"}
        for name in engine.router.pools
    ]


def is_ready(engine: Engine, name: str, asked_version: str) -> bool:
    pool = engine.router.pools.get(name)
    return pool is not None and asked_version in ("", VERSION) and pool.healthy and not engine.router.stopping


def explained(error: errors.Error) -> errors.Error:
    """As Triton does, count a request for a sequence that has not begun as a wrong argument."""
    if isinstance(error, errors.UnknownStream):
        return errors.BadMessage(f"{error}; the first request of a sequence must specify the START flag")
    return error


def check_tensor_parameters(name: str, parameters: Mapping[str, Any]) -> None:
    if unsupported := _UNSUPPORTED_PARAMETERS.intersection(parameters):
        raise errors.BadMessage(
            f"the tensor {name[:100]!r} asks for {min(unsupported)}, which is not supported"
        )


class KServeModel:
    """Raises if there is no such handler, or if it is not ready."""

    def __init__(self, engine: Engine, name: str, asked_version: str) -> None:
        self.name = name
        self._pool, self.traits = admission.check_pool(engine.router.pools, name, engine.router.stopping)
        if asked_version not in ("", VERSION):
            raise errors.UnknownHandler(f"{name!r} has only version {VERSION}, not {asked_version[:20]!r}")

    def metadata(self) -> dict[str, Any]:
        def described(signature: link.Signature | None) -> list[dict[str, Any]]:
            tensors = (signature or {}).items()
            return [{"name": name, "datatype": kind, "shape": shape} for name, (kind, shape) in tensors]

        inputs, outputs = described(self.traits.kserve_inputs), described(self.traits.kserve_outputs)
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "streamproc",
            "inputs": inputs,
            "outputs": outputs,
        }

    def config(self) -> dict[str, Any]:
        """Its `max_batch_size` is 0, which says that shapes are whole: a request's tensors are not split."""

        def described(signature: link.Signature | None) -> list[dict[str, Any]]:
            return [
                {"name": name, "data_type": f"TYPE_{'STRING' if kind == 'BYTES' else kind}", "dims": shape}
                for name, (kind, shape) in (signature or {}).items()
            ]

        return {
            "name": self.name,
            "backend": "streamproc",
            "max_batch_size": 0,
            "input": described(self.traits.kserve_inputs),
            "output": described(self.traits.kserve_outputs),
            "sequence_batching": {
                "max_sequence_idle_microseconds": int(min(self._pool.keep_seconds, 1e9) * 1e6)
            },
        }

    def request(
        self,
        caller: Caller,
        parameters: Mapping[str, Any],
        inputs: Sequence[KServeTensor],
        outputs: Sequence[str],
    ) -> FrameRequest:
        for name, value in parameters.items():
            if isinstance(value, int) and not -(2**63) <= value < 2**64:
                raise errors.BadMessage(f"the parameter {name[:100]!r} does not fit in 64 bits")
        id = _parameter(parameters, "sequence_id", (int, str), "")
        if not id:
            raise errors.BadMessage(f"a request to {self.name!r} needs a sequence_id that is not 0 or empty")
        start = _parameter(parameters, "sequence_start", (bool,), False)
        microseconds = _parameter(parameters, "timeout", (int,), 0)
        self._check_inputs(inputs)
        if (declared := self.traits.kserve_outputs) is not None and (unknown := set(outputs) - set(declared)):
            raise errors.BadFrame(
                f"{self.name!r} has no output {min(unknown)[:100]!r}; it has: {', '.join(declared)}"
            )
        names = parameters.keys() - _RESERVED_PARAMETERS if start else ()
        return FrameRequest(
            caller,
            StreamName(caller.space, self.name, str(id)),
            codec.encode({tensor.name: tensor.as_value() for tensor in inputs}),
            start="always" if start else "never",
            options=codec.encode(
                {name: parameters[name] for name in sorted(names) if not name.startswith("triton_")}
            ),
            end=_parameter(parameters, "sequence_end", (bool,), False),
            timeout=microseconds / 1e6 if microseconds > 0 else None,
        )

    def _check_inputs(self, inputs: Sequence[KServeTensor]) -> None:
        names, declared = {tensor.name for tensor in inputs}, self.traits.kserve_inputs
        if len(names) < len(inputs):
            raise errors.BadFrame("two of the request's inputs have the same name")
        if declared is None:
            return
        for tensor in inputs:
            if tensor.name not in declared:
                raise bad_input(tensor.name, f"is not one of the model's: {', '.join(declared)}")
            (datatype, shape), given = declared[tensor.name], tensor.array.shape
            if tensor.datatype != datatype:
                raise bad_input(tensor.name, f"has the datatype {tensor.datatype}, but must have {datatype}")
            if len(given) != len(shape) or any(a not in (-1, b) for a, b in zip(shape, given, strict=True)):
                raise bad_input(tensor.name, f"has the shape {list(given)}, but must have {shape}")
        if missing := declared.keys() - names:
            raise bad_input(min(missing), "is missing")

    def outputs(self, data: Raw, wanted: Sequence[str]) -> list[KServeTensor]:
        """Those that are `wanted`, or all if none is named. Any that the result lacks is left out."""
        declared = self.traits.kserve_outputs or {}
        try:
            if not isinstance(result := codec.decode(data), dict):
                result = {next(iter(declared), _LONE_OUTPUT): result}
            values = {str(name): value for name, value in result.items() if value is not None}
            return [
                from_result(name, values[name], declared[name][0] if name in declared else None)
                for name in dict.fromkeys(wanted or values)
                if name in values
            ]
        except codec.DECODE_ERRORS as error:
            raise errors.HandlerError(f"the result cannot be sent as tensors: {error}") from None


def _parameter(parameters: Mapping[str, Any], name: str, types: tuple[type, ...], default: Any) -> Any:
    if type(value := parameters.get(name, default)) not in types:
        wanted = " or ".join(kind.__name__ for kind in types)
        raise errors.BadMessage(f"the parameter {name} must be {wanted}, not {type(value).__name__}")
    return value
