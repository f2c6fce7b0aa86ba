"""The `gru` workload through `tritonclient`, on Triton and on streamproc in turns. Every reply is checked."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as http
import uvloop

from benchmarks import processes
from benchmarks.serving.kserve import servers
from benchmarks.serving.peers import triton
from streamproc._bench.load import Call, Load, Measurement
from streamproc._bench.models import GRU_WIDTH, Array
from streamproc._bench.scripts import GruScript
from streamproc._runtime import take_turns

HANDLER = "gru=benchmarks.serving.kserve.handler:Gru"
SERVERS = {
    "Triton": servers.triton_with(partial(triton.add_model, "gru")),
    "streamproc, `--no-state`": servers.streamproc_with(HANDLER, stored=False),
    "streamproc, with its state folder": servers.streamproc_with(HANDLER),
}
IDS = itertools.count(1)


def requests(api: Any) -> Any:
    """Makes each request of a new sequence, as the keywords of `infer`."""
    id, starts = next(IDS), itertools.chain([True], itertools.repeat(False))

    def request(frame: Array) -> dict[str, Any]:
        tensor = api.InferInput("frame", [1, GRU_WIDTH], "FP32").set_data_from_numpy(frame[None])
        marks = {"sequence_id": id, "sequence_start": next(starts), "request_id": str(id)}
        return {"model_name": "gru", "inputs": [tensor], **marks}

    return request


@contextlib.asynccontextmanager
async def unary(api: Any, kind: str, ports: dict[str, int], count: int) -> AsyncIterator[list[Call]]:
    async def call(request: Any, frame: Array) -> Array:
        return (await client.infer(**request(frame))).as_numpy("reply")[0]

    async with api.InferenceServerClient(f"127.0.0.1:{ports[kind]}") as client:
        yield [partial(call, requests(api)) for _ in range(count)]


@contextlib.asynccontextmanager
async def streaming(ports: dict[str, int], count: int) -> AsyncIterator[list[Call]]:
    """All the sequences share one gRPC stream, as they do with `start_stream`."""
    outgoing: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
    waiting: dict[str, asyncio.Future[Array]] = {}

    async def send() -> AsyncIterator[dict[str, Any]]:
        while (request := await outgoing.get()) is not None:
            yield request

    async def receive() -> None:
        async for result, error in client.stream_infer(send()):
            if error:
                raise error
            if not (future := waiting.pop(result.get_response().id)).done():
                future.set_result(result.as_numpy("reply")[0])

    async def call(request: Any, frame: Array) -> Array:
        outgoing.put_nowait(made := request(frame))
        future = waiting[made["request_id"]] = asyncio.get_running_loop().create_future()
        return await future

    async with (
        grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(receive())
        yield [partial(call, requests(grpc)) for _ in range(count)]
        outgoing.put_nowait(None)


CLIENTS = {
    "gRPC": partial(unary, grpc, "grpc"),
    "gRPC stream": streaming,
    "HTTP": partial(unary, http, "http"),
}


async def measure(client: str, server: servers.Running, count: int, seconds: float) -> Measurement:
    load, tree = Load(seconds, 0.5), processes.tree(server.pid)

    async def probe() -> dict[str, float]:
        return {"cpu_seconds": processes.cpu_seconds(tree)}

    async with CLIENTS[client](server.ports, count) as calls:
        measured = await load.measure(map(load.closed_loop, calls, map(GruScript, range(count))), probe)
    if measured.wrong or measured.errors or not measured.results:
        raise SystemExit(f"wrong replies, or none: {measured}")
    return measured


async def compare(clients: list[str], count: int, seconds: float, rounds: int) -> None:
    results: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    names = list(SERVERS)
    for round in range(rounds):
        for name in names[round % 3 :] + names[: round % 3]:
            with servers.running(SERVERS[name]) as server:
                for client in clients:
                    results[client, name].append(await measure(client, server, count, seconds))
    print("| Client | Server | Frames/s (range) | Of Triton's | Server CPU µs/frame |\n|---|---|--:|--:|--:|")
    for client, name in itertools.product(clients, names):
        rates, theirs = (
            [each.frames_per_second for each in results[client, whose]] for whose in (name, "Triton")
        )
        rate, cpu = (
            statistics.median(rates),
            statistics.median(each.server_cpu_us for each in results[client, name]),
        )
        spread = f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {client} | {name} | {spread} | {rate / statistics.median(theirs):.2f} | {cpu:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.kserve.speed", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    take_turns()
    uvloop.run(compare(args.clients, args.streams, args.seconds, args.rounds))


if __name__ == "__main__":
    main()
