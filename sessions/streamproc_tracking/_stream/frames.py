"""Checking and decoding what a client sends as a frame."""

import base64
import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc import BadFrame
from streamproc.media import Picture, read_image
from streamproc_tracking._boxes import are_fractions
from streamproc_tracking._counting.geometry import Places, read_places
from streamproc_tracking._detectors.detector import Detector
from streamproc_tracking._images import as_rgb, check_array
from streamproc_tracking._motion import thumbnails
from streamproc_tracking._types import Pixels, Rows

MAX_LIST = 256
# These are beyond any real value, and small enough for the Kalman filter to square.
_MAX_COORDINATE, _MAX_TIME = 1e7, 1e15
# Several decoded frames of each stream wait in memory. Beyond this, an image is decoded again when needed.
_MAX_KEPT_PIXELS = 8 * 1920 * 1080


@dataclass
class TrackingFrame:
    """One picture, or one picture's detections, ready for `process`."""

    time: float | None = None
    wall_time: float | None = None
    detections: Rows | None = None
    #: The upright picture's width and height.
    size: tuple[int, int] | None = None
    #: What `Detector.prepare` made of the picture.
    prepared: Any = None
    #: A small copy for the colour histograms and the thumbnail. Packets have it only if the detector runs.
    sample: Pixels | None = None
    #: Only an array can be BGR: a file says what its channels are.
    from_array: bool = False
    #: Whether the pixels are BGR. It is set later, from the stream's options.
    bgr: bool = False
    #: Gives an image's pixels at full size.
    whole: Callable[[], Pixels] | None = None
    #: For compressed video: the frame as it came. Its `picture` has to be decoded in the stream's order.
    packets: dict[str, Any] | None = None
    picture: Picture | None = None
    #: These replace the stream's. A frame may hold nothing else.
    lines: Places | None = None
    zones: Places | None = None
    #: Asks for the latest events again.
    recall: bool = False
    _thumbnail: Pixels | None = None

    @property
    def has_no_picture_or_boxes(self) -> bool:
        return self.detections is None and self.size is None and self.packets is None

    @functools.cached_property
    def image(self) -> Pixels | None:
        """The upright RGB picture, in the boxes' pixels. It is for later stages of a chain."""
        if self.picture is not None:
            return self.picture.rgb()
        return None if self.whole is None else np.ascontiguousarray(as_rgb(self.whole(), self.bgr))

    @property
    def thumbnail(self) -> Pixels | None:
        # Not a `cached_property`: in Python 3.11, all streams' threads would queue for its one lock.
        if self._thumbnail is None and self.picture is not None:
            self._thumbnail = self.picture.luma(thumbnails.step_for(self.picture.size)).copy()
        elif self._thumbnail is None and self.sample is not None:
            self._thumbnail = thumbnails.grey(self.sample)
        return self._thumbnail


