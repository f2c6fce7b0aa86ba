"""Routes as a stranger's package would add them."""

import asyncio
import hashlib

from aiohttp import web

from streamproc import protocols
from streamproc.protocols import Conversation, Refused, Route

cancelled = []


async def digest(request):
    total = hashlib.sha256()
    async for chunk in request.content.iter_any():
        total.update(chunk)
    return web.Response(text=total.hexdigest())


async def whole(request):
    return web.Response(body=await request.read())


async def lines(request):
    """Each line of the upload is a frame, and its result is sent before the next is read."""
    async with protocols.client(request) as client, client.session("echo", "lines") as session:
        response = web.StreamResponse()
        await response.prepare(request)
        async for line in request.content:
            result = await (await session.submit(line.decode().strip())).result()
            await response.write(f"{result}\n".encode())
    return response


async def wait(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b"waiting\n")
    try:
        await asyncio.Future()
    finally:
        cancelled.append(True)


async def count_cancelled(request):
    return web.Response(text=str(len(cancelled)))


async def fail(request):
    raise KeyError("a bug in the route")


class Twice(Conversation):
    """Sends each result through the stream once more, and then starts a new stream."""

    def __init__(self, request):
        if "refuse" in request.query:
            raise Refused(409, "as asked")
        self.again = False

    def on_start(self):
        self.open("echo", {})

    def on_message(self, data, text):
        self.again = True
        self.submit(int(data))

    def on_result(self, result):
        self.send({"result": result})
        if self.again:
            self.again = False
            self.submit(result)
        else:
            self.end()

    def on_final(self, final):
        self.send({"closed": True})
        self.on_start()


def teapot(refused):
    return web.json_response({"teapot": str(refused)}, status=refused.status)


ROUTES = [
    Route("POST", "/digest", digest),
    Route("POST", "/whole", whole),
    Route("POST", "/lines", lines, needs="echo", refusal=teapot),
    Route("GET", "/wait", wait),
    Route("GET", "/cancelled", count_cancelled),
    Route("GET", "/fail", fail),
    Route("GET", "/twice", Twice.answer),
    Route("GET", "/absent", whole, needs="absent"),
    Route("GET", "/healthz", fail),
]
