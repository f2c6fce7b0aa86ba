"""Brings a tracker's stored state up to the current version. A change to what is stored needs a new one."""

from typing import Any

import numpy as np

from streamproc_tracking._tracker.detections import to_corners

VERSION = 3


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    if "_table" in saved:
        saved = _from_pickle(saved)
    if saved["version"] == 1:
        saved = _from_version_1(saved)
    if saved["version"] == 2:
        saved = _from_version_2(saved)
    if saved["version"] != VERSION:
        raise ValueError(f"this release cannot read a tracker snapshot of version {saved['version']}")
    return saved


def _from_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled tracker of version 1 holds its snapshot's fields as attributes."""
    saved = {name.lstrip("_"): value for name, value in attributes.items()}
    clock = {name: getattr(saved["clock"], name) for name in ("last_time", "interval", "behind")}
    return saved | {"version": 1, "clock": clock}


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one table, with a column for each track."""
    table, interval = np.array(saved["table"], np.float64), saved["clock"]["interval"] or 0.0
    names = ("mean", "rate", "variance", "covariance", "rate_variance", "agility", "noise", "last_error")
    # Each array has four rows there. The fifth, for how hidden a track is, starts as a new track's does.
    blocks = np.split(np.vstack([table[:4], table[12:40]]), len(names))
    fifth_rows = np.outer([0, 0, 1, 0, 0, 40, 5.5, 0], np.ones(table.shape[1]))
    filters = {name: np.vstack(rows) for name, *rows in zip(names, blocks, fifth_rows, strict=True)}
    filters["mean"][1] += filters["mean"][3] / 2  # y was the centre
    filters["noise"] *= 0.008  # version 1 stored noise in this unit
    # The next prediction overwrites these two, except for the fifth row of `size`.
    filters["size"], filters["expected_error"] = np.full_like(filters["mean"], 6.0), filters["noise"]
    last_seen = to_corners(filters["mean"] - filters["rate"] * table[6]).tolist()  # row 6 is `lost`
    tracks = [
        {
            "id": int(id),
            "kind": kind,
            "corners": last_seen[index],
            "score": score,
            "age": age,
            "lost": lost,
            "misses": 0 if index in saved["shown"] or not lost else max(1, round(lost / (interval or lost))),
            "lead": int(lead),
            "leaps": [],
        }
        for index, (score, lost, age, id, kind, lead) in enumerate(table[5:11].T.tolist())
    ]
    return {name: saved[name] for name in ("start_score", "next_id", "shown", "hurry")} | {
        "version": 2,
        "keep_lost": None if saved["keep_lost"] == 1.5 else saved["keep_lost"],  # 1.5 was the default
        "tracks": tracks,
        "filters": filters,
        # A stream that has been running is not refused for its times now.
        "clock": saved["clock"]
        | {"interval": interval, "steps": [interval] * bool(interval), "in_seconds": True},
        "pace": 1.0,
        "scores": {"usual": saved["usual_score"], "seen": saved["scores_seen"]},
    }


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has only the lead of a track's class over all others, and takes no detector to be faint."""
    tracks = [dict(track) for track in saved["tracks"]]
    for track in tracks:
        track["votes"] = {track["kind"]: min(max(track.pop("lead"), 0), 50) + 1}
    scores = saved["scores"] | {"best": 1.0 if saved["scores"]["seen"] else 0.0, "runs": []}
    return saved | {"version": 3, "tracks": tracks, "scores": scores, "clock": saved["clock"] | {"runs": []}}
