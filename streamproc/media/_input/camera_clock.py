"""Holds a live source's timestamps against this machine's clock, and spreads its bursts out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from streamproc.media._input.track import VideoTrack

if TYPE_CHECKING:
    from av import Packet

#: The longest that a packet is held back. It is three segments of a slow HLS playlist.
MAX_HOLD_SECONDS = 30.0
# A burst is played this much faster than real time, so that the delay that it brought wears off.
_CATCH_UP_SPEED = 1.2
# How fast the limit on holding falls while packets come steadily, in seconds per second.
_HOLD_DECAY = 0.1
# A timestamp may be this far from where it is expected, and with B-frames so many pictures more.
_JITTER_SECONDS, _REORDERED_PICTURES = 0.5, 8
# A lag that grows more slowly than this, in seconds per second, is the drift between two crystals.
_MAX_DRIFT = 0.01
# A camera's rate is measured from after its first burst, in windows, and corrected if it is far off.
_SETTLE_SECONDS, _RATE_WINDOW_SECONDS, _RATE_TOLERANCE = 3.0, 20.0, 0.15


class CameraClock:
    """Corrects each packet's timestamp, and says when the packet is due.

    Timestamps are kept while they agree with the packets' arrival. A leap that no silence accounts for means
    that the camera's clock was set, and is taken out.

    Video that comes in bursts, as HLS does, would look like lag to live mode, which drops frames for that. So
    a burst is spread over the time that it shows. No packet is held for more than twice the longest recent
    silence, so a steady camera is not delayed. `hold` is that limit at the start, and `delay` is how long
    the first packet is held.

    With `check_rate`, a camera whose timestamps run at the wrong speed is corrected too.
    """

    def __init__(
        self, track: VideoTrack, now: float, hold: float, check_rate: bool, delay: float = 0.0
    ) -> None:
        self.track, self._hold, self._check_rate = track, max(hold, 2 * delay), check_rate
        self._arrived, self._due = now, now + delay
        #: The latest timestamp in display order, as the camera gave it and as corrected.
        self._newest: float | None = None
        self._corrected = 0.0
        #: The usual step between timestamps, and the last one.
        self._step = self._stated_step = 1 / track.fps
        self._reorder_seconds = _REORDERED_PICTURES * self._step if track.context.has_b_frames else 0.0
        #: How far the video has fallen behind real time. A step of that size only catches up.
        self._lag = 0.0
        #: Our seconds in one of the camera's.
        self._rate = 1.0
        #: How long to wait for the first burst to pass.
        self._settling = _SETTLE_SECONDS
        #: The length of the window that measures the rate, by each clock.
        self._our_seconds = self._camera_seconds = 0.0

    def delay(self, now: float) -> float:
        """How long the next connection's video has to be held, to follow what is still held of this one's."""
        return self._due - self._arrived if self._due > now else 0.0

    def schedule(self, packet: Packet[Any], arrived: float) -> float:
        """Correct the packet's timestamp in place. Returns when it is due, by the monotonic clock."""
        silence, step = arrived - self._arrived, 0.0
        if (timestamp := self.track.timestamp(packet)) is not None:
            step = self._advance(timestamp, arrived)
            assert self._newest is not None
            self.track.set_timestamp(packet, self._corrected + (timestamp - self._newest) * self._rate)
        self._arrived = arrived
        self._lag = max(self._lag + silence * (1 - _MAX_DRIFT) - step, 0.0)
        self._hold = min(max(self._hold - _HOLD_DECAY * silence, 2 * silence), MAX_HOLD_SECONDS)
        self._measure_rate(step, silence)
        paced = min(self._due + step / _CATCH_UP_SPEED, arrived + self._hold)
        self._due = max(paced, self._due, arrived)
        return self._due

    def _advance(self, timestamp: float, arrived: float) -> float:
        """Move on to this timestamp. Returns the seconds by which the video has advanced."""
        if self._newest is None:
            self._newest = timestamp
            return 0.0
        stated, tolerance = timestamp - self._newest, _JITTER_SECONDS + self._reorder_seconds
        if -tolerance <= stated < 0:
            return 0.0  # A B-frame.
        # Pictures may be missing for as long as we were kept waiting. And a long step is no leap if the one
        # before it was as long: the camera has lowered its frame rate.
        waited = max(self._lag, arrived - self._due)
        if 0 < stated * self._rate <= tolerance + waited or 0 < stated <= 1.5 * self._stated_step:
            self._step = stated if stated <= 1.5 * self._stated_step else self._step
            step = stated * self._rate
        elif (silence := arrived - self._arrived) > max(self._hold, tolerance):
            step = silence  # The camera was away, and its timestamps do not say for how long.
        else:
            step = self._step * self._rate
        self._newest, self._stated_step = timestamp, stated
        self._corrected += step
        return step

    def _measure_rate(self, step: float, silence: float) -> None:
        if self._settling > 0:
            self._settling -= silence
            return
        self._our_seconds += silence
        self._camera_seconds += step / self._rate
        # A stall at either end of the window must be small beside the window.
        if (
            self._check_rate
            and self._camera_seconds
            and self._our_seconds > _RATE_WINDOW_SECONDS + 10 * self._hold
        ):
            rate = self._our_seconds / self._camera_seconds
            self._rate = rate if abs(rate - 1) > _RATE_TOLERANCE else 1.0
            self._our_seconds = self._camera_seconds = 0.0
