"""Triton's own clients, of both kinds. benchmarks/serving/kserve compares with Triton itself."""

import itertools
import json
import queue
import shutil
import signal
import socket

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.gateway.requests.clients import HttpStream, ask
from tests.gateway.requests.handlers import TOTAL
from tests.gateway.test_tls import make_certificate
from tests.servers import PATIENCE, cli, eventually

IDS = itertools.count(1)
ONES = np.ones((1, 2), np.int32)


class Client:
    def __init__(self, server, kind, **settings):
        self.api, self.is_grpc = getattr(tritonclient, kind), kind == "grpc"
        self.real = self.api.InferenceServerClient(
            server.grpc if self.is_grpc else f"127.0.0.1:{server.port}", **settings
        )

    def tensor(self, name, array, **how):
        datatype = np_to_triton_dtype(array.dtype)
        return self.api.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, **how)

    def add(self, id, array=ONES, start=False, end=False, model="total", **more):
        inputs = array if isinstance(array, list) else [self.tensor("INPUT", array)]
        return self.real.infer(model, inputs, sequence_id=id, sequence_start=start, sequence_end=end, **more)

    def total(self, *args, **kwargs):
        return self.add(*args, **kwargs).as_numpy("TOTAL").tolist()

    def refusal(self, *args, **kwargs):
        """Its HTTP status or gRPC code, and its text."""
        with pytest.raises(InferenceServerException) as caught:
            self.add(*args, **kwargs)
        return caught.value.status().removeprefix("StatusCode."), caught.value.message()

    def get(self, what, *args):
        return getattr(self.real, f"get_{what}")(*args, **{"as_json": True} if self.is_grpc else {})


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    client = Client(server, request.param)
    yield client
    client.real.close()


@pytest.mark.parametrize("name", [int, "sequence {} é".format], ids=["number", "text"])
def test_a_sequence_has_its_own_state_from_start_to_end(client, name):
    one, other = name(next(IDS)), name(next(IDS))
    assert client.total(one, start=True) == [1, 1]
    assert client.total(other, start=True, parameters={"start": 10}, model_version="1") == [11, 11]
    result = client.add(one, np.array([[1, 2], [3, 4]], np.int32), end=True)
    assert [(each.dtype, each.tolist()) for each in map(result.as_numpy, ["TOTAL", "COUNT"])] == [
        (np.int32, [5, 7]),
        (np.int64, [2]),
    ]
    assert "START flag" in client.refusal(one)[1]
    assert (client.total(one, start=True, end=True), client.total(other)) == ([1, 1], [12, 12])


def test_health_and_metadata(client):
    real = client.real
    assert real.is_server_live() and real.is_server_ready() and real.is_model_ready("total", "1")
    assert not real.is_model_ready("other") and not real.is_model_ready("total", "2")
    assert "sequence" in client.get("server_metadata")["extensions"]
    (described,) = client.get("model_metadata", "total")["inputs"]
    assert (described["name"], described["datatype"], list(map(int, described["shape"]))) == (
        "INPUT",
        "INT32",
        [-1, 2],
    )
    assert "TYPE_INT64" in json.dumps(client.get("model_config", "total"))
    assert "loose" in json.dumps(client.get("model_repository_index"))


@pytest.mark.parametrize(
    ("make", "statuses", "cause"),
    [
        (
            lambda c: {"array": np.ones((1, 3), np.int32)},
            "400 INVALID_ARGUMENT",
            "shape [1, 3], but must have [-1, 2]",
        ),
        (lambda c: {"array": np.ones(2, np.int32), "end": True}, "400 INVALID_ARGUMENT", "shape [2]"),
        (
            lambda c: {"array": np.ones((1, 2), np.float32)},
            "400 INVALID_ARGUMENT",
            "FP32, but must have INT32",
        ),
        (lambda c: {"array": [c.tensor("OTHER", ONES)]}, "400 INVALID_ARGUMENT", "'OTHER' is not one of"),
        (lambda c: {"array": []}, "400 INVALID_ARGUMENT", "'INPUT' is missing"),
        (lambda c: {"array": [c.tensor("INPUT", ONES)] * 2}, "400 INVALID_ARGUMENT", "the same name"),
        (
            lambda c: {"array": [c.tensor("INPUT", ONES).set_shape([2, 2])]},
            "400 INVALID_ARGUMENT",
            "has 8 bytes",
        ),
        (lambda c: {"outputs": [c.api.InferRequestedOutput("X")]}, "400 INVALID_ARGUMENT", "no output 'X'"),
        (
            lambda c: {"outputs": [c.api.InferRequestedOutput("TOTAL", class_count=1)]},
            "400 INVALID_ARGUMENT",
            "classification",
        ),
        (lambda c: {"id": 0}, "400 INVALID_ARGUMENT", "needs a sequence_id"),
        (lambda c: {"start": True}, "409 ALREADY_EXISTS", "in use"),
        (lambda c: {"model": "other"}, "404 NOT_FOUND", "no handler 'other'"),
        (lambda c: {"model_version": "2"}, "404 NOT_FOUND", "only version 1"),
        (lambda c: {"array": -ONES, "end": True}, "500 INTERNAL", "ValueError: a negative número"),
    ],
)
def test_a_bad_request_names_its_cause_and_changes_nothing(client, make, statuses, cause):
    client.add(id := next(IDS), start=True)
    status, message = client.refusal(**{"id": id} | make(client))
    assert status in statuses.split() and cause in message
    assert client.total(id, end=True) == [2, 2]