@dataclass(frozen=True)
class FrameReader:
    detector: Detector | None
    max_pixels: int
    max_boxes: int

    def read(self, data: Any) -> TrackingFrame | list[TrackingFrame]:
        if not isinstance(data, list | tuple):
            return self._read_one(data, _MAX_KEPT_PIXELS)
        if len(data) > MAX_LIST:
            raise BadFrame(f"the list has {len(data)} items; the limit is {MAX_LIST}")
        frames, pixels = [], 0
        for index, item in enumerate(data):
            try:
                frames.append(frame := self._read_one(item, _MAX_KEPT_PIXELS - pixels))
                if frame.packets is not None or frame.has_no_picture_or_boxes:
                    raise BadFrame("only images and detections can be in a list; send this by itself")
            except BadFrame as error:
                raise BadFrame(f"item {index} of the list: {error}") from None
            pixels += frame.size[0] * frame.size[1] if frame.size else 0
            if pixels > 8 * self.max_pixels:
                raise BadFrame(f"the list's images pass the limit of {8 * self.max_pixels:,} pixels in all")
        return frames

    @staticmethod
    def prepare_picture(frame: TrackingFrame, picture: Picture, detector: Detector) -> None:
        """Ready decoded video for the detector. Scaling costs more than decoding, so a device may do it."""
        height, width = detector.input_size(*picture.size[::-1])
        if detector.prepare_planes and (planes := picture.planes()):
            frame.sample = thumbnails.coloured(*planes, thumbnails.step_for(picture.size))
            frame.prepared = detector.prepare_planes(planes, (height, width))
        else:
            frame.sample = picture.rgb((width, height))
            frame.prepared = detector.prepare(frame.sample)

    def _read_one(self, data: Any, room: int) -> TrackingFrame:
        """`room` is the most pixels that the frame may keep in memory."""
        data = {"image": data} if isinstance(data, bytes | bytearray | memoryview | np.ndarray) else data
        if not isinstance(data, dict):
            kinds = "image bytes, an array, or a map with packets, image or detections"
            raise BadFrame(f"a frame is {kinds}, not {type(data).__name__}")
        frame = TrackingFrame(
            _read_time(data, "time"), _read_time(data, "wall_time"), recall=data.get("recall") is True
        )
        try:
            frame.lines, frame.zones = read_places(data.get("lines"), data.get("zones"))
        except ValueError as error:
            raise BadFrame(str(error)) from None
        image, detections = data.get("image"), data.get("detections")
        if image is None and detections is None and "packets" not in data:
            if frame.lines is None and frame.zones is None and not frame.recall:
                raise BadFrame("the frame has neither an image nor detections, nor packets")
            return frame
        if detections is None and self.detector is None:
            raise BadFrame("this server has no detector (model=none), so a frame needs detections")
        if detections is not None:
            frame.detections = self._read_detections(detections)
        if "packets" in data:
            frame.packets = data
        elif image is not None:
            pixels = self._read_image(image)
            frame.size, frame.from_array = (pixels.shape[1], pixels.shape[0]), isinstance(image, np.ndarray)
            step = thumbnails.step_for(frame.size)
            if frame.size[0] * frame.size[1] <= room:
                frame.sample, frame.whole = pixels[::step, ::step], lambda: pixels
            else:
                frame.sample, frame.whole = pixels[::step, ::step].copy(), lambda: self._read_image(image)
            if detections is None and self.detector:
                frame.prepared = self.detector.prepare(pixels)
        if frame.detections is not None and (frame.size or frame.packets) and are_fractions(frame.detections):
            raise BadFrame("the boxes are from 0 to 1; beside a picture they must be in its pixels")
        return frame

    def _read_image(self, image: Any) -> Pixels:
        if isinstance(image, np.ndarray):
            return check_array(image, self.max_pixels)
        if isinstance(image, str):
            try:
                image = base64.b64decode(image, validate=True)
            except ValueError:
                raise BadFrame("an image given as text must be the file's bytes in base64") from None
        if not isinstance(image, bytes | bytearray | memoryview):
            raise BadFrame(f"an image is a file's bytes or an array, not {type(image).__name__}")
        return read_image(bytes(image), self.max_pixels)

    def _read_detections(self, detections: Any) -> Rows:
        wanted = "detections must be N x 6 numbers (x1, y1, x2, y2, score, class)"
        try:
            if len(detections) > self.max_boxes:
                raise BadFrame(f"the frame has {len(detections)} boxes; the limit is {self.max_boxes}")
            rows = np.asarray(detections)
        except (TypeError, ValueError):
            raise BadFrame(wanted) from None
        if rows.dtype.kind not in "fiu":
            raise BadFrame(wanted)
        if rows.shape[1:] != (6,) and len(rows):
            raise BadFrame(f"{wanted}, not {' x '.join(map(str, rows.shape))}")
        rows = rows.astype(np.float64).reshape(-1, 6)
        if len(rows) and not np.abs(rows).max() <= _MAX_COORDINATE:
            _refuse(rows, ~np.isfinite(rows), "is not finite")
            _refuse(rows, np.abs(rows) > _MAX_COORDINATE, f"has a value beyond {_MAX_COORDINATE:g}")
        _refuse(rows, rows[:, 2:4] < rows[:, :2], "is inverted (the order is x1, y1, x2, y2)")
        _refuse(
            rows, rows[:, 5:] % 1 != 0, "has a class that is not a whole number (score comes before class)"
        )
        return rows


def _refuse(rows: Rows, wrong: NDArray[np.bool_], reason: str) -> None:
    if wrong.any():
        index = int(wrong.any(axis=1).argmax())
        raise BadFrame(f"box {index} {reason}: {rows[index].tolist()}")


def _read_time(data: dict[str, Any], name: str) -> float | None:
    if (time := data.get(name)) is None:
        return None
    if isinstance(time, bool) or not isinstance(time, numbers.Real) or not abs(float(time)) < _MAX_TIME:
        raise BadFrame(f"{name} must be a finite number of seconds, not {time!r:.40}")
    return float(time)
