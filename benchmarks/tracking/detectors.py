"""What a detector costs and how well it finds people, with no tracker.

    python -m benchmarks.tracking.detectors MODEL [--side 640] [--int8]

It reads every eighth picture of camera/MOT16-09.mp4 and camera/KITTI-17.mp4 under $STREAMPROC_DATA. The cost
is the CPU time of all threads for a picture that is scaled already. The score is the average precision for
people at an overlap of 0.5.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import av
import numpy as np

from streamproc_tracking._detectors.detector import load_detector

CLIPS, STRIDE = ("MOT16-09", "KITTI-17"), 8


def judge(found, truth):
    """Each box's score, and whether it is the first on a person. Boxes on ignored things are left out."""
    corners = np.column_stack([truth[:, 2:4], truth[:, 2:4] + truth[:, 4:6]])
    taken = set()
    for *box, score, _ in found[np.argsort(-found[:, 4])]:
        shared = (np.minimum(corners[:, 2:], box[2:]) - np.maximum(corners[:, :2], box[:2])).clip(0).prod(1)
        overlaps = shared / (truth[:, 4:6].prod(1) + (box[2] - box[0]) * (box[3] - box[1]) - shared)
        if overlaps.max(initial=0) < 0.5:
            yield score, False
        elif truth[best := overlaps.argmax(), 6]:
            yield score, best not in taken
            taken.add(best)


def measure(detector, data, clip):
    truth = np.loadtxt(data / f"camera/{clip}/{clip}/gt/gt.txt", delimiter=",")
    verdicts, seconds, people = [], [], 0
    with av.open(data / f"camera/{clip}.mp4") as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index % STRIDE:
                continue
            picture = detector.prepare(frame.to_ndarray(format="rgb24"))
            began = time.process_time()
            (rows,) = detector.detect([(picture, False)])
            seconds.append(time.process_time() - began)
            rows = rows[rows[:, 5] == list(detector.labels).index("person")]
            marked = truth[truth[:, 0] == index + 1]
            verdicts += judge(rows * [frame.width, frame.height, frame.width, frame.height, 1, 1], marked)
            people += np.count_nonzero(marked[:, 6])
    right = np.array([hit for _, hit in sorted(verdicts, key=lambda verdict: -verdict[0])], bool)
    precision = right.cumsum() / np.arange(1, len(right) + 1)
    return 1000 * statistics.median(seconds), 100 * precision[right].sum() / people


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--side", type=int)
    parser.add_argument("--int8", action="store_true")
    args = parser.parse_args()
    detector = load_detector(args.model, "cpu", "auto", args.side, args.int8)
    for clip in CLIPS:
        milliseconds, precision = measure(detector, Path(os.environ["STREAMPROC_DATA"]), clip)
        print(f"{clip}: {milliseconds:.1f} ms of CPU a picture, average precision {precision:.1f}")


if __name__ == "__main__":
    main()
