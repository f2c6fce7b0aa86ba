"""A client of the documented wire protocol, built on other libraries than the server's."""

import msgpack
from websockets.sync.client import connect


def dial(url, key=None, **kwargs):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(url, additional_headers=headers, proxy=None, open_timeout=120, **kwargs)


def send(socket, type, **fields):
    socket.send(msgpack.packb({"type": type, **fields}))


def receive(socket):
    return msgpack.unpackb(socket.recv(120))


def ask(socket, type, **fields):
    send(socket, type, **fields)
    return receive(socket)
