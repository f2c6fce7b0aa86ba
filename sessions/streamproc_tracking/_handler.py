"""The handler: decode on threads, detect for all streams at once, track each stream by itself."""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import streamproc
from streamproc import BadOptions, SetupError
from streamproc.media import Decoder
from streamproc_tracking._counting.counter import count_entries
from streamproc_tracking._counting.geometry import read_places
from streamproc_tracking._detectors.detector import (
    DEFAULT_MODEL,
    Detector,
    FunctionDetector,
    fit_to_cpu,
    load_detector,
)
from streamproc_tracking._detectors.timing import cores
from streamproc_tracking._stream.frames import FrameReader, TrackingFrame
from streamproc_tracking._stream.options import TrackingOptions, check_range
from streamproc_tracking._stream.rows import in_pixels
from streamproc_tracking._stream.schedule import NEEDED_RATE
from streamproc_tracking._stream.state import FrameContext, FramePlan, TrackingState
from streamproc_tracking._tracker import Tracker
from streamproc_tracking._types import Rows

_log = logging.getLogger("streamproc.tracking.streams")

# So that one stream cannot hold up the others, it puts at most this many images in a detector call, and its
# tracking moves from the worker's loop to a thread beyond this many boxes or seconds.
_IMAGES_A_TURN, _BOXES_A_TURN, _SECONDS_A_TURN = 8, 300, 0.02
#: The most events and counts by label in the results of one list, each of which repeats the counts.
_MAX_ENTRIES = 50_000
#: Boxes down to this score are looked at, to tell whether a model is faint.
_FAINTEST = 0.1
#: What decoding and tracking take for a 1080p camera at 30 frames/s.
_CAMERA_CORES = 0.3


