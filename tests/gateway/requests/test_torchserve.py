"""TorchServe's routes, as its clients call them."""

import httpx
import pytest

ID, START, END = "ts_request_sequence_id", "ts_request_sequence_start", "ts_request_sequence_end"


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.http, trust_env=False, timeout=None) as client:
        yield client


def test_a_sequence_begins_with_its_first_request_and_ends_when_told(client):
    def add(method, text, path="/predictions/loose", **headers):
        response = client.request(method, path, content=text, headers={ID: "seq_0"} | headers)
        return response.json(), {name for name in (ID, START, END) if name in response.headers}

    assert client.get("/ping").json() == {"status": "Healthy"}
    assert add("PUT", "1\n", "/predictions/loose?start=10") == (11, {ID, START})
    assert add("POST", "2", "/predictions/loose/1.0") == (13, {ID})
    assert add("PUT", "5", **{START: "true"})[0]["code"] == 409
    assert add("PUT", "3", **{END: "true"}) == (16, {ID, END})
    assert add("PUT", "4", **{END: "false"}) == (4, {ID, START})
    assert add("POST", "", **{END: "true"}) == (None, {ID, END})
    assert add("POST", "", **{END: "true"})[0]["code"] == 404


def test_a_request_without_an_id_is_given_one(client):
    first = client.put("/predictions/loose", content="1")
    assert client.put("/predictions/loose", content="2", headers={ID: first.headers[ID]}).json() == 3
    assert client.put("/predictions/loose", content="2").json() == 2


@pytest.mark.parametrize(
    ("sent", "kind", "body"),
    [
        ({"content": b"\xff\0"}, "application/octet-stream", b"\xff\0"),
        ({"json": "é<b>"}, "text/plain; charset=utf-8", "é<b>".encode()),
        ({"json": {"input": [1]}}, "application/json", b'{"input":[1]}'),
        ({"files": {"data": b"7"}}, "application/json", b"7"),
        ({"files": {"a": b"x"}, "data": {"b": "y"}}, "application/json", b'{"b":"eQ==","a":"eA=="}'),
    ],
)
def test_bodies_and_results_keep_their_kind(client, sent, kind, body):
    response = client.post("/predictions/loose", **sent)
    assert (response.headers["Content-Type"], response.content) == (kind, body)


def test_partials_come_as_chunks(client):
    response = client.post("/predictions/loose", json="spell")
    assert (response.headers["Transfer-Encoding"], response.text) == ("chunked", "abspell")
    later = client.post("/predictions/loose", json="spell", headers={ID: response.headers[ID]})
    assert (START in response.headers, START in later.headers) == (True, False)


def test_errors_have_torchserves_shape(client):
    answer = client.post("/predictions/other", content="1").json()
    assert (answer["code"], answer["type"]) == (404, "ModelNotFoundException") and "loose" in answer[
        "message"
    ]
    assert client.post("/predictions/loose", content="1", headers={ID: b"\xff"}).json()["code"] == 400
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert client.post("/predictions/loose", content="--x\r\nbroken", headers=form).json()["code"] == 400
