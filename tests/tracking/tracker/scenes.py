"""Made-up scenes whose true identities are known."""

import numpy as np

from streamproc_tracking._tracker import Tracker

NOTHING = np.empty((0, 6))


def box(x, y=200.0, score=0.9, kind=0, width=40.0, height=100.0):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, score, kind]


def run(frames, times=None, tracker=None):
    """Each frame's tracks. A frame is a list of boxes, or None where the detector did not run."""
    tracker = tracker or Tracker()
    times = np.arange(len(frames)) / 30 if times is None else times
    return [
        tracker.predict(time) if rows is None else tracker.update(np.array(rows).reshape(-1, 6), time)
        for rows, time in zip(frames, times, strict=True)
    ]


def street(times, seed=0):
    """Eight walkers, who pass close by each other at up to a fifth of their width per frame at 30 fps."""
    rng = np.random.default_rng(seed)
    speeds = np.array([90, -150, 240, -60, 180, -240, 120, -200])
    frames = []
    for time in times:
        rows = [box(900 + speed * (time - 2), 200 + 45 * lane) for lane, speed in enumerate(speeds)]
        frames.append(rows + rng.normal(size=(8, 6)) * [1, 1, 1, 1, 0.02, 0])
    return frames


def ids_by_object(frames, results):
    """For each object (its place in the frames' lists), the IDs of the tracks that lay closest to it."""
    seen = [set() for _ in max(frames, key=len)]
    for rows, tracks in zip(frames, results, strict=True):
        for track_id, corners in zip(tracks.ids, tracks.boxes, strict=True):
            seen[np.abs(np.array(rows)[:, :4] - corners).sum(axis=1).argmin()].add(int(track_id))
    return seen


def assert_one_id_each(frames, results):
    seen = ids_by_object(frames, results)
    assert [len(ids) for ids in seen] == [1] * len(seen), seen
    assert len(set.union(*seen)) == len(seen), seen


def all_ids(results):
    return {int(each) for tracks in results for each in tracks.ids}


def plain(tracks):
    arrays = (tracks.ids, tracks.boxes, tracks.scores, tracks.classes, tracks.velocities)
    return [array.tolist() for array in arrays] + [tracks.ended]
