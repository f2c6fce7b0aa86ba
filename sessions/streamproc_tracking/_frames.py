"""Checking and decoding what a client sends as a frame."""

import base64
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc import BadFrame
from streamproc_tracking._camera_motion import thumbnail
from streamproc_tracking._detector import Detector, Pixels, Rows
from streamproc_tracking._images import check_array, read_image

MAX_LIST = 256
# Far beyond any real value, and far from overflowing the filter's squares.
_MAX_COORDINATE, _MAX_TIME = 1e7, 1e15


@dataclass(slots=True)
class Frame:
    """One image, or one image's detections, ready for `process`."""

    time: float | None = None
    detections: Rows | None = None
    #: The upright image's width and height.
    size: tuple[int, int] | None = None
    #: What the detector made of the image. The image itself is not kept.
    prepared: Any = None
    thumbnail: Pixels | None = None
    #: Only an array can be BGR: a file says what its channels are.
    from_array: bool = False


@dataclass(frozen=True)
class FrameReader:
    detector: Detector | None
    max_pixels: int
    max_boxes: int

    def read(self, data: Any) -> Frame | list[Frame]:
        if not isinstance(data, list | tuple):
            return self._read_one(data)
        if len(data) > MAX_LIST:
            raise BadFrame(f"the list has {len(data)} items; the limit is {MAX_LIST}")
        frames, pixels = [], 0
        for index, item in enumerate(data):
            try:
                frames.append(frame := self._read_one(item))
            except BadFrame as error:
                raise BadFrame(f"item {index} of the list: {error}") from None
            pixels += frame.size[0] * frame.size[1] if frame.size else 0
            if pixels > 8 * self.max_pixels:
                raise BadFrame(f"the list's images pass the limit of {8 * self.max_pixels:,} pixels in all")
        return frames

    def _read_one(self, data: Any) -> Frame:
        if isinstance(data, bytes | bytearray | memoryview | np.ndarray):
            data = {"image": data}
        elif not isinstance(data, dict):
            kind = type(data).__name__
            raise BadFrame(f"a frame is image bytes, an array, or a map with image or detections, not {kind}")
        image, detections = data.get("image"), data.get("detections")
        if image is None and detections is None:
            raise BadFrame("the frame has neither an image nor detections")
        if detections is None and self.detector is None:
            raise BadFrame("this server has no detector (model=none), so a frame needs detections")
        frame = Frame(time=_read_time(data.get("time")), from_array=isinstance(image, np.ndarray))
        if detections is not None:
            frame.detections = self._read_detections(detections)
        if image is not None:
            pixels = self._read_image(image)
            frame.size, frame.thumbnail = (pixels.shape[1], pixels.shape[0]), thumbnail(pixels)
            if detections is None and self.detector:
                frame.prepared = self.detector.prepare(pixels)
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


def _read_time(time: Any) -> float | None:
    if time is None:
        return None
    if isinstance(time, bool) or not isinstance(time, numbers.Real) or not abs(float(time)) < _MAX_TIME:
        raise BadFrame(f"time must be a finite number of seconds, not {time!r:.40}")
    return float(time)
