"""What a score means. Detectors calibrate differently, so each is judged by the stream's usual score."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._tracker.detections import Detections
from streamproc_tracking._tracker.moving_box import BoxRun, extend_runs

_FIRST_USUAL, _REMEMBERED = 0.6, 300
# The usual score stays above this or, for a faint detector, above this fraction of its best score.
_LEAST_USUAL, _LEAST_OF_BEST = 0.5, 0.6
_CERTAIN = 0.99  # a detector that gives this score is not faint after all
# A box that scores this much for this many seconds and frames may be an object, even if it stands still.
_STILL_SCORE, _STILL_SECONDS, _STILL_FRAMES = 0.25, 0.5, 5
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
    #: The highest score so far, of any class.
    best: float = 0.0
    #: Until something is tracked: the best boxes, which may be a faint detector's objects or mere noise.
    runs: list[BoxRun] = field(default_factory=list)
    #: Whether an object was seen before any score had reached the detector's default `min_score`.
    faint: bool = False

    @property
    def start(self) -> float:
        """The lowest score that starts a track."""
        return _START_FROM * self.usual

    @property
    def sure(self) -> float:
        """The lowest score that needs no second sighting."""
        return _SURE_FROM * self.usual

    def calibrate(self, rows: NDArray[Any], time: float, default_min_score: float) -> float:
        """Take a frame's detections, and lower the scale if they are a faint detector's.

        An ordinary detector gives faint boxes too, in an empty scene. But those come and go, or stay on the
        furniture, whereas an object's box moves. Where the user has chosen which boxes to keep, so that no
        `default_min_score` applies, it is enough that a box lasts. Gives the `min_score` to apply.
        """
        self.best = max(self.best, 0.0, *rows[:, 4].tolist())
        self.runs = [] if self.seen else extend_runs(self.runs, rows, time)
        for run in self.runs:
            score = run.score_sum / run.frames
            lasts = run.frames >= _STILL_FRAMES and time - run.began >= _STILL_SECONDS
            is_object = run.has_moved or (lasts and score >= _STILL_SCORE and not default_min_score)
            if is_object and not self.seen and 0 < score < max(self.start, default_min_score):
                self.learn([score])
                self.faint = self.best < default_min_score
        self.faint &= self.best < _CERTAIN
        return min(default_min_score, _LEAST_OF_BEST * self.best) if self.faint else default_min_score

    def learn(self, scores: list[float]) -> None:
        if not (count := len(scores)):
            return
        self.seen += count
        usual = self.usual + (sum(scores) - count * self.usual) / min(self.seen, _REMEMBERED + count)
        self.usual = max(usual, min(_LEAST_USUAL, _LEAST_OF_BEST * self.best or _LEAST_USUAL))

    def snapshot(self) -> dict[str, Any]:
        return asdict(self) | {"runs": [tuple(run) for run in self.runs]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        scale = cls(**saved)
        scale.runs = [BoxRun(*run) for run in scale.runs]
        return scale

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
        if appearance is not None:
            appearance = np.ascontiguousarray(appearance, np.float32)
        return Detections.from_rows(np.asarray(rows, np.float64), np.array(doubt), appearance)
