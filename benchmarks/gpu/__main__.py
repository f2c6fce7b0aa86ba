"""Check the built-in handlers on a GPU against the CPU, then measure how many live streams it serves.

Works offline, with random weights. `--device cpu --toy` checks this script, and its figures mean nothing.
"""

import argparse
import functools
import gc
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

import streamproc
import streamproc_speech
from benchmarks.gpu import models
from benchmarks.speech import random_model
from streamproc._bench import search, table
from streamproc._bench.load import Load, Measurement
from streamproc._bench.scripts import Script, Unchecked
from streamproc._bench.target import BenchTarget, run
from streamproc.commands import own_server
from streamproc_speech import Speech
from streamproc_tracking import Tracking

#: Of `models.disagreement`. Half precision on a CPU scores under 0.1, and swapped inputs over 1.
TOLERANCE = 0.3
BATCH = 32
CHUNK_SECONDS = 0.1
#: Allowed for a server to start and capture its graphs.
SERVER_SECONDS = 90


@dataclass(frozen=True)
class Live:
    """A handler under real-time load."""

    name: str
    settings: dict[str, Any]
    batched_methods: tuple[str, ...]
    script: Callable[[int], Script]
    rate: float
    latency_ms: float
    warm_up: float
    seconds: float
    options: dict[str, Any] = field(default_factory=dict)

    def serve(self, device: str, **more: Any) -> Any:
        flags = [f"--set={self.name}.{key}={value}" for key, value in (self.settings | more).items()]
        return own_server(self.name, f"--device={device}", "--max-load=inf", *flags)

    def measure(self, url: str, streams: int, rate: float | None) -> Measurement:
        load = Load(self.seconds, self.warm_up, rate, patience=self.latency_ms / 1000)
        measured = run(BenchTarget(url, self.name, self.script, options=self.options).measure(streams, load))
        if measured.errors:
            sys.exit(f"{self.name} failed: {measured.errors}")
        return measured

    def unbatched(self) -> dict[str, int]:
        return {f"{name}.max_size": 1 for name in self.batched_methods}

    def most_streams(self, url: str, start: int, limit: int, deadline: float) -> str:
        held = [0]

        def holds(streams: int) -> bool:
            if time.monotonic() + self.warm_up + self.seconds > deadline:
                raise OutOfTime
            measured = self.measure(url, streams, self.rate)
            shortfall = search.shortfall(measured, self.latency_ms)
            note(table.line(measured, shortfall or "holds"))
            held.append(0 if shortfall else streams)
            return shortfall is None

        note(table.HEADER)
        try:
            most = search.most_streams(holds, start=min(start, limit), limit=limit)
        except OutOfTime:
            return f"{max(held)} or more (time ran out)"
        return f"{most} or more" if most == limit else str(most)


class OutOfTime(Exception):
    pass


class Camera(Unchecked):
    """A group of H.264 pictures, over and over."""

    def frame(self, seq: int) -> Any:
        return super().frame(seq) | {"index": seq, "time": seq / 30}


class Microphone(Unchecked):
    """The clip, looped. Each stream starts at its own place, so that their pauses do not coincide."""

    def __init__(self, chunks: list[bytes], stream: int) -> None:
        start = 37 * stream % len(chunks)
        super().__init__(chunks[start:] + chunks[:start], stream)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def check(name: str, wanted: Any, found: Any) -> None:
    score = models.disagreement(wanted, found)
    # Written so that NaN fails.
    if not score <= TOLERANCE:
        sys.exit(f"{name} disagrees with the CPU: {score:.3f}, where {TOLERANCE} is allowed")
    say(f"{name} agrees with the CPU: error {score:.3f} of the spread between inputs (limit {TOLERANCE})")


def say(text: str) -> None:
    print(text, flush=True)


def free_device() -> None:
    """The server's worker needs its memory."""
    gc.collect()
    torch.cuda.empty_cache()


