"""The handler: decode on threads, detect for all streams at once, track each stream by itself."""

import difflib
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import streamproc
from streamproc import BadOptions, SetupError
from streamproc_tracking._camera import Camera, Options
from streamproc_tracking._detector import Detector, FunctionDetector, Rows, load_detector
from streamproc_tracking._frames import Frame, FrameReader
from streamproc_tracking._tracker import Tracker


class Tracking(streamproc.Handler):
    """Follows objects through each stream's images, or through boxes that the client found itself.

    To use a detector of your own, subclass this, override `find_objects` and set `labels`.
    """

    #: The name of each class number. Left empty, the names are the model's.
    labels: Sequence[str] = ()

    def __init__(
        self,
        device: str = "cpu",
        *,
        model: str = "facebook/detr-resnet-50",
        runtime: str = "auto",
        side: int | None = None,
        int8: bool = False,
        labels: list[str] | None = None,
        min_score: float | None = None,
        detect_every: int = 1,
        camera_motion: bool = False,
        max_pixels: int = 40_000_000,
        max_boxes: int = 1000,
    ) -> None:
        for name, value in (
            ("detect_every", detect_every),
            ("max_pixels", max_pixels),
            ("max_boxes", max_boxes),
        ):
            if value < 1:
                raise SetupError(f"{name} must be 1 or more, not {value}")
        if min_score is not None and not 0 <= min_score <= 1:
            raise SetupError(f"min_score must be from 0 to 1, not {min_score}")
        self._detector: Detector | None = None
        if type(self).find_objects is not Tracking.find_objects:
            self._detector = FunctionDetector(self.find_objects)
        elif str(model).lower() != "none":
            self._detector = load_detector(str(model), device, runtime, side, int8)
        self._given_labels = list(labels or self.labels)
        self.labels = self._given_labels or (self._detector.labels if self._detector else ())
        self._min_score = self._detector.min_score if self._detector and min_score is None else min_score
        self._detect_every, self._camera_motion = detect_every, camera_motion
        self._reader = FrameReader(self._detector, max_pixels, max_boxes)

    def find_objects(self, images: list[NDArray[np.uint8]]) -> Iterable[Any]:
        """Override this to give, for each RGB image, N x 6 rows: x1, y1, x2, y2 in pixels, score, class.

        The images come from different streams, and may differ in size. No model is loaded then.
        """
        raise NotImplementedError

    def open(
        self,
        classes: list[str] | None = None,
        labels: list[str] | None = None,
        min_score: float | None = None,
        fps: float = 30.0,
        bgr: bool = False,
        detect_every: int | None = None,
        camera_motion: bool | None = None,
        keep_lost: float | None = None,
        start_score: float | None = None,
    ) -> Camera:
        if not (math.isfinite(fps) and fps >= 1e-6):
            raise BadOptions(f"fps must be above 0, not {fps}")
        ranges = ("min_score", min_score, 1), ("start_score", start_score, 1), ("keep_lost", keep_lost, 3600)
        for option, value, highest in ranges:
            if value is not None and not 0 <= value <= highest:
                raise BadOptions(f"{option} must be from 0 to {highest}, not {value}")
        if detect_every is not None and detect_every < 1:
            raise BadOptions(f"detect_every must be 1 or more, not {detect_every}")
        for name in classes or ():
            _check_class(name, [*self.labels, *(labels or ())])
        options = Options(
            classes=list(classes) if classes else None,
            labels=list(labels or ()),
            min_score=min_score,
            fps=fps,
            bgr=bgr,
            detect_every=detect_every or self._detect_every,
            camera_motion=self._camera_motion if camera_motion is None else camera_motion,
        )
        tracker = Tracker(start_score=start_score) if keep_lost is None else Tracker(keep_lost, start_score)
        return Camera(options, tracker)

    def decode(self, data: Any) -> Frame | list[Frame]:
        return self._reader.read(data)

    async def process(self, stream: streamproc.Stream, frame: Frame | list[Frame]) -> Any:
        camera: Camera = stream.state
        frames = frame if isinstance(frame, list) else [frame]
        due = [
            index
            for index, each in enumerate(frames)
            if each.detections is None
            and _is_due(camera.count + index, camera.options.detect_every, stream.id)
        ]
        images = [(frames[index].prepared, frames[index].from_array and camera.options.bgr) for index in due]
        detected = dict(zip(due, await self.detect.map(images), strict=True))

        first_new_id, results = camera.tracker.next_id, []
        for index, each in enumerate(frames):
            found = self._in_pixels(detected[index], each, camera) if index in detected else each.detections
            # A client's own boxes have its own class numbers, which need not be the model's.
            labels = self.labels if each.detections is None else camera.options.labels or self._given_labels
            results.append(camera.advance(each, found, labels, 0 if index else stream.skipped * len(frames)))
        if camera.tracker.next_id != first_new_id:
            # A replay may round differently, and must not give this ID to another object.
            stream.checkpoint()
        return results if isinstance(frame, list) else results[0]

    @streamproc.batched(max_size=32)
    def detect(self, images: list[tuple[Any, bool]]) -> list[Rows]:
        assert self._detector is not None  # Without one, `decode` refuses images.
        return self._detector.detect(images)

    def snapshot(self, state: Camera) -> dict[str, Any]:
        return state.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> Camera:
        return Camera.restore(snapshot)

    def _in_pixels(self, rows: Rows, frame: Frame, camera: Camera) -> Rows:
        """The detector's rows that are worth tracking, cut to the image."""
        assert frame.size is not None
        min_score = self._min_score if camera.options.min_score is None else camera.options.min_score
        rows = rows[np.isfinite(rows).all(axis=1) & (rows[:, 4] >= (min_score or 0))].astype(np.float64)
        if len(rows) > self._reader.max_boxes:
            rows = rows[np.argsort(-rows[:, 4], kind="stable")[: self._reader.max_boxes]]
        rows[:, :4] = rows[:, :4].clip(0, 1) * (frame.size * 2)
        return rows


def _is_due(count: int, every: int, stream_id: str) -> bool:
    # The ID sets the turn, so that cameras that start together do not all need the detector together.
    return every == 1 or count == 0 or (count + zlib.crc32(stream_id.encode())) % every == 0


def _check_class(name: str, known: list[str]) -> None:
    if name in known or name.isdecimal():
        return
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        hint = f"did you mean {close[0]!r}?"
    elif known:
        hint = f"the classes are {', '.join(dict.fromkeys(known))}"
    else:
        hint = "the classes have no names here: give their numbers, or name them with labels"
    raise BadOptions(f"there is no class {name!r}; {hint}")
