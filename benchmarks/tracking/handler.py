"""The tracking handler on real footage: its speed against eager torch, and its HOTA.

    python -m benchmarks.tracking.handler speed [--frames 6] [--rounds 3]
    python -m benchmarks.tracking.handler hota [--served] [--set int8=true] [--set detect_every=3]
    python -m benchmarks.tracking.handler boxes --out FOLDER [--set int8=true]

All read video/PETS09-S2L1.avi under $STREAMPROC_DATA, and take minutes on a small CPU. `hota` scores its
first 150 frames against video/first150. `boxes` writes the detector's boxes for the other frames as a set for
tracker.py, with FOLDER as its $STREAMPROC_DATA.
"""

import argparse
import contextlib
import io
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import streamproc
from benchmarks.tracking.mot_scores import score
from streamproc.commands import own_server
from streamproc.media import video
from streamproc_tracking._detectors.checkpoint import find

MODEL = "facebook/detr-resnet-50"
SCORED_FRAMES = 150
STREAMPROC = [sys.executable, "-m", "streamproc"]


def served(settings):
    return own_server("tracking", "--device=cpu", *(f"--set=tracking.{setting}" for setting in settings))


def eager_detector():
    """transformers' own model, preprocessing and post-processing, at the handler's size. No tracker."""
    import torch
    from transformers import DetrImageProcessorPil

    from streamproc_tracking._detectors.network import load_model

    checkpoint = find(MODEL)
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
        exact, int8 = (
            stack.enter_context(served([*args.set, *more])) for more in (["int8=false"], ["int8=true"])
        )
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
        flags = [f"--frames={SCORED_FRAMES}", "--classes=person", "--format=mot", f"--out={out}"]
        if args.served:
            flags.append(f"--server={stack.enter_context(served(args.set))}")
        else:
            flags += [f"--set={setting}" for setting in args.set]
        subprocess.run([*STREAMPROC, "track", data / "video/PETS09-S2L1.avi", *flags], check=True)
        print(score(data / "video/first150", out))


def boxes(data, args):
    from streamproc.media import read_image
    from streamproc_tracking._detectors.detector import load_detector

    truth = data / "mot/MOT15-frcnn/PETS09-S2L1"
    folder = Path(args.out or sys.exit("boxes needs --out"), "mot/PETS09-detr", truth.name)
    if args.set not in ([], ["int8=true"]):
        sys.exit("boxes takes no setting but int8=true")
    detector, found = load_detector(MODEL, "cpu", "auto", None, bool(args.set)), []
    frames = itertools.islice(video(data / "video/PETS09-S2L1.avi"), SCORED_FRAMES, None)
    for number, frame in enumerate(frames, 1):
        image = read_image(frame["image"], 10**8)
        (rows,) = detector.detect([(detector.prepare(image), False)])
        rows = rows[(rows[:, 4] >= detector.min_score) & (rows[:, 5] == detector.labels.index("person"))]
        for x1, y1, x2, y2, sure in np.c_[rows[:, :4].clip(0, 1) * (image.shape[1::-1] * 2), rows[:, 4]]:
            found.append([number, -1, x1, y1, x2 - x1, y2 - y1, sure])
    labels = np.loadtxt(truth / "gt/gt.txt", delimiter=",")
    labels[:, 0] -= SCORED_FRAMES
    for name, table in {"det": found, "gt": labels[labels[:, 0] > 0]}.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / name / f"{name}.txt", table, "%g", delimiter=",")
    about = (truth / "seqinfo.ini").read_text()
    (folder / "seqinfo.ini").write_text(re.sub(r"seqLength=\d+", f"seqLength={number}", about))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "hota", "boxes"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a handler setting")
    parser.add_argument("--frames", type=int, default=6, help="speed: frames in a round")
    parser.add_argument("--rounds", type=int, default=3, help="speed: turns that each side takes")
    parser.add_argument("--served", action="store_true", help="hota: through a server, not embedded")
    parser.add_argument("--out", help="hota, boxes: the folder for what is written")
    args = parser.parse_args()
    if not (data := os.environ.get("STREAMPROC_DATA")):
        raise SystemExit("set STREAMPROC_DATA to the folder of evaluation data")
    {"speed": speed, "hota": hota, "boxes": boxes}[args.what](Path(data), args)


if __name__ == "__main__":
    main()
