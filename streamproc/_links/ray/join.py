"""Joins a cluster that the user has started, and never starts one."""

import contextlib
import logging
import math
import os
import re
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec

from streamproc._extras import needs_extra
from streamproc._links import Link, LinkListener, Placement
from streamproc._links.ray.nodes import Node, Nodes
from streamproc._protocol import link
from streamproc.errors import SetupError

_CONNECT_SECONDS = 5.0
#: Left alone, Ray keeps trying for many minutes.
_JOIN_SECONDS = 20.0
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise a thread's call that comes after the shutdown starts a cluster of its own.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Its crash handler would also take SIGTERM.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    # To Ray, "local" and "" mean "start a cluster", and ray:// is a proxy that every frame would cross.
    parts = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", address)
    if address != "auto" and not (parts and 0 < int(parts[3]) < 2**16):
        raise SetupError(f"--ray takes the head's HOST:PORT, as in 10.0.0.5:6379, or auto, not {address!r}")
    os.environ.update(_ENVIRONMENT)
    with needs_extra("ray"):
        import ray
    if parts:
        try:
            socket.create_connection((parts[1] or parts[2], int(parts[3])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"cannot reach a Ray cluster at {address}: {cause}") from None
    _init(address)
    from streamproc._links.ray.link import wait_for_threads

    try:
        yield
    finally:
        wait_for_threads()
        ray.shutdown()


def _init(address: str) -> None:
    import ray

    outcome: Future[object] = Future()

    def init() -> None:
        try:
            outcome.set_result(ray.init(address, logging_level=logging.ERROR))
        except Exception as error:
            outcome.set_exception(error)

    # Off the main thread Ray sets no signal handler, and can be given up on.
    threading.Thread(target=init, name="ray-init", daemon=True).start()
    try:
        outcome.result(_JOIN_SECONDS)
    except TimeoutError:
        raise SetupError(
            f"cannot join the Ray cluster at {address} within {_JOIN_SECONDS:g} s: that must be the head's "
            "port, and this machine one of its nodes (ray start --address HOST:PORT --num-cpus 0)"
        ) from None
    except Exception as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from None


def survey() -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node()
    return [
        Node(node["NodeID"], node["NodeName"], node["Resources"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def count_gpus() -> int:
    return int(sum(node.total.get("GPU", 0) for node in survey()))


def placement(cpus: float, gpus: float, silence_seconds: float) -> Placement:
    """Each worker gets `cpus` and `gpus`. Ray shows it only its own GPU, so that one is always cuda:0."""
    from streamproc._links.ray.link import RayLink

    nodes = Nodes({"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}, survey)

    def launch(spec: link.Spec, listener: LinkListener) -> Link:
        spec = msgspec.structs.replace(spec, threads=max(1, math.floor(cpus)))
        return RayLink(nodes, silence_seconds, spec, listener)

    return Placement(launch, ["cuda:0"] * max(1, count_gpus()) if gpus else ["cpu"])
