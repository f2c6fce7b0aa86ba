"""`/v1/frames` on one server that keeps running."""

import asyncio
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import jsonschema
import pytest
from openapi_spec_validator import validate

import streamproc
from streamproc._gateway import openapi, pages
from streamproc._gateway.protocols import frames, torchserve
from streamproc._gateway.protocols.kserve import rest
from streamproc._gateway.protocols.replies import JsonConverter
from streamproc._protocol import codec
from tests.engine.tools import SCRIPTED
from tests.gateway.clients import bearer, dial, replies, reply
from tests.gateway.requests.clients import HttpStream, Sent, ask, unless_stalled
from tests.servers import eventually


@pytest.fixture
def stream(server, request):
    """Has had one frame, and its total is 1."""
    stream = HttpStream(server, request.node.name[-200:])
    assert stream.post(1, _start=1).total == 1
    return stream


def test_a_stream_starts_carries_on_and_closes(server):
    stream = HttpStream(server, "a/b é?{}")
    assert stream.post(1).error == stream.delete().error == (404, "unknown_stream")
    first, second = stream.post(1, _start=1, start=10).json, stream.post(2).json
    assert (list(second), second["uid"], second["seq"]) == (["uid", "seq", "data"], first["uid"], 1)
    assert second["data"]["total"] == 13
    assert stream.delete().json == {"uid": first["uid"], "seq": None, "data": {"total": 13}}
    assert stream.post(1).error == (404, "unknown_stream") and "_start=1" in stream.post(1).json["message"]
    assert stream.post(1, _start=1).json["uid"] != first["uid"]


@pytest.mark.parametrize(
    ("headers", "body", "data"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, b"\xff=", "/z0="),
        ({}, b"", ""),
        ({"Content-Type": "Application/JSON; charset=utf-8"}, '\ufeff["é"]\r\n'.encode(), ["é"]),
        ({"Content-Type": "application/json", "Content-Encoding": "gzip"}, gzip.compress(b"[1]"), [1]),
    ],
    ids=["as curl sends it", "empty", "as an editor saves it", "compressed"],
)
def test_a_body_is_bytes_unless_its_type_is_json(server, request, headers, body, data):
    assert HttpStream(server, request.node.name, "loose", **headers).post(body, _start=1).json["data"] == data


def test_requests_from_many_threads_are_each_applied_once(stream):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: stream.post(1), range(40)))
    assert sorted((each.json["seq"], each.total) for each in answers) == [(n, n + 1) for n in range(1, 41)]


def test_streams_share_a_batch(serve):
    server = serve(SCRIPTED)
    streams = [HttpStream(server, str(number)) for number in range(3)]
    for each in streams:
        each.post(0, _start=1)
    sent = [each.send({"patient": True}) for each in streams]
    assert [each.answer().json["data"]["batch"] for each in sent] == [3, 3, 3]


def test_numbered_requests_are_applied_in_their_order_even_ahead_of_their_start(server):
    def in_reverse(id):
        stream = HttpStream(server, id)
        sent = [stream.send(seq + 1, _seq=seq, _start=int(seq == 0)) for seq in reversed(range(5))]
        assert [each.answer().total for each in reversed(sent)] == list(accumulate(range(1, 6)))

    unless_stalled(in_reverse)


def test_a_repeat_gets_the_first_answer_again(server, gate):
    stream = HttpStream(server, "repeats")
    frames = [(1, {"_start": 1}), ({"fail": "raise"}, {}), (2, {})]
    first = [stream.post(frame, _seq=seq, **query) for seq, (frame, query) in enumerate(frames)]
    again = [stream.post(frame, _seq=seq, **query) for seq, (frame, query) in enumerate(frames)]
    assert [(each.status, each.body) for each in again] == [(each.status, each.body) for each in first]
    running = stream.send({"add": 4, "gate": gate.path}, _seq=3)
    gate.wait_until_reached()
    repeat = stream.send({"add": 4}, _seq=3)
    gate.open()
    assert running.answer().body == repeat.answer().body
    assert stream.post(0).total == 7


@pytest.mark.parametrize("frame", [1, {"add": 1, "blob": 2**17}], ids=["many", "large"])
def test_a_repeat_that_is_too_old_for_its_answer_is_still_not_applied(stream, frame):
    count = 12 if frame == 1 else 5
    for _ in range(count):
        stream.post(frame)
    assert (answer := stream.post(1, _seq=1)).error == (409, "out_of_order") and b"too old" in answer.body
    assert stream.post(0).total == count + 1


