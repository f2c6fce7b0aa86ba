"""The tracking handler on real footage: its speed against eager torch, and its HOTA.

    python benchmarks/tracking.py speed [--frames 8] [--rounds 3]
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


def speed(data, args):
    frames = list(itertools.islice(video(data / "video/PETS09-S2L1.avi"), args.frames))
    detect = eager_detector()
    with served(args.set) as url, streamproc.connect(url) as client:

        def through_server(frames):
            with client.session("tracking", "benchmark") as session:
                return [len(result["tracks"]) for result in session.map(frames)]

        ways = {"eager torch": lambda frames: list(map(detect, frames)), "streamproc": through_server}
        rates = {name: [] for name in ways}
        for way in ways.values():
            way(frames[:2])
        # In turns, so that a busy spell on the machine falls on both.
        for _, (name, way) in itertools.product(range(args.rounds), ways.items()):
            began = time.perf_counter()
            counts = way(frames)
            rates[name].append(len(frames) / (time.perf_counter() - began))
            if len(counts) != len(frames) or not counts[-1]:
                raise SystemExit(f"{name} found nothing")
    for name, each in rates.items():
        print(f"{name:12} {statistics.median(each):.2f} frames/s ({', '.join(f'{r:.2f}' for r in each)})")
    print(
        f"ratio        {statistics.median(rates['streamproc']) / statistics.median(rates['eager torch']):.2f}"
    )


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
    parser.add_argument("--frames", type=int, default=8, help="speed: frames in a round")
    parser.add_argument("--rounds", type=int, default=3, help="speed: turns that each side takes")
    parser.add_argument("--served", action="store_true", help="hota: through a server, not embedded")
    parser.add_argument("--out", help="hota: keep the MOT file in this folder")
    args = parser.parse_args()
    if not (data := os.environ.get("STREAMPROC_DATA")):
        raise SystemExit("set STREAMPROC_DATA to the folder of evaluation data")
    {"speed": speed, "hota": hota}[args.what](Path(data), args)


if __name__ == "__main__":
    main()
