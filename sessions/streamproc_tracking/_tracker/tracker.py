"""One stream's tracker: boxes in, boxes with lasting IDs out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._tracker import fast_motion, migrations
from streamproc_tracking._tracker.association import Pairs, match, match_tops, rematch
from streamproc_tracking._tracker.clock import CaptureClock
from streamproc_tracking._tracker.detections import Detections, distinct
from streamproc_tracking._tracker.kalman import KalmanFilters
from streamproc_tracking._tracker.scores import ScoreScale
from streamproc_tracking._tracker.tracklet import Tracklet
from streamproc_tracking._types import Floats

#: Whether the user wants the tracks of a class.
Wanted = Callable[[float], bool]

# By default an unseen object keeps its ID for this long, or for this many frames if that is longer.
_KEEP_SECONDS, _KEEP_MISSES = 1.5, 6
_MAX_LOST = 1000
# Detectors blink, so a track of some age is still shown for a while after its last detection, as long as its
# place is known to a fraction of its width. Raising the last two fills more gaps, and leaves more ghosts.
_COAST_FROM_AGE, _COAST_SECONDS, _COAST_ERROR = 0.27, 0.25, 0.12
_CROWDED = 0.3  # a new box that overlaps another by so much needs a second sighting

# Over a longer step than this, the filters would expect an object anywhere. Slow cameras watch slow scenes,
# so the filters' time is divided by a `pace` that brings the camera's usual step down to this.
_LONGEST_STEP = 0.35
_SLOW_CAMERA_PACE = 2.5  # about a frame a second
_UNKNOWN_STEP = 12.0  # seconds: until a camera has shown its rate, it may be a slow one


@dataclass(slots=True)
class Tracks:
    """The tracks of one frame. Row i of each array belongs to `ids[i]`."""

    ids: NDArray[np.int64]
    #: N x 4: x1, y1, x2, y2.
    boxes: Floats
    scores: Floats
    classes: NDArray[np.int64]
    #: N x 2, in pixels per second.
    velocities: Floats
    #: The IDs that will not be seen again.
    ended: list[int]


class Tracker:
    """Follows one stream's objects from frame to frame.

    `keep_lost` is how many seconds an unseen object keeps its ID: by default 1.5, or six frames if that is
    longer. Raising it bridges longer occlusions, and more often hands an old ID to a newcomer.
    `start_score` is the lowest score that starts a track; by default it follows the stream's usual score.
    Lowering it finds fainter objects, and more false ones. `fps` is the frame rate, if the user gave one.
    """

    def __init__(
        self,
        keep_lost: float | None = None,
        start_score: float | None = None,
        fps: float | None = None,
        first_id: int = 1,
    ) -> None:
        self.keep_lost = keep_lost
        self.start_score = start_score
        self.next_id = first_id
        #: Column i of the filters belongs to track i.
        self._tracks: list[Tracklet] = []
        self._filters = KalmanFilters.empty()
        #: The indices of the tracks that the last update showed.
        self._shown: list[int] = []
        self.clock = CaptureClock(fps)
        self._pace = 1.0
        self.scores = ScoreScale()
        # Whether a new track gets its ID at once, as on the first frame and when detections are far apart.
        self._hurry = True

    def update(
        self,
        detections: NDArray[Any],
        time: float,
        warp: NDArray[Any] | None = None,
        appearance: NDArray[Any] | None = None,
        *,
        max_boxes: int = 1000,
        detected: bool = True,
        wanted: Wanted = lambda kind: True,
    ) -> Tracks:
        """Track a frame's detections: N x 6 finite rows of x1, y1, x2, y2, score, class.

        `time` is in seconds. `warp` is the camera's motion since the last frame, as a 2 x 3 affine map.
        `appearance` has a row of unit length for each detection. Only the best `max_boxes` detections count,
        since time and memory grow with their square. `detected` is false for boxes that were carried along
        from an earlier frame. Every class is tracked, but a track is shown only while its class is `wanted`.
        """
        ended = self._advance(time, warp, misses=1)
        start_score = self.scores.start if self.start_score is None else self.start_score
        if found := self.scores.read(detections, appearance, start_score, max_boxes):
            pairs = match(self._tracks, self._filters, found) if self._tracks else {}
            spare = found.spare(pairs.values(), start_score)
            self._match_leaps(found, pairs, spare)
            if spare and len(pairs) < len(self._tracks):
                self._match_turns(found, pairs, spare)
            if len(pairs) < min(len(self._tracks), len(found.scores)):
                pairs |= match_tops(self._tracks, self._filters, found, pairs)
                spare = [index for index in spare if index not in pairs.values()]
            if pairs:
                self._correct(found, pairs, detected, wanted)
            if spare and (crowding := distinct(found, spare, [*pairs.values()])):
                self._start(found, crowding, wanted)
        ended += self._review(found is not None, wanted)
        self._hurry = self._pace > _SLOW_CAMERA_PACE
        return self._report(ended)

    def predict(self, time: float, warp: NDArray[Any] | None = None) -> Tracks:
        """Move the tracks last shown to a frame that the detector skipped. It counts as no miss."""
        ended = self._advance(time, warp, misses=0)
        self._hurry = True
        return self._report(ended)

    def shown(self) -> list[tuple[Tracklet, bool]]:
        """The tracks of the last result, each with whether it has been seen often enough to be counted."""
        slow = self._pace > _SLOW_CAMERA_PACE
        return [(self._tracks[index], slow or self._tracks[index].settled) for index in self._shown]

    def numbered(self) -> list[Tracklet]:
        """All tracks that have an ID, whether or not they are in view."""
        return [track for track in self._tracks if track.id > 0]

    def _advance(self, time: float, warp: NDArray[Any] | None, misses: int) -> list[int]:
        """Bring the tracks to `time`, and give the IDs that an outage ended."""
        recent_steps, ended = self.clock.steps, []
        seconds, slack, stretch = self.clock.step(float(time))
        # A gap ends all tracks only if it is long for this camera, whose steps may exceed `keep_lost`.
        keep = _KEEP_SECONDS if self.keep_lost is None else self.keep_lost
        if seconds > 2 * keep and seconds > 2 * keep + 5 * max(recent_steps or [_UNKNOWN_STEP]):
            ended, self._hurry = self._keep([]), True
        if seconds > _LONGEST_STEP or self._pace != 1 or stretch != 1:
            before, self._pace = self._pace, max(1.0, self.clock.usual_step / _LONGEST_STEP)
            self._filters.rate *= self._pace / before / stretch
        if slack:
            self._filters.doubt_time(slack / self._pace)
        if warp is not None:
            warp = np.asarray(warp, np.float64)
            self._filters.follow_camera(warp)
            rows = warp.tolist()
            for track in self._tracks:
                track.follow_camera(rows)
        self._filters.predict(seconds / self._pace)
        for track in self._tracks:
            track.age += seconds
            track.lost += seconds
            track.misses += misses
        return ended

    def _match_leaps(self, found: Detections, pairs: Pairs, spare: list[int]) -> None:
        """Where a detection confirms a new track's leap, give the track that velocity and the old ID."""
        for index, track in enumerate(self._tracks):
            if not track.leaps:
                continue
            if not (
                confirmed := fast_motion.confirm(track, found, [pairs[index]] if index in pairs else spare)
            ):
                continue
            leap, detection = confirmed
            if index not in pairs:
                pairs[index] = detection
                spare.remove(detection)
            self._filters.launch(index, track.lost / self._pace, (leap.vx * self._pace, leap.vy * self._pace))
            for other, old in enumerate(self._tracks):
                if old.id and old.id == leap.origin and not track.id and other not in pairs:
                    track.id, track.age, old.id = old.id, old.age, 0

    def _match_turns(self, found: Detections, pairs: Pairs, spare: list[int]) -> None:
        """Move detections from `spare` to `pairs`, where they show that an object has stopped or turned."""
        for index, detection in rematch(self._tracks, self._filters, found, pairs, spare).items():
            self._filters.doubt_velocity(index, self._tracks[index].lost / self._pace)
            pairs[index] = detection
            spare.remove(detection)

    def _correct(self, found: Detections, pairs: Pairs, detected: bool, wanted: Wanted) -> None:
        self._filters.correct(np.fromiter(pairs, np.intp), found, np.fromiter(pairs.values(), np.intp))
        scores = []
        for index, detection in pairs.items():
            track = self._tracks[index]
            track.see(found, detection, detected)
            if track.leaps or track.id <= 0:
                self._confirm(track, wanted)
                track.leaps = []
            if track.id > 0:
                scores.append(track.score)
        self.scores.learn(scores)

    def _start(self, found: Detections, crowding: dict[int, float], wanted: Wanted) -> None:
        """Add a track for each detection in `crowding`. A confident, uncrowded one gets its ID at once."""
        detections = [*crowding]
        born = [Tracklet.start(found, index) for index in detections]
        fast_motion.guess(born, self._tracks)
        self._tracks += born
        for track, overlap in zip(born, crowding.values(), strict=True):
            sure = track.score >= self.scores.sure and overlap < _CROWDED
            if self._hurry or (sure and not fast_motion.may_inherit(track, self._tracks)):
                self._confirm(track, wanted)
        self._filters = self._filters.extended(found, detections)

    def _confirm(self, track: Tracklet, wanted: Wanted) -> None:
        if track.id <= 0 and wanted(track.kind):
            track.id, self.next_id = self.next_id, self.next_id + 1
        elif not track.id:
            track.id = min(each.id for each in self._tracks) - 1

    def _review(self, coast: bool, wanted: Wanted) -> list[int]:
        """End the tracks that are lost for good, and choose which of the rest to show."""
        seconds, misses = (_KEEP_SECONDS, _KEEP_MISSES) if self.keep_lost is None else (self.keep_lost, 0)
        alive: list[int] = []
        self._shown = []
        for index, track in enumerate(self._tracks):
            # A track with no ID yet ends at its first miss.
            if not track.misses or (track.id and (track.lost <= seconds or track.misses <= misses)):
                in_view = not track.misses or (coast and self._coasts(index, track))
                if track.id > 0 and in_view and wanted(track.kind):
                    self._shown.append(index)
                alive.append(index)
        if len(alive) > _MAX_LOST:
            lost = [index for index in alive if self._tracks[index].misses]
            lost.sort(key=lambda index: self._tracks[index].misses)
            alive = sorted(set(alive).difference(lost[_MAX_LOST:]))
        return self._keep(alive) if len(alive) < len(self._tracks) else []

    def _coasts(self, index: int, track: Tracklet) -> bool:
        return (
            track.lost <= _COAST_SECONDS
            and track.age - track.lost >= _COAST_FROM_AGE
            and self._filters.expected_error.item(0, index) < _COAST_ERROR
        )

    def _keep(self, indices: list[int]) -> list[int]:
        """End all other tracks, and give their IDs."""
        places = {index: place for place, index in enumerate(indices)}
        ended = [track.id for index, track in enumerate(self._tracks) if track.id > 0 and index not in places]
        self._tracks, self._filters = [self._tracks[i] for i in indices], self._filters.select(indices)
        self._shown = [places[index] for index in self._shown if index in places]
        return sorted(ended)

    def _report(self, ended: list[int]) -> Tracks:
        ids, scores, classes = [], [], []
        for index in self._shown:
            track = self._tracks[index]
            ids.append(track.id)
            scores.append(track.score)
            classes.append(track.kind)
        motion = self._filters.motion(np.array(self._shown, np.intp))
        boxes, velocities = motion[:, :4], motion[:, 4:]
        if self._pace != 1:
            velocities /= self._pace
        return Tracks(
            np.array(ids, np.int64), boxes, np.array(scores), np.array(classes, np.int64), velocities, ended
        )

    def snapshot(self) -> dict[str, Any]:
        return {
            "version": migrations.VERSION,
            "keep_lost": self.keep_lost,
            "start_score": self.start_score,
            "next_id": self.next_id,
            "tracks": [track.snapshot() for track in self._tracks],
            "filters": self._filters.snapshot(),
            "shown": list(self._shown),
            "clock": self.clock.snapshot(),
            "pace": self._pace,
            "scores": self.scores.snapshot(),
            "hurry": self._hurry,
        }

    @classmethod
    def restore(cls, snapshot: dict[str, Any]) -> Self:
        tracker = cls()
        tracker.__setstate__(snapshot)
        return tracker

    def __getstate__(self) -> dict[str, Any]:
        return self.snapshot()

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = migrations.upgrade(state)
        self.keep_lost, self.start_score = saved["keep_lost"], saved["start_score"]
        self.next_id, self._shown = saved["next_id"], list(saved["shown"])
        self._tracks = [Tracklet.restore(track) for track in saved["tracks"]]
        self._filters = KalmanFilters.restore(saved["filters"])
        self.clock = CaptureClock.restore(saved["clock"])
        self._pace, self.scores, self._hurry = (
            saved["pace"],
            ScoreScale.restore(saved["scores"]),
            saved["hurry"],
        )
