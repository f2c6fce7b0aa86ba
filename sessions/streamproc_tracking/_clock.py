"""Capture times as a camera gives them, turned into steps that never go back."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    last_time: float | None = None
    #: The last step forward.
    interval: float | None = None
    #: How far the camera's time is behind where it would be had it never jumped back.
    behind: float = 0.0

    def step(self, time: float) -> float:
        """Seconds since the last frame. Where time does not advance, one frame is taken to have passed."""
        previous, self.last_time = self.last_time, time
        if previous is None:
            return 0.0
        seconds = time - previous
        if seconds <= 0:
            guess = self.interval or 1 / 30
            self.behind += guess - seconds
            seconds = guess
        elif self.behind and seconds > 0.9 * self.behind:
            # The jump back was a glitch, not a reset, and this is the return from it.
            seconds, self.behind = max(seconds - self.behind, 0.0), 0.0
        else:
            self.interval = seconds
        return seconds
