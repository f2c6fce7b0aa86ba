"""NVIDIA Triton: the sequence batcher, the Python backend and gRPC."""

import contextlib
import itertools
import shutil
import sysconfig
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.peers import KEEP_LARGE_BUFFERS
from streamproc._bench.load import Call
from streamproc._bench.models import GRU_WIDTH, IMAGE_SHAPE, Array

TITLE = "Triton 2.51"
# This wheel carries the server, so no container is needed.
REQUIREMENTS = ["nvidia-pytriton==0.7.0"]
ENVIRONMENT = KEEP_LARGE_BUFFERS

# The frame's type and shape, the reply's type and length, and the reply's dtype.
TENSORS: dict[str, tuple[str, list[int], str, int, Any]] = {
    "gru": ("FP32", [GRU_WIDTH], "FP32", GRU_WIDTH, np.float32),
    "frames": ("UINT8", list(IMAGE_SHAPE), "INT64", 2, np.int64),
}

# The backend embeds a bare interpreter, which knows nothing of the venv. The venv goes first for its
# numpy 1: with numpy 2, this backend fills each input with its first value.
FIND_PACKAGES = "import site, sys; sys.path.insert(0, {0!r}); site.addsitedir({0!r})\n"

METHOD = "/inference.GRPCInferenceService/ModelInfer"
SEQUENCE_IDS = itertools.count(1)

# A queue delay, a second instance and a larger gRPC pool each measured no faster on two cores.
CONFIG = """
backend: "python"
max_batch_size: 64
input {{ name: "frame" data_type: TYPE_{0} dims: {1} }}
output {{ name: "reply" data_type: TYPE_{2} dims: [{3}] }}
instance_group {{ kind: KIND_CPU count: 1 }}
sequence_batching {{
  max_sequence_idle_microseconds: 60000000
  oldest {{ max_candidate_sequences: 256 max_queue_delay_microseconds: 0 }}
}}
"""


def command(workload: str, port: int, folder: Path) -> list[str]:
    add_model(workload, folder / "models")
    return server_command(folder, port)


def add_model(workload: str, models: Path) -> None:
    model = models / workload / "1"
    model.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "model.py")
    (model.parent / "config.pbtxt").write_text(CONFIG.format(*TENSORS[workload]))


def server_command(folder: Path, grpc_port: int, http_port: int | None = None) -> list[str]:
    """Serves the Python models in the folder's `models`. Call it in Triton's venv."""
    packages = Path(sysconfig.get_path("purelib"))
    triton = packages / "pytriton" / "tritonserver"
    backend = shutil.copytree(triton / "backends" / "python", folder / "backends" / "python")
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backend)
    for model in folder.glob("models/*/1/model.py"):
        model.write_text(FIND_PACKAGES.format(str(packages)) + model.read_text())
    return [
        "env",
        f"LD_LIBRARY_PATH={packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        str(triton / "bin" / "tritonserver"),
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={folder / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={folder.name}",
        "--backend-config=python,shm-default-byte-size=33554432",
        "--disable-auto-complete-config",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={grpc_port}",
        *(["--http-address=127.0.0.1", f"--http-port={http_port}"] if http_port else ["--allow-http=false"]),
        "--allow-metrics=false",
        "--allow-sagemaker=false",
        "--allow-vertex-ai=false",
        "--log-info=false",
        "--exit-timeout-secs=0",
    ]


@contextlib.asynccontextmanager
async def streams(workload: str, port: int, count: int) -> AsyncIterator[list[Call]]:
    """Bare gRPC calls with each request serialised in advance, which is far cheaper than tritonclient.

    Unary calls measured faster than streaming ones, and keep their order with one frame in flight.
    """
    import grpc
    from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

    frame_type, shape, _, _, reply_dtype = TENSORS[workload]
    size = int(np.prod(shape)) * (4 if frame_type == "FP32" else 1)

    def head(sequence: int, start: bool) -> bytes:
        """A request up to its last field's contents, which are the frame."""
        request = ModelInferRequest(model_name=workload, raw_input_contents=[bytes(size)])
        request.inputs.add(name="frame", datatype=frame_type, shape=[1, *shape])
        request.parameters["sequence_id"].int64_param = sequence
        if start:
            request.parameters["sequence_start"].bool_param = True
        return request.SerializeToString()[:-size]

    def caller(sequence: int) -> Call:
        heads = itertools.chain([head(sequence, True)], itertools.repeat(head(sequence, False)))

        async def call(frame: Array) -> Array:
            response = await infer(next(heads) + frame.data)
            return np.frombuffer(response.raw_output_contents[0], reply_dtype)

        return call

    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary(METHOD, response_deserializer=ModelInferResponse.FromString)
        yield [caller(next(SEQUENCE_IDS)) for _ in range(count)]
