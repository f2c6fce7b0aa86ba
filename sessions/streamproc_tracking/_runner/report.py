"""What `track` tells its user about one source."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from streamproc import Outcome, SetupError

_FAILURES_A_MINUTE = 5
_FAILURES_TO_GIVE_UP = 100


class RunReport:
    """Counts outcomes, and says what goes wrong without flooding a log that may run for months."""

    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self._name, self._say = name, say
        self._began = time.monotonic()
        self._answered = self._dropped = self._failed = 0
        self._ids = range(0)
        self._untold: list[str] = []
        self._failed_at: deque[float] = deque(maxlen=_FAILURES_A_MINUTE)
        self._warnings: set[str] = set()
        self.counts: dict[str, dict[str, int]] = {}

    def note(self, number: int, outcome: Outcome) -> None:
        if outcome.dropped:
            self._dropped += 1
        elif outcome.error:
            self._failed += 1
            now = time.monotonic()
            if len(self._failed_at) < _FAILURES_A_MINUTE or now - self._failed_at[0] > 60:
                self._failed_at.append(now)
                self._untold.append(f"frame {number}: {outcome.error}")
            if self._failed >= _FAILURES_TO_GIVE_UP and not self._answered:
                self.conclude([])
        else:
            self._answered += 1
            self.counts = outcome.result.get("counts", {})
            if ids := [track["id"] for track in outcome.result["tracks"]]:
                self._ids = range(self._ids.start or min(ids), max(self._ids.stop, max(ids) + 1))
            if (warning := outcome.result.get("warning")) and warning not in self._warnings:
                self._warnings.add(warning)
                self._say(f"{self._name}: {warning}")
        # Failures are held back until a frame succeeds. If none does, `conclude` gives the first one.
        while self._answered and self._untold:
            self._say(f"{self._name}, {self._untold.pop(0)}")

    def conclude(self, written: list[Path]) -> None:
        """Sum up, or raise if any frame failed."""
        for place, totals in self.counts.items():
            counts = ", ".join(f"{count} {way}" for way, count in totals.items())
            self._say(f"{self._name}, {place}: {counts}")
        if self._untold:
            raise SetupError(f"{self._name}: no frame could be tracked; {self._untold[0]}")
        if self._failed:
            raise SetupError(f"{self._name}: {self._failed} of {self._failed + self._answered} frames failed")
        dropped = f", {self._dropped} dropped" if self._dropped else ""
        rate = self._answered / (time.monotonic() - self._began)
        paths = f" -> {', '.join(map(str, written))}" if written else ""
        counts = f"{self._answered} frames{dropped}, {len(self._ids)} IDs, {rate:.1f} frames/s"
        self._say(f"{self._name}: {counts}{paths}")