@pytest.mark.parametrize("form", ["http", "json", "grpc"])
def test_every_datatype_comes_back_as_it_went(server, form):
    client, how = (
        Client(server, form.replace("json", "http")),
        {"binary_data": False} if form == "json" else {},
    )
    arrays = [np.array([[np.iinfo(kind).min, np.iinfo(kind).max]], kind) for kind in "bBhHiIlL"]
    arrays += [np.array([0.1, -2], kind) for kind in "efd?"] + [np.zeros((2, 0), "f")]
    arrays += [np.array([["é".encode(), b""], [b"a", b"b"]], object)]
    inputs = [client.tensor(str(number), array, **how) for number, array in enumerate(arrays)]
    outputs = [client.api.InferRequestedOutput(str(number), **how) for number in range(len(arrays))]
    result = client.add(next(IDS), inputs, True, True, "loose", outputs=outputs)
    for number, array in enumerate(arrays):
        back = result.as_numpy(str(number))
        back = np.vectorize(str.encode, "O")(back) if form == "json" and array.dtype.kind == "O" else back
        assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())


def test_what_is_not_supported_is_refused_in_the_clients_terms(client):
    with pytest.raises(InferenceServerException, match=r"this server (does not have|has no)"):
        client.real.get_inference_statistics("total")


def test_a_result_of_plain_values_becomes_tensors(client):
    result = client.add(next(IDS), [client.tensor("PLAIN", ONES)], True, True, "loose")
    outputs = [result.as_numpy(name).tolist() for name in ("number", "text", "rows", "tracks")]
    assert (
        outputs == [[1.5], ["é".encode()], [[1, 2]], [b'[{"id":7}]']] and result.as_numpy("nothing") is None
    )


def test_large_and_compressed_tensors(client):
    array = np.random.default_rng(0).integers(0, 256, 3 * 2**20, np.uint8)
    for how in ({}, {"request_" * (not client.is_grpc) + "compression_algorithm": "deflate"}):
        result = client.add(next(IDS), [client.tensor("X", array)], True, True, "loose", **how)
        assert np.array_equal(result.as_numpy("X"), array)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ({"data": [1, 2.5]}, "not an array of INT32"),
        ({"data": [1, "2"]}, "not an array of INT32"),
        ({"data": [1, 2**31]}, "not an array of INT32"),
        ({"data": [[1], [2, 3]]}, "not an array of INT32"),
        ({"data": json.loads("[" * 40 + "1, 2" + "]" * 40)}, "not an array of INT32"),
        ({"data": [1, 2, 3]}, "has 3 elements"),
        ({"data": [], "shape": [-1, 2]}, "impossible shape"),
        ({"data": [1, 2], "datatype": "BF16"}, "'BF16'"),
        ({}, "needs either data"),
        ({"parameters": {"binary_data_size": 8}}, "is cut off"),
        ({"parameters": {"shared_memory_region": "x"}}, "shared_memory_region"),
        ({"shape": "1,2"}, "$.inputs[0].shape"),
    ],
)
def test_json_that_is_no_such_tensor_is_refused(server, tensor, cause):
    inputs = [{"name": "INPUT", "datatype": "INT32", "shape": [1, 2]} | tensor]
    body = {"inputs": inputs, "parameters": {"sequence_id": "json", "sequence_start": True}}
    answer = ask(server, "POST", "/v2/models/total/infer", json.dumps(body))
    assert answer.status == 400 and cause in answer.json["error"]
    assert HttpStream(server, "json", "total").listed() is None


@pytest.mark.parametrize("name", ["timeout", "start"])
def test_a_parameter_that_is_too_large_is_refused(server, name):
    body = {"inputs": [], "parameters": {"sequence_id": "huge", "sequence_start": True, name: 10**400}}
    answer = ask(server, "POST", "/v2/models/loose/infer", json.dumps(body))
    assert answer.status == 400 and f"'{name}' does not fit" in answer.json["error"]


def streamed(client, requests, count):
    answers = queue.Queue()
    client.real.start_stream(lambda result, error: answers.put(error or result))
    for model, inputs, marks in requests:
        client.real.async_stream_infer(model, inputs, **marks)
    client.real.stop_stream()
    assert answers.qsize() == count
    return [answers.get() for _ in range(count)]


