"""HTTP requests as a stranger would make them."""

import http.client
import json
import socket
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from tests.servers import PATIENCE


class Answer(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def total(self):
        assert self.status == 200, self.body
        return self.json["data"]["total"]

    @property
    def error(self):
        return self.status, self.json["code"]


class Sent:
    """A request that has been sent whole, and whose answer has not been read."""

    def __init__(self, server, method, path, body=None, headers=None):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        self.connection.request(method, path, body, headers or {})

    def answer(self):
        with self.connection.getresponse() as response:
            answer = Answer(response.status, response.headers, response.read())
        self.connection.close()
        return answer

    def hang_up(self):
        self.connection.sock.shutdown(socket.SHUT_RDWR)
        self.connection.close()


def ask(*args, **kwargs):
    return Sent(*args, **kwargs).answer()


def unless_stalled(scenario):
    """Run it with a stream ID. A stall of a second rightly changes answers, so a slow run gets more tries."""
    for tries_left in reversed(range(5)):
        started = time.monotonic()
        try:
            return scenario(f"{scenario.__name__}-{tries_left}")
        except AssertionError:
            if time.monotonic() < started + 1 or not tries_left:
                raise


class HttpStream:
    def __init__(self, server, id, handler="scripted", **headers):
        self.server, self.id, self.headers = server, id, headers
        self.path = f"/v1/frames/{handler}/{quote(id, safe='')}"

    def send(self, frame, headers=(), **query):
        kind = {} if isinstance(frame, bytes) else {"Content-Type": "application/json"}
        body = frame if isinstance(frame, bytes) else json.dumps(frame).encode()
        return Sent(
            self.server, "POST", f"{self.path}?{urlencode(query)}", body, kind | self.headers | dict(headers)
        )

    def post(self, frame, **query):
        return self.send(frame, **query).answer()

    def delete(self, **query):
        return ask(self.server, "DELETE", f"{self.path}?{urlencode(query)}", headers=self.headers)

    def events(self, frame, **query):
        answer = self.send(frame, {"Accept": "text/event-stream"}, **query).answer()
        blocks = [block.split("\n") for block in answer.body.decode().split("\n\n") if block]
        return [
            (event.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for event, data in blocks
        ]

    def listed(self):
        """Its row of `/v1/streams`."""
        rows = ask(self.server, "GET", f"/v1/streams?{urlencode({'q': self.id})}", headers=self.headers).json
        return next((row for row in rows["streams"] if row["id"] == self.id), None)
