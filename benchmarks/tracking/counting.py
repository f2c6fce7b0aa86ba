"""Counts on PETS09-S2L1 with yolox_nano.onnx, both under $STREAMPROC_DATA.

    python -m benchmarks.tracking.counting [crossings] [obstacle] [delay]

crossings  ten lines, beside supervision's LineZone on ByteTrack with the same detections
obstacle   the same lines and a zone, with low walls painted on the pictures to hide people's legs
delay      how long after the annotated feet cross a line that is counted, at several frame rates

The truth is where the annotated feet cross each line. A crossing that is undone within a second is a sway.
"""

import itertools
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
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


#: Between these x, a wall is painted over this share of each person, from the annotated feet up.
WALLS, HIDDEN = [(270, 350), (470, 550), (620, 680)], 0.4
#: Left, top, right and bottom of the road.
ZONE = (220, 235, 720, 420)


def annotated(clip: clips.Clip) -> list[np.ndarray]:
    """For each person, a row of frame number, x1, y1, x2, y2 for each frame."""
    table = np.loadtxt(clip.truth / "gt/gt.txt", delimiter=",")
    table = table[np.argsort(table[:, 0], kind="stable")]
    table[:, 4:6] += table[:, 2:4]
    return [table[table[:, 1] == id][:, [0, 2, 3, 4, 5]] for id in np.unique(table[:, 1])]


def changes(frames: np.ndarray, is_in: np.ndarray, fps: float) -> list[int]:
    """The rows at which a person changes sides, less the sways."""
    kept = []
    for at in np.flatnonzero(np.diff(is_in)) + 1:
        kept = kept[:-1] if kept and frames[at] - frames[kept[-1]] < fps else [*kept, at]
    return kept


def side(rows: np.ndarray, line: list) -> np.ndarray:
    (x, y), (dx, dy) = line[0], np.subtract(line[1], line[0])
    return ((rows[:, 1] + rows[:, 3]) / 2 - x) * dy > (rows[:, 4] - y) * dx


def true_crossings(clip: clips.Clip) -> np.ndarray:
    """In and out, for each line."""
    counts, fps = np.zeros((len(LINES), 2), int), clip.fps
    for rows, (index, line) in itertools.product(annotated(clip), enumerate(LINES.values())):
        is_in = side(rows, line)
        inwards = is_in[changes(rows[:, 0], is_in, fps)]
        counts[index] += inwards.sum(), (~inwards).sum()
    return counts


def true_visits(clip: clips.Clip) -> int:
    visits = 0
    for rows in annotated(clip):
        x, y = (rows[:, 1] + rows[:, 3]) / 2, rows[:, 4]
        inside = (x > ZONE[0]) & (y > ZONE[1]) & (x < ZONE[2]) & (y < ZONE[3])
        visits += inside[0] + inside[changes(rows[:, 0], inside, clip.fps)].sum()
    return visits


def detect(clip: clips.Clip, walls: Sequence = ()) -> list[np.ndarray]:
    """The boxes of every class."""
    detector, found = load_detector(str(runs.light_model()), "cpu", "auto", None, False), []
    people = np.concatenate(annotated(clip))
    for number, frame in enumerate(video(clip.video, quality=None), 1):
        image = frame["image"].copy()
        for (left, right), (_, x1, y1, x2, y2) in itertools.product(walls, people[people[:, 0] == number]):
            top = int(y2 - HIDDEN * (y2 - y1))
            image[top : int(y2) + 6, max(left, int(x1) - 12) : min(right, int(x2) + 12)] = 110, 90, 70
        (rows,) = detector.detect([(detector.prepare(image), False)])
        found.append(rows * (WIDTH, HEIGHT, WIDTH, HEIGHT, 1, 1))
    return found


def line_zone(found: list[np.ndarray], fps: float) -> dict[str, np.ndarray]:
    given = json.dumps([[*LINES.values()], fps, [rows[rows[:, 5] == 0].tolist() for rows in found]])
    command = [runs.peer_python(), Path(__file__).with_name("line_zone.py")]
    printed = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {name: np.array(counts) for name, counts in json.loads(printed).items()}


