"""The flags of `streamproc serve` that say where workers run."""

import argparse
import contextlib
import math
from collections.abc import Iterator

from streamproc._engine.devices import parse_devices
from streamproc._engine.machine import cores
from streamproc._links import Placement, process
from streamproc._links.ray import join
from streamproc.errors import SetupError

_SILENCE_SECONDS = 5.0
#: The least and the most of each flag that needs --ray.
_RANGES = {"cpus_per_worker": (0.001, 4096), "gpus_per_worker": (0, 1), "silence_seconds": (1, 86400)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=number_or_auto,
        metavar="N",
        help="per handler, or auto: one per device, and more while that helps (default)",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, or a list such as cuda:1,cuda:2")
    ray = parser.add_argument_group("on a Ray cluster")
    ray.add_argument("--ray", metavar="ADDRESS", help="run the workers on this cluster: HOST:PORT or auto")
    ray.add_argument("--cpus-per-worker", type=float, metavar="N", help="fractions too (default: 1)")
    ray.add_argument(
        "--gpus-per-worker",
        type=float,
        metavar="N",
        help="from 0 to 1 (default: the cluster's GPUs are shared out among the workers)",
    )
    ray.add_argument(
        "--silence-seconds",
        type=float,
        metavar="N",
        help=f"how long a node may be silent before its streams move (default: {_SILENCE_SECONDS:g})",
    )


def number_or_auto(text: str) -> int | None:
    if text == "auto":
        return None
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number or auto, not {text!r}") from None


@contextlib.contextmanager
def placement(args: argparse.Namespace) -> Iterator[Placement]:
    _check(args)
    if args.ray is None:
        yield process.placement(parse_devices(args.device), cores())
        return
    with join.joined(args.ray):
        gpus = _gpu_share(args, join.count_gpus())
        yield join.placement(args.cpus_per_worker or 1, gpus, args.silence_seconds or _SILENCE_SECONDS)


def _check(args: argparse.Namespace) -> None:
    for name, (least, most) in _RANGES.items():
        flag, value = f"--{name.replace('_', '-')}", getattr(args, name)
        if value is not None and args.ray is None:
            raise SetupError(f"{flag} needs --ray")
        if value is not None and not least <= value <= most:
            raise SetupError(f"{flag} must be from {least} to {most}, not {value:g}")
    if args.ray is not None and args.device not in ("auto", "cpu", "cuda"):
        raise SetupError(
            f"Ray picks each worker's GPU, so --device is auto, cpu or cuda, not {args.device!r}"
        )
    share = args.gpus_per_worker
    if share is not None and args.device == ("cpu" if share else "cuda"):
        raise SetupError(f"--device {args.device} contradicts --gpus-per-worker {share:g}")


def _gpu_share(args: argparse.Namespace, gpus: int) -> float:
    if args.gpus_per_worker is not None:
        return float(args.gpus_per_worker)
    if args.device == "cpu" or not gpus:
        return float(args.device == "cuda")
    workers_per_gpu = math.ceil(len(args.handlers) * (args.workers or gpus) / gpus)
    # Rounded down to Ray's ten-thousandths, so that all of them fit.
    return math.floor(10_000 / workers_per_gpu) / 10_000
