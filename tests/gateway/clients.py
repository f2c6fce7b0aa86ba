"""Clients with no SDK, as a stranger would write them."""

import json

from websockets.sync.client import connect


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def dial(server, path, key=None, **kwargs):
    headers = bearer(key) if key else {}
    return connect(server.url + path, additional_headers=headers, proxy=None, max_size=None, **kwargs)


def reply(socket):
    return json.loads(socket.recv())


def replies(socket):
    """All of them, up to a clean close."""
    return [json.loads(message) for message in socket]


def status(server, key=None):
    return json.loads(server.get("/v1/status", headers=bearer(key) if key else {})[1])