@pytest.mark.parametrize(
    ("frame", "query", "headers", "error", "cause"),
    [
        (5, {"_start": 1}, {}, (409, "stream_busy"), "in use"),
        (1, {"_start": 1}, {}, (409, "stream_busy"), "in use"),
        (5, {"_start": 1, "_seq": 0}, {}, (409, "stream_busy"), "in use"),
        (5, {"_start": 1, "_seq": 1}, {}, (409, "out_of_order"), "number 0"),
        (5, {"_seq": 2}, {}, (409, "out_of_order"), "2 came where 1"),
        (5, {"_seq": 2**50}, {}, (409, "out_of_order"), "where 1 was expected"),
        (5, {"_seq": -1}, {}, (400, "bad_options"), "_seq"),
        (5, {"_timeout": "nan"}, {}, (400, "bad_options"), "_timeout"),
        (5, {"_start": "maybe"}, {}, (400, "bad_options"), "0 or 1"),
        (5, {"_sq": 1}, {}, (400, "bad_options"), "_seq"),
        (b'{"add": 5', {}, {"Content-Type": "application/json"}, (400, "bad_message"), "truncated"),
        (b"\xff", {}, {"Content-Type": "application/json"}, (400, "bad_message"), "not valid JSON"),
        ([0] * 2000, {}, {}, (413, "too_large"), "--max-elements"),
        (
            gzip.compress(bytes(2**23)),
            {},
            {"Content-Encoding": "gzip"},
            (413, "too_large"),
            "--max-message-bytes",
        ),
        (gzip.compress(b"5")[:-3], {}, {"Content-Encoding": "gzip"}, (400, "bad_message"), "cut short"),
    ],
    ids=lambda value: "" if isinstance(value, bytes | list) else None,
)
def test_a_bad_request_names_its_cause_and_changes_nothing(stream, frame, query, headers, error, cause):
    answer = stream.send(frame, headers, **query).answer()
    assert answer.error == error and cause in answer.json["message"] and "seq" not in answer.json
    assert stream.post(1, _seq=1).total == 2


def test_a_body_that_is_cut_off_is_not_a_frame(stream):
    with socket.create_connection(("127.0.0.1", stream.server.port)) as raw:
        head = f"POST {stream.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        raw.sendall(f"{head}Content-Length: 3\r\n\r\n12".encode())
        raw.shutdown(socket.SHUT_WR)
        said = raw.makefile("rb").read()
    assert said.startswith(b"HTTP/1.1 400") and b"cut short" in said
    assert stream.post(1, _seq=1).total == 2


@pytest.mark.parametrize(
    ("frame", "query", "error"),
    [
        ({"fail": "refuse"}, {}, (400, "bad_frame")),
        ({"fail": "raise"}, {}, (500, "handler_error")),
        ({"spin": True}, {"_timeout": 0.05}, (504, "deadline")),
    ],
)
def test_a_frame_that_fails_takes_its_number_and_leaves_no_trace(stream, frame, query, error):
    answer = stream.post(frame | {"add": 5}, **query)
    assert (answer.error, answer.json["seq"]) == (error, 1)
    assert stream.post(1, _seq=2).total == 2


@pytest.mark.parametrize(
    ("frame", "options"), [({"fail": "refuse"}, {}), (1, {"start": "x"}), (1, {"fail": "open"})]
)
def test_a_start_that_fails_leaves_no_stream(server, request, frame, options):
    stream = HttpStream(server, request.node.name)
    assert stream.post(frame, _start=1, **options).status in (400, 500)
    assert stream.post(1).error == (404, "unknown_stream")
    assert stream.post(2, _start=1).total == 2


def test_past_the_window_requests_are_refused_at_once(stream, gate):
    sent = [stream.send({"add": 1, "gate": gate.path})]
    gate.wait_until_reached()
    sent += [stream.send(1) for _ in range(7)]
    # A repeat takes no place in the queue, and is refused only once that is full.
    refused = eventually(lambda: (answer := stream.post(1, _seq=0)).status != 200 and answer)
    assert (
        refused.error == (429, "overloaded") and b"window" in refused.body and refused.headers["Retry-After"]
    )
    assert stream.post(100).status == 429
    gate.open()
    assert sorted(each.answer().total for each in sent) == list(range(2, 10))


def test_a_frame_whose_caller_hangs_up_is_applied_and_its_answer_kept(stream, gate):
    sent = stream.send({"add": 5, "gate": gate.path}, _seq=1)
    gate.wait_until_reached()
    sent.hang_up()
    assert stream.listed()["attached"]
    gate.open()
    assert stream.post({"add": 5}, _seq=1).total == stream.post(0).total == 6


def test_the_large_result_of_a_caller_that_hangs_up_goes_to_nobody_else():
    async def convert_three():
        converter = JsonConverter()
        first, lost, last = (converter.convert_data(codec.encode(each * 2**17), "") for each in "abc")
        await first
        task = asyncio.create_task(lost)
        await asyncio.sleep(0)
        task.cancel()
        text = await last
        await converter.close()
        return set(json.loads(bytes(text)))

    assert asyncio.run(convert_three()) == {"c"}


def test_large_results_that_wait_for_their_commit_do_not_count_as_unread(stream, gate):
    def send(frame):
        headers = {"Content-Type": "application/json", "ts_request_sequence_id": stream.id}
        return Sent(stream.server, "POST", "/predictions/scripted", json.dumps(frame), headers)

    first = send({"gate": gate.path})
    gate.wait_until_reached()
    sent = [send({"add": 1, "blob": 3 * 2**20}) for _ in range(7)]
    stream.listed()
    gate.open()
    assert [each.answer().status for each in (first, *sent)] == [200] * 8
    assert stream.post(0).total == 8


