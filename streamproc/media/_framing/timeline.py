"""The times that a source's frames carry."""

from streamproc.media._input.track import InputPacket, VideoTrack


class VideoTimeline:
    """Turns timestamps, which may be missing or start again, into seconds that rise from 0."""

    def __init__(self) -> None:
        #: The latest picture's time; None before the first.
        self.now: float | None = None
        self._track: VideoTrack | None = None
        self._arrived_at: float | None = None
        self._period = 0.0
        self._offset: float | None = None

    def tick(self, track: VideoTrack, timestamp: float | None, arrival: InputPacket) -> dict[str, float]:
        """The time fields of the next picture in display order."""
        step = self._period
        if track is not self._track:
            self._track, self._offset, self._period = track, None, 1 / track.fps
            if arrival.at is not None and self._arrived_at is not None:
                # Timestamps say nothing of how long a camera was away.
                step = max(arrival.at - self._arrived_at, step)
        self._arrived_at = arrival.at
        if track.untimed:
            timestamp = arrival.at
        expected = 0.0 if self.now is None else self.now + step
        if timestamp is None:
            self.now = expected
        elif self._offset is None or self.now is None or timestamp + self._offset <= self.now:
            self._offset, self.now = expected - timestamp, expected
        else:
            self._period = min(timestamp + self._offset - self.now, 1.0)
            self.now = timestamp + self._offset
        if arrival.wall_time is None:
            return {"time": self.now}
        return {"time": self.now, "wall_time": arrival.wall_time}
