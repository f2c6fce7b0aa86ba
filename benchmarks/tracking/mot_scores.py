"""HOTA, MOTA and IDF1 of MOTChallenge result files, computed by `trackeval`.

    python -m benchmarks.tracking.mot_scores TRUTH_FOLDER RESULTS_FOLDER [SEQUENCE ...]

TRUTH_FOLDER holds SEQUENCE/gt/gt.txt and SEQUENCE/seqinfo.ini, and RESULTS_FOLDER holds SEQUENCE.txt.
`score` works from any Python: without `trackeval` it runs this file in a venv of its own, .peers/trackers.
"""

import configparser
import contextlib
import importlib.util
import io
import json
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

PEER_VENV = Path(__file__).resolve().parents[2] / ".peers" / "trackers"
# The last four are for streamproc itself, which the tracker benchmark imports there.
PEER_PACKAGES = ["trackers==2.6.1", "trackeval", "msgspec", "numba", "webencodings", "websockets"]


def peer_python() -> Path:
    """The Python that has the peer tracker and the evaluator. The first call installs them."""
    python = PEER_VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    ready = PEER_VENV / "installed.txt"
    if not ready.exists() or ready.read_text().split() != PEER_PACKAGES:
        print(f"Installing {', '.join(PEER_PACKAGES)} into {PEER_VENV}", file=sys.stderr)
        if not python.exists():
            venv.create(PEER_VENV, with_pip=True, symlinks=sys.platform != "win32")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        ready.write_text("\n".join(PEER_PACKAGES))
    return python


def sequences(truth: Path) -> dict[str, tuple[int, float]]:
    """Each sequence's number of frames and frame rate, by name."""
    found = {}
    for path in sorted(truth.glob("*/seqinfo.ini")):
        parser = configparser.ConfigParser()
        parser.read_string(path.read_text())
        section = parser["Sequence"]
        found[path.parent.name] = int(section["seqLength"]), float(section.get("frameRate", "30"))
    if not found:
        raise SystemExit(f"{truth} has no SEQUENCE/seqinfo.ini")
    return found


def score(truth: Path | str, results: Path | str, names: Sequence[str] = ()) -> dict[str, float]:
    """HOTA, DetA, AssA, MOTA and IDF1 in percent, and ID switches (IDSW), over `names` or all sequences."""
    truth, results = Path(truth).resolve(), Path(results).resolve()
    if importlib.util.find_spec("trackeval"):
        with contextlib.redirect_stdout(io.StringIO()):
            return _evaluate(truth, results, names)
    done = subprocess.run([peer_python(), "-P", __file__, truth, results, *names], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"could not score {results}")
    return json.loads(done.stdout)


def _has_classes(labels: Path) -> bool:
    """Whether the eighth column is a class. From MOT16 on it is, and boxes on distractors are forgiven."""
    column = np.loadtxt(labels, delimiter=",", ndmin=2)[:, 7]
    return bool(((column >= 1) & (column <= 13) & (column % 1 == 0)).all())


def _evaluate(truth: Path, results: Path, names: Sequence[str]) -> dict[str, float]:
    from trackeval.datasets import MotChallenge2DBox
    from trackeval.metrics import CLEAR, HOTA, Identity

    lengths = {name: length for name, (length, _) in sequences(truth).items() if not names or name in names}
    for name in lengths:
        if not (results / f"{name}.txt").exists():
            raise SystemExit(f"{results} has no {name}.txt")
    rules = "MOT17" if all(_has_classes(truth / name / "gt/gt.txt") for name in lengths) else "MOT15"
    config = MotChallenge2DBox.get_default_dataset_config()
    config.update(GT_FOLDER=str(truth), SEQ_INFO=lengths, SKIP_SPLIT_FOL=True, TRACKER_SUB_FOLDER="")
    config.update(TRACKERS_FOLDER=str(results.parent), TRACKERS_TO_EVAL=[results.name])
    config.update(BENCHMARK="MOT20" if all(name.startswith("MOT20") for name in lengths) else rules)
    reader = MotChallenge2DBox(config)

    parts = {metric: {} for metric in (HOTA(), CLEAR(), Identity())}
    for name in lengths:
        boxes = reader.get_preprocessed_seq_data(reader.get_raw_seq_data(results.name, name), "pedestrian")
        for metric, by_sequence in parts.items():
            by_sequence[name] = metric.eval_sequence(boxes)
    totals = {}
    for metric, by_sequence in parts.items():
        totals |= metric.combine_sequences(by_sequence)
    percentages = ("HOTA", "DetA", "AssA", "MOTA", "IDF1")
    figures = {name: round(100 * float(np.mean(totals[name])), 2) for name in percentages}
    return figures | {"IDSW": int(totals["IDSW"])}


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    print(json.dumps(score(sys.argv[1], sys.argv[2], sys.argv[3:])))
