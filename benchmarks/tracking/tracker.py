"""The tracker's accuracy and cost on public detections, beside the `trackers` library.

    python -m benchmarks.tracking.tracker accuracy [--parts tuning held-out all] [--peer] [--detect-every 1 3]
    python -m benchmarks.tracking.tracker speed

The sets are the folders in $STREAMPROC_DATA/mot, laid out as MOTChallenge's are. The first run installs the
peer and the evaluator into .peers/trackers, and every run happens there, so both trackers use one numpy.

Every third sequence of a set, in the order of their names, is held out. Choose parameters by the tuning part
alone, which is all that is scored unless --parts asks for more.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tracking.mot_scores import PEER_VENV, peer_python, score, sequences

ROOT = Path(__file__).resolve().parents[2]
Clip = tuple[str, float, list[np.ndarray]]
#: One frame's work, ready to be called and timed.
Steps = Iterator[Callable[[], Any]]


def parts(folder: Path) -> dict[str, list[str]]:
    names = sorted(sequences(folder))
    held_out = names[2::3]
    return {"tuning": [name for name in names if name not in held_out], "held-out": held_out, "all": names}


def clips(folder: Path) -> Iterator[Clip]:
    from streamproc_tracking._runner.mot import read_detections

    for name, (length, fps) in sequences(folder).items():
        frames = list(read_detections(folder / name / "det/det.txt"))
        yield name, fps, frames + [np.empty((0, 6))] * (length - len(frames))


def ours(frames: list[np.ndarray], fps: float, detect_every: int = 1) -> Steps:
    from streamproc_tracking._tracker import Tracker

    tracker = Tracker()
    for index, rows in enumerate(frames):
        if index % detect_every:
            yield lambda at=index / fps: tracker.predict(at)
        else:
            yield lambda rows=rows, at=index / fps: tracker.update(rows, at)


def peer(frames: list[np.ndarray], fps: float, name: str = "ByteTrack") -> Steps:
    import trackers
    from supervision import Detections

    # Detection files have no images to find camera motion in.
    options = {"enable_cmc": False} if name == "BoTSORT" else {}
    tracker = getattr(trackers, f"{name}Tracker")(frame_rate=fps, **options)
    for rows in frames:
        found = Detections(xyxy=rows[:, :4].copy(), confidence=rows[:, 4], class_id=rows[:, 5].astype(int))
        yield lambda found=found: tracker.update(found)


def write_results(path: Path, steps: Steps) -> None:
    from streamproc_tracking._runner.mot import mot_lines

    with path.open("w") as file:
        for number, step in enumerate(steps, 1):
            out = step()
            ids, boxes = (out.ids, out.boxes) if hasattr(out, "ids") else (out.tracker_id, out.xyxy)
            tracks = [{"id": i, "box": box, "score": 1} for i, box in zip(ids, boxes, strict=True) if i >= 0]
            file.write(mot_lines(number, {"tracks": tracks}))


def accuracy(folder: Path, args: argparse.Namespace) -> None:
    wanted = {part: names for part, names in parts(folder).items() if part in args.parts and names}
    loaded = [clip for clip in clips(folder) if any(clip[0] in names for names in wanted.values())]
    runs = {f"streamproc, detect_every={n}": (ours, [n]) for n in args.detect_every}
    if args.peer:
        runs |= {f"trackers {name}": (peer, [name]) for name in ("ByteTrack", "OCSORT", "BoTSORT")}
    for title, (tracker, extra) in runs.items():
        with tempfile.TemporaryDirectory() as results:
            for name, fps, frames in loaded:
                write_results(Path(results, f"{name}.txt"), tracker(frames, fps, *extra))
            for part, names in wanted.items():
                figures = "  ".join(f"{key} {x:<6}" for key, x in score(folder, results, names).items())
                print(f"{folder.name:<22}{part:<10}{title:<29}{figures}", flush=True)


def seconds_for(steps: Steps) -> float:
    ready = list(steps)
    start = time.process_time()
    for step in ready:
        step()
    return time.process_time() - start


def speed(folder: Path, args: argparse.Namespace) -> None:
    """The trackers take turns on each sequence, and each one's best round counts. Only updates are timed."""
    totals, updates = np.zeros(2), 0
    for _, fps, frames in clips(folder):
        rounds = [[seconds_for(tracker(frames, fps)) for tracker in (ours, peer)] for _ in range(args.rounds)]
        totals += np.min(rounds, axis=0)
        updates += len(frames)
    mine, theirs = 1e6 * totals / updates
    times = f"streamproc {mine:5.0f} µs   ByteTrack {theirs:5.0f} µs"
    print(f"{folder.name:<22}{times}   ratio {mine / theirs:.3f}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("--sets", nargs="+", help="folder names (default: all)")
    parser.add_argument("--parts", nargs="+", choices=["tuning", "held-out", "all"], default=["tuning"])
    parser.add_argument("--detect-every", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument("--peer", action="store_true", help="score ByteTrack, OC-SORT and BoT-SORT too")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each sequence")
    args = parser.parse_args()
    data = Path(os.environ.get("STREAMPROC_DATA", ""), "mot")
    folders = [data / name for name in args.sets] if args.sets else sorted(data.glob("*/"))
    if not folders:
        parser.error("set STREAMPROC_DATA to a folder that has the sets under mot/")
    if Path(sys.prefix).resolve() != PEER_VENV.resolve():
        sources = os.pathsep.join([str(ROOT), str(ROOT / "sessions")])
        command = [peer_python(), "-m", __spec__.name, *sys.argv[1:]]
        return subprocess.call(command, env=os.environ | {"PYTHONPATH": sources})
    for folder in folders:
        {"accuracy": accuracy, "speed": speed}[args.measure](folder, args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