def tracking(folder: Path, args: argparse.Namespace, deadline: float) -> None:
    device, toy = args.device, args.toy
    model = models.write_detector(folder / "detector", toy)
    settings = {
        "model": str(model),
        "runtime": "torch",
        "side": 32 if toy else 480,
        "min_score": 0,
        "max_boxes": 10,
    }
    wanted = models.detections(Tracking("cpu", **settings), batched=False)
    handler = Tracking(device, **settings)
    check("tracking", wanted, models.detections(handler, batched=True))
    if args.check_only:
        return
    seconds = 1 if toy else 4
    bare = models.bare_frames_per_second(handler, BATCH, seconds)
    say(f"the bare model, on resident tensors: {bare:,.0f} frames/s")
    del handler
    free_device()

    video = models.h264(folder / "camera.mp4", (180, 320) if toy else (1080, 1920))
    every_frame = Live(
        name="tracking",
        settings=settings,
        batched_methods=("detect",),
        script=functools.partial(Camera, video),
        rate=30,
        latency_ms=200,
        warm_up=0.3 if toy else 1,
        seconds=seconds,
    )
    jpegs = replace(every_frame, script=functools.partial(Unchecked, [models.jpeg(*models.pictures(1))]))
    limit, cameras = 4 if toy else 2048, "1080p H.264 cameras at 30 frames/s, p99 within 200 ms"
    with every_frame.serve(device) as url:
        for live, label in ((jpegs, "720p JPEG"), (every_frame, "1080p H.264")):
            # Enough that a full batch is decoded and waiting while another runs.
            served = live.measure(url, 4 if toy else 3 * BATCH, rate=None).frames_per_second
            say(f"served, {label}: {served:,.0f} frames/s, {served / bare:.2f} of the bare model")
        say(f"{cameras}, detecting on every frame: {every_frame.most_streams(url, 8, limit, deadline)}")
        few = replace(every_frame, options={"detect_rate": 5})
        say(f"{cameras}, detect_rate=5: {few.most_streams(url, 16, limit, deadline)}")
    if time.monotonic() + SERVER_SECONDS < deadline:
        with every_frame.serve(device, **every_frame.unbatched()) as url:
            say(f"{cameras}, every frame, batch size 1: {every_frame.most_streams(url, 4, limit, deadline)}")


def speech(folder: Path, args: argparse.Namespace, deadline: float) -> None:
    device, toy = args.device, args.toy
    # With the usual 0.02, sounds differ by no more than half precision's rounding.
    model = str(random_model.write(folder / "whisper", "toy" if toy else "base", init_std=0.06))
    wanted = models.attention(Speech("cpu", model), batched=False)
    check("speech", wanted, models.attention(Speech(device, model, graphs=True), batched=True))
    if args.check_only:
        return
    free_device()

    clip = Path(streamproc_speech.__file__).with_name("sample.ogg")
    live = Live(
        name="speech",
        settings={"model": model},
        batched_methods=("listen", "encode", "step"),
        script=functools.partial(Microphone, list(streamproc.media.audio(clip, chunk=CHUNK_SECONDS))[:-1]),
        rate=1 / CHUNK_SECONDS,
        latency_ms=1000,
        # Whole windows of 6 s, since a window costs more as it grows.
        warm_up=0.5 if toy else 6,
        seconds=1.5 if toy else 12,
    )
    say("A random Whisper never ends a sentence, so it decodes several times the tokens of real speech.")
    limit, talkers = 4 if toy else 2048, "live speech streams, p99 within 1 s"
    with live.serve(device) as url:
        say(f"{talkers}: {live.most_streams(url, 32, limit, deadline)}")
    if time.monotonic() + SERVER_SECONDS < deadline:
        with live.serve(device, **live.unbatched()) as url:
            say(f"{talkers}, batch size 1: {live.most_streams(url, 8, limit, deadline)}")


HANDLERS = {"tracking": tracking, "speech": speech}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("handler", nargs="?", choices=list(HANDLERS), help="(default: both)")
    parser.add_argument("--device", default="cuda:0", help="one device (default: cuda:0)")
    parser.add_argument("--toy", action="store_true", help="tiny models, short runs and at most 4 streams")
    parser.add_argument("--check-only", action="store_true", help="stop after the comparison with the CPU")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="begin no measurement after this long"
    )
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU; `--device cpu --toy` checks this script without one")
    hardware = (
        "a CPU, so no CUDA call ran" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    )
    say(f"On {hardware}; {os.cpu_count()} cores; torch {torch.__version__}; random weights.")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.handler] if args.handler else HANDLERS:
            HANDLERS[name](Path(folder), args, deadline)


if __name__ == "__main__":
    try:
        main()
    except streamproc.Error as error:
        sys.exit(str(error))