class Tracking(streamproc.Handler):
    """Follows objects through each stream's pictures, or through boxes that the client found itself.

    To use a detector of your own, subclass this, override `find_objects` and set `labels`.
    """

    #: The name of each class number. Left empty, the names are the model's.
    labels: Sequence[str] = ()
    #: Larger pictures are scaled to this before `find_objects` gets them, which is far cheaper than after.
    longest_side: int | None = None

    def __init__(
        self,
        device: str = "cpu",
        *,
        model: str = DEFAULT_MODEL,
        runtime: str = "auto",
        side: int | None = None,
        int8: bool | None = None,
        layout: str = "auto",
        labels: list[str] | None = None,
        min_score: float | None = None,
        detect_every: int = 1,
        detect_rate: float | None = None,
        skip_still: bool | None = None,
        camera_motion: bool | None = None,
        deblock: bool | None = None,
        max_pixels: int = 40_000_000,
        max_boxes: int = 1000,
    ) -> None:
        for name, value in ("max_pixels", max_pixels), ("max_boxes", max_boxes):
            if value < 1:
                raise SetupError(f"{name} must be 1 or more, not {value}")
        self._defaults = TrackingOptions(
            detect_every=detect_every,
            detect_rate=detect_rate,
            skip_still=skip_still,
            camera_motion=camera_motion,
        )
        try:
            replace(self._defaults, min_score=min_score).check(())
        except BadOptions as error:
            raise SetupError(str(error)) from None
        self._detector: Detector | None = None
        #: A lighter one for live streams, where the machine is too slow for the other. Files can wait.
        self._live_detector: Detector | None = None
        if type(self).find_objects is not Tracking.find_objects:
            self._detector = FunctionDetector(self.find_objects, self.longest_side)
        elif str(model).lower() != "none":
            self._detector = load_detector(str(model), device, runtime, side, int8, layout)
            # Other frames then go on during a call. A user's detector may not be thread-safe, so ours only.
            self.detect.background = True
            self.detect.max_size = self._detector.batch_size
            if (model, device, side, int8) == (DEFAULT_MODEL, "cpu", None, None):
                fitted = fit_to_cpu(self._detector, model)
                self._live_detector = None if fitted is self._detector else fitted
            seconds = (self._live_detector or self._detector).seconds
            self.expected_load = NEEDED_RATE * seconds + _CAMERA_CORES / cores()
        self._given_labels = list(labels or self.labels)
        self.labels = self._given_labels or (self._detector.labels if self._detector else ())
        self._min_score = min_score
        self._default_min_score = self._detector.min_score if self._detector else 0.0
        #: The lowest that any stream has asked for. The detector drops weaker boxes early, to save time.
        self._lowest_min_score = _FAINTEST
        self._deblock = deblock
        self._tracking_on_threads = threading.Semaphore(2)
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
        fps: float | None = None,
        bgr: bool = False,
        detect_every: int | None = None,
        camera_motion: bool | None = None,
        keep_lost: float | None = None,
        start_score: float | None = None,
        detect_rate: float | None = None,
        skip_still: bool | None = None,
        lines: dict[Any, Any] | None = None,
        zones: dict[Any, Any] | None = None,
        counts: dict[str, dict[str, int]] | None = None,
        label_counts: dict[str, dict[str, dict[str, int]]] | None = None,
        first_id: int = 1,
    ) -> TrackingState:
        check_range("start_score", start_score, 1)
        check_range("keep_lost", keep_lost, 3600)
        if not 1 <= first_id < 2**53:
            raise BadOptions(f"first_id must be 1 or more, and under 2**53, not {first_id}")
        given: dict[str, Any] = {"classes": classes or None, "labels": labels, "min_score": min_score}
        given |= {"fps": fps, "bgr": bgr, "detect_every": detect_every, "detect_rate": detect_rate}
        given |= {"skip_still": skip_still, "camera_motion": camera_motion}
        options = replace(self._defaults, **{key: value for key, value in given.items() if value is not None})
        options.check(self.labels)
        state = TrackingState(options, Tracker(keep_lost, start_score, fps, first_id))
        try:
            places = read_places(lines, zones)
            state.counter.check([(*places, None, None)])
            state.counter.set_places(*places)
            state.counter.start_from(counts or {}, label_counts or {})
        except ValueError as error:
            raise BadOptions(str(error)) from None
        return state

    def decode(self, data: Any) -> TrackingFrame | list[TrackingFrame]:
        return self._reader.read(data)

    async def process(self, stream: streamproc.Stream, frame: TrackingFrame | list[TrackingFrame]) -> Any:
        state: TrackingState = stream.state
        frames = frame if isinstance(frame, list) else [frame]
        state.check(frames)
        revealed, warned = (state.tracker.next_id, state.counter.events), state.schedule.warning
        if isinstance(frame, TrackingFrame) and frame.has_no_picture_or_boxes:
            results = [state.answer_without_picture(frame, stream.uid)]
        else:
            results = await self._track(stream, await self._plan(stream, frames))
        if results and (places := state.counter.current_corners()):
            # A viewer may join at any frame, and the options do not tell it of later changes.
            results[-1]["places"] = places
        if (warning := state.schedule.warning) and not warned:
            _log.warning("stream %r: %s", stream.id, warning)
        if revealed != (state.tracker.next_id, state.counter.events):
            # A replay may round differently, and must not take back an event or give an ID to another object.
            stream.checkpoint()
        return results if isinstance(frame, list) else results[0]

    async def close(self, stream: streamproc.Stream) -> Any:
        return stream.state.end(stream.uid)

    @streamproc.batched(max_size=32)
    def detect(self, images: list[tuple[Any, bool]]) -> list[Rows]:
        assert self._detector is not None  # Without one, `decode` refuses images.
        return self._detector.detect(images, self._lowest_min_score)

    @streamproc.batched(max_size=1, background=True)
    def detect_live(self, images: list[tuple[Any, bool]]) -> list[Rows]:
        """It has a thread of its own, so that a camera does not wait for a file's slower call."""
        detector = self._live_detector
        assert detector is not None
        # `decode` knows no stream, so it prepares images for the other detector.
        return detector.detect(
            [(detector.prepare(image), bgr) for image, bgr in images], self._lowest_min_score
        )

    def snapshot(self, state: TrackingState) -> dict[str, Any]:
        return state.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> TrackingState:
        return TrackingState.restore(snapshot)

    def _detector_for(self, stream: streamproc.Stream) -> Detector | None:
        return self._live_detector if stream.live and self._live_detector else self._detector

    async def _plan(self, stream: streamproc.Stream, frames: list[TrackingFrame]) -> list[FramePlan]:
        state: TrackingState = stream.state
        if frames and frames[0].packets is not None:  # These are never in a list.
            state.decoder = state.decoder or self._new_decoder(frames[0].packets, self._detector_for(stream))
            state.decoder.check(frames[0].packets)
            return [await stream.run_in_thread(self._plan_packets, stream, frames[0])]
        # A dropped frame is assumed to have held as many pictures as this one.
        skipped = stream.skipped * len(frames)
        return [state.plan(each, stream, 0 if index else skipped) for index, each in enumerate(frames)]

    def _new_decoder(self, keyframe: dict[str, Any], detector: Detector | None) -> Decoder:
        Decoder(self._reader.max_pixels).check(keyframe)
        deblock, (width, height) = self._deblock, keyframe.get("size", (0, 0))
        if deblock is None and detector and width and height:
            # Deblocking is a fifth of decoding, and a picture that is scaled down this far does not need it.
            deblock = height < 3 * detector.input_size(height, width)[0]
        return Decoder(self._reader.max_pixels, deblock=deblock is not False)

    def _plan_packets(self, stream: streamproc.Stream, frame: TrackingFrame) -> FramePlan:
        """Decode, plan and prepare the picture in one call, so that a frame goes to a thread only once."""
        picture = stream.state.decoder.decode(frame.packets)
        frame.picture, frame.size = picture, picture.size
        stream.state.check([frame])  # Only now is the picture's size known.
        plan: FramePlan = stream.state.plan(frame, stream, stream.skipped)
        if plan.needs_detector and (detector := self._detector_for(stream)):
            self._reader.prepare_picture(frame, picture, detector)
        return plan

    async def _track(self, stream: streamproc.Stream, plans: list[FramePlan]) -> list[dict[str, Any]]:
        state: TrackingState = stream.state
        due = [(plan.frame.prepared, plan.frame.bgr) for plan in plans if plan.needs_detector]
        given = self._min_score if state.options.min_score is None else state.options.min_score
        # The stream applies the model's default itself, since it lowers that for a faint model.
        default = self._default_min_score if given is None else 0.0
        min_score = min(default, _FAINTEST) if given is None else given
        self._lowest_min_score = min(self._lowest_min_score, min_score)
        detected: deque[Rows] = deque()
        optional = stream.live and not any(plan.keeps_ids for plan in plans)
        detect = self.detect_live if stream.live and self._live_detector else self.detect
        for start in range(0, len(due), _IMAGES_A_TURN):
            with stream.optional() if optional else contextlib.nullcontext():
                detected += await detect.map(due[start : start + _IMAGES_A_TURN])

        results: list[dict[str, Any]] = []
        entries, turn_began = 0, time.monotonic()
        for plan in plans:
            frame = plan.frame
            found = frame.detections
            if plan.needs_detector and frame.size:
                found = in_pixels(detected.popleft(), frame.size, min_score, self._reader.max_boxes)
            # A client's own boxes have its own class numbers, which need not be the model's.
            labels = self.labels if frame.detections is None else state.options.labels or self._given_labels
            context = FrameContext(stream.uid, labels, self._reader.max_boxes, default * plan.needs_detector)
            advance = functools.partial(state.advance, plan, found, context)
            crowded = len(state.follower.rows if found is None else found) > _BOXES_A_TURN
            if crowded or (results and time.monotonic() - turn_began > _SECONDS_A_TURN):
                results.append(await stream.run_in_thread(self._in_turn, advance))
                turn_began = time.monotonic()
            else:
                results.append(advance())
            if (entries := entries + count_entries(results[-1])) > _MAX_ENTRIES:
                # Not `BadFrame`, since the state has changed and has to be rolled back.
                raise ValueError(
                    f"the list gives over {_MAX_ENTRIES:,} events and counts; send shorter lists"
                )
        return results

    def _in_turn(self, advance: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        # Tracking holds the GIL, and each thread that wants it makes the worker's loop wait longer.
        with self._tracking_on_threads:
            return advance()
