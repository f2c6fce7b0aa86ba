"""Line crossings on PETS09, beside supervision's LineZone on ByteTrack, from the same detections.

The truth is where the annotated feet cross each line. A crossing that is undone within a second is a sway.
"""

import itertools
import json
import subprocess
from pathlib import Path

import numpy as np

import streamproc
from benchmarks.tracking.cameras import clips, runs
from benchmarks.tracking.cameras.tables import RATE, heading, row
from streamproc.media import packets, video
from streamproc_tracking._detectors.detector import load_detector

WIDTH, HEIGHT = 768, 576
#: A grid over the road, so that no line is chosen for its result.
LINES = {f"x={x}": [[x, 0], [x, HEIGHT]] for x in range(200, 701, 100)}
LINES |= {f"y={y}": [[0, y], [WIDTH, y]] for y in range(250, 401, 50)}


def truth(clip: clips.Clip) -> np.ndarray:
    """In and out, for each line."""
    table = np.loadtxt(clip.truth / "gt/gt.txt", delimiter=",")
    table = table[np.argsort(table[:, 0], kind="stable")]
    counts, fps = np.zeros((len(LINES), 2), int), clip.fps
    for id, (index, (start, end)) in itertools.product(set(table[:, 1]), enumerate(LINES.values())):
        frames, _, left, top, width, height = table[table[:, 1] == id, :6].T
        dx, dy = np.subtract(end, start)
        is_in = (left + width / 2 - start[0]) * dy > (top + height - start[1]) * dx
        kept = []
        for at in np.flatnonzero(np.diff(is_in)) + 1:
            kept = kept[:-1] if kept and frames[at] - frames[kept[-1]] < fps else [*kept, at]
        counts[index] += is_in[kept].sum(), (~is_in[kept]).sum()
    return counts


def people(clip: clips.Clip) -> list[np.ndarray]:
    detector, found = load_detector(str(runs.light_model()), "cpu", "auto", None, False), []
    for frame in video(clip.video, quality=None):
        (rows,) = detector.detect([(detector.prepare(frame["image"]), False)])
        found.append(rows[rows[:, 5] == 0] * (WIDTH, HEIGHT, WIDTH, HEIGHT, 1, 1))
    return found


def line_zone(found: list[np.ndarray], fps: float) -> dict[str, np.ndarray]:
    given = json.dumps([[*LINES.values()], fps, [rows.tolist() for rows in found]])
    command = [runs.peer_python(), Path(__file__).with_name("line_zone.py")]
    printed = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {name: np.array(counts) for name, counts in json.loads(printed).items()}


def ours(client, frames, **options) -> np.ndarray:
    with client.session("tracking", options={"classes": ["0"], "lines": LINES, **options}) as session:
        *_, last = session.map(frames)
    return np.array([(last["counts"][name]["in"], last["counts"][name]["out"]) for name in LINES])


def compare() -> None:
    clip = clips.real("PETS09-S2L1")
    found = people(clip)
    with streamproc.local("tracking", settings={"model": str(runs.light_model())}, device="cpu") as client:
        counts = {
            "truth": truth(clip),
            **line_zone(found, clip.fps),
            "streamproc": ours(client, [{"detections": rows} for rows in found], fps=clip.fps),
            f"streamproc, own detections at {RATE} a second": ours(
                client, packets(clip.video), detect_rate=RATE
            ),
        }
    heading("In / out", *LINES, "All", "Miscounted")
    for name, each in counts.items():
        row(name, *(f"{a} / {b}" for a, b in each), each.sum(), np.abs(each - counts["truth"]).sum())