def test_a_stream_may_send_far_past_the_window_and_an_error_does_not_end_it(server):
    client, ids = Client(server, "grpc"), [next(IDS), next(IDS)]
    # Each ID is used for two sequences, and the first request comes before any start.
    marks = [
        {
            "sequence_id": id,
            "sequence_start": n % 50 == 0,
            "sequence_end": n % 50 == 49,
            "request_id": str(id),
        }
        for n in range(100)
        for id in ids
    ]
    requests = [("total", [client.tensor("INPUT", ONES)], each) for each in [{"sequence_id": ids[0]}, *marks]]
    error, *results = sorted(
        streamed(client, requests, 201), key=lambda each: not isinstance(each, Exception)
    )
    assert "START flag" in error.message()
    for id in ids:
        counts = [each.as_numpy("COUNT")[0] for each in results if each.get_response().id == str(id)]
        assert counts == [*range(1, 51)] * 2


def test_on_a_stream_partials_are_responses_that_are_not_final(server):
    client = Client(server, "grpc")
    marks = {"sequence_id": next(IDS), "sequence_start": True, "sequence_end": True}
    results = streamed(
        client, [("loose", [client.tensor("WORDS", np.array([b"a", b"b"], object))], marks)], 3
    )
    assert [
        (each.as_numpy("WORD")[0], each.get_response().parameters["triton_final_response"].bool_param)
        for each in results
    ] == [(b"a", False), (b"b", False), (b".", True)]


def test_a_generated_stub_may_send_typed_contents_and_bad_calls_are_refused(server):
    request = service_pb2.ModelInferRequest(model_name="total")
    request.inputs.add(name="INPUT", datatype="INT32", shape=[1, 2]).contents.int_contents.extend([3, 4])
    request.parameters["sequence_id"].uint64_param = 2**64 - 1
    request.parameters["sequence_start"].bool_param = True
    with socket.create_connection(("127.0.0.1", int(server.grpc.split(":")[1]))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"HTTP" not in raw.makefile("rb").read()
    with grpc.insecure_channel(server.grpc) as channel:
        for method, data, code in [
            ("ModelInfer", b"\xff", "INVALID_ARGUMENT"),
            ("ModelInfer", bytes(2**22 + 1), "RESOURCE_EXHAUSTED"),
            ("RepositoryModelLoad", b"", "UNIMPLEMENTED"),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(data, timeout=PATIENCE)
            assert caught.value.code().name == code
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert np.frombuffer(response.raw_output_contents[0], np.int32).tolist() == [3, 4]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")
def test_grpc_has_the_servers_keys_and_its_certificate(serve, tmp_path):
    cert, key = make_certificate(tmp_path)
    server = serve(TOTAL, "--grpc-port=0", "--cert", cert, "--key", key, env={"STREAMPROC_API_KEYS": "a, b"})
    client, a, b = (
        Client(server, "grpc", ssl=True, root_certificates=cert),
        *({"headers": {"authorization": f"Bearer {key}"}} for key in "ab"),
    )
    assert client.real.is_server_ready()
    assert (
        client.refusal(1, start=True)[0]
        == client.refusal(1, headers={"authorization": "Bearer c"})[0]
        == "UNAUTHENTICATED"
    )
    assert client.total(1, start=True, **a) == [1, 1] and "START flag" in client.refusal(1, **b)[1]
    assert Client(server, "grpc").refusal(1, **a)[0] == "UNAVAILABLE"
    make_certificate(tmp_path)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded the certificate" in server.log)
    assert Client(server, "grpc", ssl=True, root_certificates=cert).total(1, **a) == [2, 2]


def test_a_sequence_outlasts_a_killed_server_on_either_port(serve, tmp_path):
    server = serve(TOTAL, "--grpc-port=0", "--state-dir", tmp_path)
    assert Client(server, "grpc").total(7, start=True) == [1, 1]
    server.kill(), server.start()
    assert Client(server, "http").total(7, end=True) == [2, 2]
    server.kill(), server.start()
    assert Client(server, "grpc").total(7, start=True) == [1, 1]


def test_a_grpc_port_that_is_taken_or_a_bad_declaration_stops_the_start(server, tmp_path):
    port = server.grpc.split(":")[1]
    assert (
        f"port {port}: Address already in use" in cli("serve", TOTAL, "--port=0", "--grpc-port", port).stderr
    )
    (source := tmp_path / "h.py").write_text(
        "import streamproc\nclass H(streamproc.Handler):\n kserve_inputs = {'X': ('float32', [1])}\n"
        " async def process(self, stream, frame): ...\n"
    )
    assert "'kserve_inputs': Invalid enum value 'float32'" in cli("serve", f"h={source}:H", "--port=0").stderr
