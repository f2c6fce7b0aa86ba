"""Capture times as a camera gives them, turned into steps that never go back."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    last_time: float | None = None
    #: The last step forward.
    interval: float | None = None
    #: How far the camera's time is behind where it would be had it never jumped back.
    behind: float = 0.0

    def step(self, time: float) -> tuple[float, float]:
        """Seconds since the last frame, and by how many that may be wrong.

        Where time does not advance, one frame is taken to have passed. But it may be a late frame.
        """
        previous, self.last_time = self.last_time, time
        if previous is None:
            return 0.0, 0.0
        seconds, frame = time - previous, self.interval or 1 / 30
        if seconds <= 0:
            self.behind += frame - seconds
            return frame, min(frame - seconds, 3 * frame) if seconds else 0.0
        if self.behind and seconds > 0.9 * self.behind:
            # The jump back was a glitch, not a reset, and this is the return from it.
            behind, self.behind = self.behind, 0.0
            return max(seconds - behind, 0.0), min(behind, 3 * frame)
        self.interval = seconds
        return seconds, 0.0
