"""The tracking handler on real footage: its speed against eager torch, and its HOTA.

    python benchmarks/tracking.py speed [--frames 6] [--rounds 3]
    python benchmarks/tracking.py hota [--served] [--set int8=true] [--set detect_every=3]

Both read video/PETS09-S2L1.avi under $STREAMPROC_DATA. `hota` scores its first 150 frames against
video/first150, and takes minutes on a small CPU.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mot_scores import score
from PIL import Image

import streamproc
from streamproc.media import video
from streamproc_tracking import _checkpoint

MODEL = "facebook/detr-resnet-50"
STREAMPROC = [sys.executable, "-m", "streamproc"]


@contextlib.contextmanager
def served(settings):
    flags = [f"--set=tracking.{setting}" for setting in settings]
    command = [*STREAMPROC, "serve", "tracking", "--device=cpu", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (ready := server.stdout.readline()):
                raise SystemExit("the server did not start")
            yield ready.split()[-1]
        finally:
            server.terminate()


def eager_detector():
    """transformers' own model, preprocessing and post-processing, at the handler's size. No tracker."""
    import torch
    from transformers import DetrImageProcessorPil

    from streamproc_tracking._network import load_model

    checkpoint = _checkpoint.find(MODEL)
    model = load_model(checkpoint)
    processor = DetrImageProcessorPil(
        size=dict(zip(("shortest_edge", "longest_edge"), checkpoint.edges, strict=True))
    )

    @torch.inference_mode()
    def detect(frame):
        image = Image.open(io.BytesIO(frame["image"]))
        output = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, checkpoint.min_score, [image.size[::-1]])
        return len(found["boxes"])

    return detect


def through_server(stack, url, **options):
    client = stack.enter_context(streamproc.connect(url))
    session = stack.enter_context(client.session("tracking", options=options))
    return lambda frames: [len(result["tracks"]) for result in session.map(frames)]


def speed(data, args):
    source = video(data / "video/PETS09-S2L1.avi")
    detect = eager_detector()
    with contextlib.ExitStack() as stack:
        exact, int8 = (stack.enter_context(served([*args.set, *more])) for more in ([], ["int8=true"]))
        ways = {
            "eager torch": lambda frames: list(map(detect, frames)),
            "streamproc": through_server(stack, exact),
            "int8": through_server(stack, int8),
            "detect_every=3": through_server(stack, exact, detect_every=3),
        }
        rates = {name: [] for name in ways}
        # In turns, so that a busy spell on the machine falls on all. The first round is a warm-up.
        for count in [2, *[args.frames] * args.rounds]:
            frames = list(itertools.islice(source, count))
            for name, way in ways.items():
                began = time.perf_counter()
                found = way(frames)
                rates[name].append(count / (time.perf_counter() - began))
                if len(found) != count or not found[-1]:
                    raise SystemExit(f"{name} found nothing")
    for name, (_, *each) in rates.items():
        ratio = statistics.median(each) / statistics.median(rates["eager torch"][1:])
        rounds = ", ".join(f"{rate:.2f}" for rate in each)
        print(f"{name:15} {statistics.median(each):5.2f} frames/s  {ratio:.2f} x eager  (rounds: {rounds})")


def hota(data, args):
    with contextlib.ExitStack() as stack:
        out = args.out or stack.enter_context(tempfile.TemporaryDirectory())
        flags = ["--frames=150", "--classes=person", "--format=mot", f"--out={out}"]
        if args.served:
            flags.append(f"--server={stack.enter_context(served(args.set))}")
        else:
            flags += [f"--set={setting}" for setting in args.set]
        subprocess.run([*STREAMPROC, "track", data / "video/PETS09-S2L1.avi", *flags], check=True)
        print(score(data / "video/first150", out))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "hota"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a handler setting")
    parser.add_argument("--frames", type=int, default=6, help="speed: frames in a round")
    parser.add_argument("--rounds", type=int, default=3, help="speed: turns that each side takes")
    parser.add_argument("--served", action="store_true", help="hota: through a server, not embedded")
    parser.add_argument("--out", help="hota: keep the MOT file in this folder")
    args = parser.parse_args()
    if not (data := os.environ.get("STREAMPROC_DATA")):
        raise SystemExit("set STREAMPROC_DATA to the folder of evaluation data")
    {"speed": speed, "hota": hota}[args.what](Path(data), args)


if __name__ == "__main__":
    main()
