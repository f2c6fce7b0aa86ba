"""Where a frame's time goes: in the list of streams, status, metrics and traces."""

import http.server
import re
import threading
import urllib.request

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from websockets.sync.client import connect

import streamproc
from streamproc._protocol.link import STAGES
from streamproc._router.timing import Sampler, StageMeans
from tests.debugging.handlers import TARGET, Slow
from tests.servers import Server, cli, eventually

SLOW = f"slow={TARGET.format('Slow')}"
PARENT = "00f067aa0ba902b7"


def traceparent(number, flags="01"):
    return f"00-{number:032x}-{PARENT}-{flags}"


@pytest.fixture(scope="module")
def spans():
    """An OTLP receiver, and all the spans that it has been sent."""

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            if self.path == "/v1/traces":
                scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
                receiver.spans += [span for scope in scopes for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.spans = []
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(spans):
    server = Server(
        *(SLOW, "--otlp-endpoint", f"http://127.0.0.1:{spans.server_port}", "--trace-ratio", 0),
        *("--grpc-port", 0, "--set", "slow.step.max_wait=0.05"),
        env={"OTEL_BSP_SCHEDULE_DELAY": "20", "NO_PROXY": "127.0.0.1"},
    )
    yield server
    assert server.stop() == 0, server.log


@pytest.fixture
def client(server):
    with streamproc.connect(server.url) as client:
        yield client


def frame_span(spans, number):
    def found():
        return [
            each
            for each in spans.spans
            if int.from_bytes(each.trace_id) == number and each.name == "frame slow"
        ]

    return eventually(found)[0]


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.parametrize("frame", ["decode", "process", "thread", "model", "snapshot", "batch_wait"])
def test_each_stage_gets_its_own_time(server, client, frame):
    stage = "process" if frame == "thread" else frame
    # The idle stream makes a batch wait for its frame.
    with client.session("slow", frame) as session, client.session("slow"):
        session.submit(frame).result()
        timing = eventually(lambda: client.streams("slow", frame)[0]["timing"])
    assert list(timing) == list(STAGES)
    assert timing[stage] >= 0.9 * Slow.SECONDS
    assert client.status()["handlers"]["slow"]["timing"][stage] > 0
    metrics = server.get("/metrics")[1].decode()
    total = re.search(rf'streamproc_stage_seconds_sum{{handler="slow",stage="{stage}"}} (\S+)', metrics)
    assert float(total[1]) >= 0.9 * Slow.SECONDS


def test_a_wait_behind_other_frames_is_queue_and_the_stages_add_up(client, spans):
    with client.session("slow") as session:
        futures = [session.submit("process", traceparent=traceparent(number)) for number in (11, 12, 13)]
        futures[-1].result()
    seconds = attributes(span := frame_span(spans, 13))
    total = sum(seconds[f"streamproc.seconds.{stage}"] for stage in STAGES)
    assert total == pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-6)
    assert seconds["streamproc.seconds.queue"] > 0


def test_frames_continue_their_callers_traces_and_link_to_the_batch_that_they_shared(serve, spans):
    server = serve(
        SLOW, f"--otlp-endpoint=http://127.0.0.1:{spans.server_port}/", "--set=slow.step.max_wait=600"
    )
    with streamproc.connect(server.url) as client, client.session("slow") as a, client.session("slow") as b:
        futures = [a.submit(0, traceparent=traceparent(1)), b.submit("fail", traceparent=traceparent(2))]
        futures[0].result()
        with pytest.raises(streamproc.HandlerError):
            futures[1].result()
    assert server.stop() == 0
    first, second = frame_span(spans, 1), frame_span(spans, 2)
    assert first.parent_span_id.hex() == PARENT
    assert (attributes(first)["streamproc.uid"], attributes(first)["streamproc.seq"]) == (a.uid, 0)
    assert {each.name for each in spans.spans if each.parent_span_id == first.span_id} == set(STAGES) - {
        "queue"
    }
    (batch,) = [
        each for each in spans.spans if each.span_id == first.links[0].span_id == second.links[0].span_id
    ]
    assert (batch.name, attributes(batch)["streamproc.batch_size"]) == ("batch step", 2)
    assert attributes(second)["error.type"] == "handler_error" and "secret" not in str(second)


def test_every_protocol_carries_a_traceparent(server, spans):
    grpc = pytest.importorskip("tritonclient.grpc")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for number, header in [(20, traceparent(20, "00")), (0, "nonsense \xe9"), (21, traceparent(21))]:
        url = f"{server.http}/v1/frames/slow/{number}?_start=1"
        opener.open(urllib.request.Request(url, b"frame", {"traceparent": header})).close()
    with connect(
        f"{server.url}/v1/plain/slow/p", additional_headers={"traceparent": traceparent(22)}, proxy=None
    ) as ws:
        ws.send("1")
        assert "opened" in ws.recv() and "result" in ws.recv()
    with grpc.InferenceServerClient(server.grpc) as triton:
        triton.infer("slow", [], sequence_id=1, sequence_start=True, headers={"traceparent": traceparent(23)})
    assert [frame_span(spans, number).parent_span_id.hex() for number in (21, 22, 23)] == [PARENT] * 3
    assert not [each for each in spans.spans if int.from_bytes(each.trace_id) == 20]


def test_a_server_without_an_endpoint_loads_no_telemetry_whatever_the_environment_says(serve):
    server = serve(
        SLOW, env={"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9", "PYTHONPROFILEIMPORTTIME": "1"}
    )
    with streamproc.connect(server.url) as client, client.session("slow") as session:
        session.submit(0, traceparent=traceparent(30)).result()
    assert server.stop() == 0
    assert "streamproc._router.timing" in server.log and "opentelemetry" not in server.log
    assert "takes a receiver's URL" in cli("serve", SLOW, "--port=0", "--otlp-endpoint=localhost:4317").stderr


def test_samples_are_few_under_load_and_fall_in_step_with_no_cycle():
    sampler, seq, sampled, means = Sampler(), 0, [], StageMeans()
    assert sampler.frames_until_next(rate=30, streams=3) == 1
    while seq < 1_000_000:
        weight = sampler.frames_until_next(rate=200, streams=50)
        means.add({"model": 1.0 if seq % 10 == 0 else 0.0}, weight, now=0)
        sampled.append(seq := seq + weight)
    assert len(sampled) == pytest.approx(10_000, rel=0.05)
    assert means.read()["model"] == pytest.approx(0.1, rel=0.15)


def test_a_key_can_ask_for_only_so_many_traces():
    sampler = Sampler()
    sampler.trace_ratio = 0.01
    assert sum(sampler.trace("greedy", traceparent(1), now=0) is not None for _ in range(1000)) == 100
    assert sampler.trace("other", traceparent(1), now=0) == traceparent(1)
    assert sum(sampler.trace("greedy", "", now=1 + each) == "" for each in range(10_000)) == pytest.approx(
        100, abs=30
    )