def events(client, frames, **options) -> list[dict]:
    with client.session("tracking", options={"classes": ["0"], "lines": LINES, **options}) as session:
        results = list(session.map(frames))
    return [event for result in [*results, session.final] if result for event in result["events"]]


def at_lines(counted: list[dict]) -> np.ndarray:
    ways = Counter((event["name"], event["type"]) for event in counted)
    return np.array([(ways[name, "in"], ways[name, "out"]) for name in LINES])


def crossings(client, clip: clips.Clip) -> None:
    found, truth = detect(clip), true_crossings(clip)
    counts = {
        "truth": truth,
        **line_zone(found, clip.fps),
        "streamproc": at_lines(events(client, [{"detections": rows} for rows in found], fps=clip.fps)),
        f"streamproc, own detections at {RATE} a second": at_lines(
            events(client, packets(clip.video), detect_rate=RATE)
        ),
    }
    heading("In / out", *LINES, "All", "Miscounted")
    for name, each in counts.items():
        row(name, *(f"{a} / {b}" for a, b in each), each.sum(), np.abs(each - truth).sum())


def obstacle(client, clip: clips.Clip) -> None:
    left, top, right, bottom = ZONE
    zones, truth = (
        {"road": [[left, top], [right, top], [right, bottom], [left, bottom]]},
        true_crossings(clip),
    )
    heading("Behind walls", "Crossings", "Miscounted", "Entries")
    row("truth", truth.sum(), 0, true_visits(clip))
    for name, walls in ("streamproc, without the walls", ()), ("streamproc", WALLS):
        found = detect(clip, walls)
        counted = events(client, [{"detections": rows} for rows in found], fps=clip.fps, zones=zones)
        ours, entries = at_lines(counted), sum(event["type"] == "enter" for event in counted)
        row(name, ours.sum(), np.abs(ours - truth).sum(), entries)
    for name, each in line_zone(found, clip.fps).items():
        row(name, each.sum(), np.abs(each - truth).sum(), "")


def delay(client, clip: clips.Clip) -> None:
    """Each person's annotated boxes, with a pixel of noise, are interpolated to the rate and sent alone."""
    random, source_fps = np.random.default_rng(0), clip.fps
    heading("Frames/s", "Crossings", "Delay, median s", "90th percentile", "Within 0.5 s, %")
    for fps in 2, 5, 10, 30, 60:
        delays = []
        for rows in annotated(clip):
            known = rows[:, 0] / source_fps

            def at(times, rows=rows, known=known):
                return np.column_stack([times, *(np.interp(times, known, each) for each in rows.T[1:])])

            sent, fine = (at(np.arange(known[0], known[-1], step)) for step in (1 / fps, 0.005))
            frames = [
                {"time": time, "detections": [[*box + random.normal(0, 1, 4), 0.9, 0]]} for time, *box in sent
            ]
            for event in events(client, frames):
                is_in = side(fine, LINES[event["name"]]) == (event["type"] == "in")
                crossed = fine[1:, 0][is_in[1:] & ~is_in[:-1]]
                if len(crossed := crossed[crossed < event["time"] + 0.1]):
                    delays.append(event["time"] - crossed[-1])
        row(fps, len(delays), *np.percentile(delays, [50, 90]), round(100 * np.mean(np.array(delays) <= 0.5)))


def main() -> None:
    measures = {each.__name__: each for each in (crossings, obstacle, delay)}
    if not set(chosen := sys.argv[1:] or measures) <= measures.keys():
        raise SystemExit(__doc__)
    with streamproc.local("tracking", settings={"model": str(runs.light_model())}, device="cpu") as client:
        for name in chosen:
            measures[name](client, clips.real("PETS09-S2L1"))


if __name__ == "__main__":
    main()
