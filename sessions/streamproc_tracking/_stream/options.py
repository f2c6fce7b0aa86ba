"""What a client may choose for its stream, and the checks on it."""

import difflib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from streamproc import BadOptions

# Labels are bounded, because each result repeats them and each snapshot holds them all.
_MAX_LABEL, _MAX_LABELS = 100, 50_000
# Finding a similar name for a hint is slow, so only this many names, of this length, are compared.
_MAX_HINTED, _LONGEST_HINTED = 200, 24


@dataclass(frozen=True)
class TrackingOptions:
    """docs/tracking.md says what each means. Snapshots store them, so a new one needs a default."""

    classes: list[str] | None = None
    labels: Sequence[str] = ()
    min_score: float | None = None
    fps: float = 30.0
    bgr: bool = False
    detect_every: int = 1
    camera_motion: bool | None = None
    detect_rate: float | None = None
    skip_still: bool | None = None

    @functools.cached_property
    def class_set(self) -> frozenset[str]:
        return frozenset(self.classes or ())

    def wants(self, labels: Sequence[str], kind: float) -> bool:
        """Whether `classes` asks for this class number."""
        classes = self.class_set
        return not classes or label_of(labels, int(kind)) in classes or str(int(kind)) in classes

    def check(self, model_labels: Sequence[str]) -> None:
        for name, rate in ("fps", self.fps), ("detect_rate", self.detect_rate):
            if rate is not None and not (math.isfinite(rate) and rate >= 1e-6):
                raise BadOptions(f"{name} must be above 0, not {rate}")
        if self.detect_every < 1:
            raise BadOptions(f"detect_every must be 1 or more, not {self.detect_every}")
        check_range("min_score", self.min_score, 1)
        for name, texts in ("labels", self.labels), ("classes", self.classes or []):
            if len(texts) > _MAX_LABELS:
                raise BadOptions(f"{name} has {len(texts):,} names; the limit is {_MAX_LABELS:,}")
            if (longest := max(map(len, texts), default=0)) > _MAX_LABEL:
                raise BadOptions(f"{name} has a name of {longest:,} characters; the limit is {_MAX_LABEL}")
        known = dict.fromkeys([*model_labels, *self.labels])
        for name in self.classes or ():
            if name not in known and not name.isdecimal():
                raise BadOptions(f"there is no class {name!r}; {_hint(name, [*known])}")


def label_of(labels: Sequence[str], kind: int) -> str:
    return labels[kind] if 0 <= kind < len(labels) else str(kind)


def check_range(name: str, value: float | None, highest: float) -> None:
    if value is not None and not 0 <= value <= highest:
        raise BadOptions(f"{name} must be from 0 to {highest}, not {value}")


def _hint(name: str, known: list[str]) -> str:
    if not known:
        return "the classes have no names here: give their numbers, or name them with labels"
    short = [each for each in known[:_MAX_HINTED] if len(each) <= _LONGEST_HINTED]
    close = difflib.get_close_matches(name.lower(), short, n=1, cutoff=0.8)
    guess = f"did you mean {close[0]!r}? " if close else ""
    more = " and more" if len(known) > _MAX_HINTED else ""
    return f"{guess}the classes are {', '.join(known[:_MAX_HINTED])}{more}"
