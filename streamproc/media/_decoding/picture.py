"""A decoded picture, which is scaled and converted only when its pixels are asked for."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from av import VideoFrame

Size = tuple[int, int]
#: The scalers that a stream has set up, by output format and size. They are costly to set up.
Scalers = dict[tuple[str, int, int], Any]
_MAX_SCALERS = 8
#: What nearly all cameras send: three planes of bytes, with the colour at half the width and height.
_USUAL_FORMATS = ("yuv420p", "yuvj420p")
#: The shares of red and blue in brightness, by FFmpeg's number for a colour space. Others are as BT.601.
_RED_AND_BLUE = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_BT601, _FULL_RANGE = (0.299, 0.114), 2


class YuvPlanes(NamedTuple):
    """A picture as it was decoded, but upright. `u` and `v` have half the height and width of `y`."""

    y: NDArray[np.uint8]
    u: NDArray[np.uint8]
    v: NDArray[np.uint8]
    #: A 3 x 4 matrix from a pixel's (y, u, v, 1) to its red, green and blue, which may overshoot 0 and 255.
    to_rgb: NDArray[np.float64]


@dataclass(frozen=True)
class DisplayTransform:
    """How a player shows a stored picture: stretched, then mirrored left to right, then turned."""

    #: A pixel's width over its height.
    aspect: float = 1.0
    mirror: bool = False
    #: Quarter turns, anticlockwise.
    turns: int = 0

    def size(self, width: int, height: int) -> Size:
        width = max(1, round(width * self.aspect))
        return (height, width) if self.turns % 2 else (width, height)

    def turn(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A view of the array, mirrored and turned."""
        pixels = pixels[:, ::-1] if self.mirror else pixels
        return np.rot90(pixels, self.turns) if self.turns else pixels


def plane_rows(plane: Any) -> NDArray[np.uint8]:
    """A view of a frame's plane, with the padding of each row."""
    return np.ndarray((plane.height, plane.line_size), np.uint8, plane)


class Picture:
    """One picture as a player shows it. It does not pickle: keep arrays in a stream's state instead."""

    __module__ = "streamproc.media"

    def __init__(self, frame: VideoFrame, transform: DisplayTransform, scalers: Scalers) -> None:
        #: Width and height, after rotation and pixel aspect.
        self.size = transform.size(frame.width, frame.height)
        self._frame, self._transform, self._scalers = frame, transform, scalers
        self._format = frame.format.name

    def rgb(self, size: Size | None = None) -> NDArray[np.uint8]:
        """Height x width x 3, scaled to `size` (width, height) if that is given."""
        return self._convert("rgb24", size or self.size)

    def grey(self, size: Size | None = None) -> NDArray[np.uint8]:
        """Height x width, from 0 for black to 255 for white."""
        return self._convert("gray", size or self.size)

    def luma(self, step: int = 1) -> NDArray[np.uint8]:
        """The brightness of every `step`th stored pixel, upright, as a read-only view that costs nothing.

        Pixel aspect is not applied, and black and white are the video's own, usually 16 and 235.
        """
        frame = self._frame
        name = self._format
        if name in _USUAL_FORMATS or (name.startswith("yuv") and frame.format.components[0].bits == 8):
            upright = self._transform.turn(plane_rows(frame.planes[0])[:, : frame.width])
        else:
            upright = self.grey(DisplayTransform(turns=self._transform.turns).size(frame.width, frame.height))
        upright.flags.writeable = False
        return upright[::step, ::step]

    def planes(self) -> YuvPlanes | None:
        """Read-only views that cost nothing, for scaling and converting on a device. None unless 8-bit 4:2:0.

        Pixel aspect is not applied.
        """
        frame = self._frame
        if self._format not in _USUAL_FORMATS:
            return None
        y, u, v = (self._transform.turn(plane_rows(plane)[:, : plane.width]) for plane in frame.planes)
        y.flags.writeable = u.flags.writeable = v.flags.writeable = False
        full_range = self._format == "yuvj420p" or frame.color_range == _FULL_RANGE
        return YuvPlanes(y, u, v, _to_rgb(*_RED_AND_BLUE.get(frame.colorspace, _BT601), full_range))

    def _convert(self, pixels: str, size: Size) -> NDArray[np.uint8]:
        frame, transform = self._frame, self._transform
        width, height = size[::-1] if transform.turns % 2 else size
        if width < 1 or height < 1:
            raise ValueError(f"a picture cannot be scaled to {size[0]} x {size[1]}")
        if self._format in _USUAL_FORMATS and width < frame.width and height < frame.height:
            # FFmpeg scales and then converts in a fraction of the time that it takes to do both at once.
            method = "AREA" if frame.height >= 3 * height else "BILINEAR"
            small = self._scale(frame, self._format, width, height, interpolation=method)
            small.colorspace, small.color_range = frame.colorspace, frame.color_range
            frame = small
        scaled = self._scale(frame, pixels, width, height, dst_color_range="JPEG")
        (plane,) = scaled.planes
        shape = (height, width, 3) if pixels == "rgb24" else (height, width)
        strides = (plane.line_size, *shape[2:], 1)
        array = transform.turn(np.ndarray(shape, np.uint8, cast(Any, plane), 0, strides))
        # If nothing was converted, the array is a reference picture of the decoder's, and must not change.
        return array.copy() if scaled is self._frame else np.ascontiguousarray(array)

    def _scale(self, frame: VideoFrame, pixels: str, width: int, height: int, **options: str) -> VideoFrame:
        # The scaler leaves the cache while it is in use, because two threads must not share one.
        scaler = self._scalers.pop((pixels, width, height), None) or _new_scaler()
        scaled: VideoFrame = scaler.reformat(frame, width, height, pixels, threads=1, **options)
        if len(self._scalers) >= _MAX_SCALERS:
            self._scalers.clear()
        self._scalers[pixels, width, height] = scaler
        return scaled


def _new_scaler() -> Any:
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


@functools.cache
def _to_rgb(red: float, blue: float, full_range: bool) -> NDArray[np.float64]:
    by_u, by_v, green = 2 * (1 - blue), 2 * (1 - red), 1 - red - blue
    factors = np.array([[1, 0, by_v], [1, -by_u * blue / green, -by_v * red / green], [1, by_u, 0]])
    if not full_range:
        factors *= 255 / np.array([219, 224, 224])
    matrix = np.column_stack([factors, -factors @ (0 if full_range else 16, 128, 128)])
    matrix.flags.writeable = False
    return matrix