@pytest.mark.parametrize("how", ["DELETE", "a last frame"])
def test_a_stream_whose_snapshot_cannot_be_read_answers_and_can_be_closed(server, how):
    (stream := HttpStream(server, f"unreadable {how}", "loose")).post(1, _start=1, start=-1)
    assert stream.post("raise").error == (500, "handler_error")
    assert stream.post(1).error == stream.post(1).error == (410, "session_lost")
    end = {"ts_request_sequence_id": stream.id, "ts_request_sequence_end": "true"}
    closed = stream.delete() if how == "DELETE" else ask(server, "PUT", "/predictions/loose", b"1", end)
    assert closed.status == 410
    assert stream.post(2, _start=1).status == 200


def test_a_plain_websockets_token_gets_the_replies_that_it_had_not_read(stream):
    path = stream.path.replace("frames", "plain", 1)
    with dial(stream.server, f"{path}?_adopt=1") as socket:
        token = reply(socket)["token"]
        for _ in range(2):
            socket.send("1"), reply(socket)
        with dial(stream.server, f"{path}?_token={token}") as again:
            assert reply(again)["next_seq"] == 3
            again.send("close")
            assert [each["data"]["total"] for each in replies(again)] == [1, 2, 3, 3]


def test_partials_come_as_events_while_the_frame_runs(stream, gate):
    sent = stream.send({"emit": ["a\n\nb"], "thread_gate": gate.path}, {"Accept": "text/event-stream"})
    with sent.connection.getresponse() as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        assert response.readline() == b"event: partial\n"
        assert json.loads(response.readline()[6:]) == {"seq": 1, "index": 0, "attempt": 0, "data": "a\n\nb"}
        gate.open()
        assert response.read().startswith(b'\nevent: result\ndata: {"uid"')


def test_an_error_is_an_event_after_a_partial_and_a_status_before(stream):
    (_, partial), (kind, error) = stream.events({"emit": [1], "fail": "raise"})
    assert (partial["data"], kind, error["code"], error["seq"]) == (1, "error", "handler_error", 1)
    assert stream.send({"fail": "refuse"}, {"Accept": "text/event-stream"}).answer().status == 400


def test_viewers_and_metrics_see_requests(stream):
    def counted():
        lines = stream.server.get("/metrics")[1].decode().splitlines()
        return next(
            float(line.split()[-1])
            for line in lines
            if 'frames_total{handler="scripted",outcome="result"' in line
        )

    before = counted()
    with dial(stream.server, stream.path.replace("frames", "watch", 1) + "?_options=1") as viewer:
        assert reply(viewer)["type"] == "options"
        stream.post(2), stream.post(3), stream.delete()
        assert [reply(viewer)["data"]["total"] for _ in range(3)] == [3, 6, 6]
    assert counted() == before + 2


def test_a_stream_passes_between_requests_and_the_sdk(stream):
    with streamproc.connect(stream.server.url) as client:
        session = client.session("scripted", stream.id, adopt=True)
        assert (session.submit(2).result()["total"], session.missing_from) == (3, None)
        assert stream.post(1).error == (409, "stream_busy")
        session.detach()
    assert stream.post(1, _start=1).error == (409, "stream_busy")
    assert stream.post(4, _seq=2).total == 7


def test_keys_have_their_own_streams_and_their_limits(serve):
    keys = {"STREAMPROC_API_KEYS": "a space=x, b, c space=x read-only"}
    server = serve(SCRIPTED, "--max-streams-per-key", 1, env=keys)
    a, b, reader = (HttpStream(server, "s", **bearer(key)) for key in "abc")
    assert HttpStream(server, "s").post(1, _start=1).error == (401, "unauthorized")
    assert a.post(1, _start=1).total == 1
    assert b.post(1).error == (404, "unknown_stream")
    assert reader.post(1).error == reader.delete().error == (403, "unauthorized")
    assert HttpStream(server, "t", **bearer("a")).post(1, _start=1).error == (429, "overloaded")
    assert (b.post(5, _start=1).total, a.post(1).total) == (5, 2)


def test_the_openapi_description_is_valid_and_has_every_route(server, stream):
    validate(described := ask(server, "GET", "/openapi.json").json)
    routes = [*pages.routes(None), *frames.routes(), *rest.routes(), *torchserve.routes(), openapi.route()]
    assert {
        (method.upper(), path, operation.get("security") == [])
        for path, item in described["paths"].items()
        for method, operation in item.items()
        if method != "parameters"
    } == {
        (each.method, each.path.replace(":[^/]*", ""), each.keyless)
        for each in routes
        if not f"{each.path}/".startswith(("/console/", "//"))
    }
    answers = {
        "Reply": stream.post(1),
        "Error": stream.post({"fail": "refuse"}),
        "ModelMetadata": ask(server, "GET", "/v2/models/total"),
        "KServeError": ask(server, "GET", "/v2/models/other"),
        "TorchServeError": ask(server, "POST", "/predictions/other"),
    }
    for name, answer in answers.items():
        jsonschema.validate(answer.json, described["components"]["schemas"][name])
