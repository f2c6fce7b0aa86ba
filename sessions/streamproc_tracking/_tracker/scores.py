"""What a score means. Detectors calibrate differently, so each is judged by the stream's usual score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._tracker.detections import Detections

_FIRST_USUAL, _LEAST_USUAL, _REMEMBERED = 0.6, 0.5, 300
# Fractions of the usual score. Raising the second or the third finds objects later, and fewer false ones.
_IGNORE_BELOW, _START_FROM, _SURE_FROM = 0.1, 0.8, 0.95
_DOUBT_AT_ZERO = 4.0
# Doubt stops changing at these fractions. So a faint box right on its track still keeps it going.
_LOWEST, _HIGHEST = 0.4, 1.25


@dataclass(slots=True)
class ScoreScale:
    #: A running mean of the scores of tracked objects, and how many went into it.
    usual: float = _FIRST_USUAL
    seen: int = 0

    @property
    def start(self) -> float:
        """The lowest score that starts a track."""
        return _START_FROM * self.usual

    @property
    def sure(self) -> float:
        """The lowest score that needs no second sighting."""
        return _SURE_FROM * self.usual

    def learn(self, scores: list[float]) -> None:
        count = len(scores)
        self.seen += count
        usual = self.usual + (sum(scores) - count * self.usual) / min(self.seen, _REMEMBERED + count)
        self.usual = max(usual, _LEAST_USUAL)

    def read(
        self, rows: NDArray[Any], appearance: NDArray[Any] | None, start: float, max_boxes: int
    ) -> Detections | None:
        """The rows that are worth a look, if there are any."""
        if len(rows) > max_boxes:
            best = np.argpartition(-rows[:, 4], max_boxes)[:max_boxes]
            rows, appearance = rows[best], None if appearance is None else appearance[best]
        scores, floor = rows[:, 4].tolist(), min(_IGNORE_BELOW * self.usual, start)
        if scores and min(scores) < floor:
            kept = [index for index, score in enumerate(scores) if score >= floor]
            rows, appearance = rows.take(kept, 0), None if appearance is None else appearance[kept]
            scores = rows[:, 4].tolist()
        if not scores:
            return None
        low, high, slope = _LOWEST * self.usual, _HIGHEST * self.usual, _DOUBT_AT_ZERO / self.usual
        doubt = [_DOUBT_AT_ZERO - slope * (low if x < low else high if x > high else x) for x in scores]
        return Detections.from_rows(rows, doubt, appearance)
