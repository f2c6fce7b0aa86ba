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
        pixels = frame.format
        if pixels.name in _USUAL_FORMATS or (
            pixels.name.startswith("yuv") and pixels.components[0].bits == 8
        ):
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
        if (name := frame.format.name) not in _USUAL_FORMATS:
            return None
        y, u, v = (self._transform.turn(plane_rows(plane)[:, : plane.width]) for plane in frame.planes)
        y.flags.writeable = u.flags.writeable = v.flags.writeable = False
        full_range = name == "yuvj420p" or frame.color_range == _FULL_RANGE
        return YuvPlanes(y, u, v, _to_rgb(*_RED_AND_BLUE.get(frame.colorspace, _BT601), full_range))

    def _convert(self, pixels: str, size: Size) -> NDArray[np.uint8]:
        frame, transform = self._frame, self._transform
        width, height = size[::-1] if transform.turns % 2 else size
        if width < 1 or height < 1:
            raise ValueError(f"a picture cannot be scaled to {size[0]} x {size[1]}")
        if (fewer_rows := _average_rows(frame, height)) is not None:
            # FFmpeg scales and then converts in less time than it does both at once.
            small = self._scale(fewer_rows, frame.format.name, width, height, interpolation="AREA")
            small.colorspace, small.color_range = frame.colorspace, frame.color_range
            frame = small
        scaled = self._scale(frame, pixels, width, height, dst_color_range="JPEG")
        array = transform.turn(cast(Any, scaled.to_ndarray()))
        # If nothing was converted, the array is a reference picture of the decoder's, and must not change.
        return array.copy() if scaled is self._frame else np.ascontiguousarray(array)

    def _scale(self, frame: VideoFrame, pixels: str, width: int, height: int, **options: str) -> VideoFrame:
        from av.video.reformatter import VideoReformatter

        # The scaler leaves the cache while it is in use, because two threads must not share one.
        scaler = self._scalers.pop((pixels, width, height), None) or VideoReformatter()
        scaled: VideoFrame = cast(Any, scaler).reformat(frame, width, height, pixels, threads=1, **options)
        if len(self._scalers) >= _MAX_SCALERS:
            self._scalers.clear()
        self._scalers[pixels, width, height] = scaler
        return scaled


@functools.cache
def _to_rgb(red: float, blue: float, full_range: bool) -> NDArray[np.float64]:
    by_u, by_v, green = 2 * (1 - blue), 2 * (1 - red), 1 - red - blue
    factors = np.array([[1, 0, by_v], [1, -by_u * blue / green, -by_v * red / green], [1, by_u, 0]])
    if not full_range:
        factors *= 255 / np.array([219, 224, 224])
    matrix = np.column_stack([factors, -factors @ (0 if full_range else 16, 128, 128)])
    matrix.flags.writeable = False
    return matrix


def _average_rows(frame: VideoFrame, at_least: int) -> VideoFrame | None:
    """The frame with each 3 or more rows averaged into one, or None if that leaves under `at_least` rows.

    FFmpeg scales every row horizontally before it combines rows, which is most of the cost of making a much
    smaller picture. Averaging the rows first spares it that.
    """
    import av

    most = min(frame.height // at_least, 256)  # The sum of the rows must fit in 16 bits.
    count = next((each for each in range(most, 2, -1) if frame.height % (2 * each) == 0), None)
    if count is None or frame.format.name not in _USUAL_FORMATS:
        return None
    averaged = av.VideoFrame(frame.width, frame.height // count, frame.format.name)
    for source, target in zip(frame.planes, averaged.planes, strict=True):
        rows = plane_rows(source)[:, : source.width].reshape(target.height, count, -1)
        total = rows.sum(axis=1, dtype=np.uint16, initial=count // 2)
        total //= count
        plane_rows(target)[:, : target.width] = total
    return averaged
