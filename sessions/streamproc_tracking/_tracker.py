"""One stream's tracker: boxes in, boxes with lasting IDs out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

Floats = NDArray[np.float64]

BOX, RATE = slice(0, 4), slice(4, 8)
ID, SEEN, SCORE, CLASS, SHOWN = range(8, 13)


@dataclass(frozen=True, slots=True)
class Tracks:
    """The tracks of one frame. Row i of each array belongs to `ids[i]`."""

    ids: NDArray[np.int64]
    boxes: Floats
    scores: Floats
    classes: NDArray[np.int64]
    velocities: Floats
    ended: list[int]


class Tracker:
    """Follows one stream's objects from frame to frame."""

    def __init__(self, keep_lost: float = 1.0) -> None:
        self.keep_lost = keep_lost
        self.next_id = 1
        self._time = 0.0
        self._table: Floats = np.empty((0, 13))

    def update(self, detections: NDArray[Any], time: float, warp: NDArray[Any] | None = None) -> Tracks:
        step = self._advance(time, warp)
        table, found = self._table, detections[detections[:, 4] > 0.3]
        a, b = table[:, None, BOX], found[None, :, :4]
        shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
        areas = (a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2)
        overlap = shared / np.maximum(areas - shared, 1e-9)
        rows, columns = linear_sum_assignment(overlap, maximize=True)
        good = overlap[rows, columns] > 0.2
        rows, columns = rows[good], columns[good]
        error = found[columns, :4] - table[rows, BOX]
        table[rows, BOX] += 0.7 * error
        table[rows, RATE] += 0.15 * error / max(step, 0.01)
        table[:, SHOWN] = 0
        table[rows, SHOWN], table[rows, SEEN] = 1, self._time
        table[rows, SCORE : CLASS + 1] = found[columns, 4:]
        fresh = np.delete(found, columns, axis=0)
        fresh = fresh[fresh[:, 4] > 0.6]
        born = np.zeros((len(fresh), 13))
        born[:, BOX], born[:, SCORE : CLASS + 1] = fresh[:, :4], fresh[:, 4:]
        born[:, ID], born[:, SEEN], born[:, SHOWN] = self.next_id + np.arange(len(fresh)), self._time, 1
        self.next_id += len(fresh)
        over = self._time - table[:, SEEN] > self.keep_lost
        self._table = np.concatenate([table[~over], born])
        return self._report(table[over, ID].astype(int).tolist())

    def predict(self, time: float, warp: NDArray[Any] | None = None) -> Tracks:
        self._advance(time, warp)
        return self._report([])

    def snapshot(self) -> dict[str, Any]:
        return {"version": 0, "next_id": self.next_id, "time": self._time, "table": self._table.copy()}

    @classmethod
    def restore(cls, snapshot: dict[str, Any]) -> Self:
        tracker = cls()
        tracker.next_id, tracker._time = snapshot["next_id"], snapshot["time"]
        tracker._table = np.array(snapshot["table"])
        return tracker

    def _advance(self, time: float, warp: NDArray[Any] | None) -> float:
        step, self._time = max(time - self._time, 0.0), time
        self._table[:, BOX] += step * self._table[:, RATE]
        if warp is not None:
            corners = self._table[:, BOX].reshape(-1, 2)
            self._table[:, BOX] = (corners @ warp[:, :2].T + warp[:, 2]).reshape(-1, 4)
        return step

    def _report(self, ended: list[int]) -> Tracks:
        shown = self._table[self._table[:, SHOWN] > 0]
        ids, classes = shown[:, ID].astype(np.int64), shown[:, CLASS].astype(np.int64)
        return Tracks(
            ids, shown[:, BOX], shown[:, SCORE], classes, (shown[:, 4:6] + shown[:, 6:8]) / 2, ended
        )
