"""Boxes, IDs, trails, lines, zones and counts, drawn on one stream's images."""

import colorsys
import contextlib
import functools
import math
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from streamproc_tracking._counting.geometry import in_fractions

Colour = tuple[int, int, int]

_TRAIL_SECONDS = 2.0
_TRAIL_POINTS = 240
_GOLDEN_RATIO = 0.618034
_PLACE_COLOUR = (255, 255, 255)
#: A line or zone has this colour for a moment after an event.
_EVENT_COLOUR, _EVENT_SECONDS = (255, 214, 0), 0.4


class TrackPainter:
    """Draws a stream's results in order, remembering where each track has been."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._places = {**options.get("lines", {}), **options.get("zones", {})}
        self._last_event: dict[str, float] = {}
        self._trails: dict[int, deque[tuple[float, float, float]]] = {}

    def draw(
        self, image: Image.Image, result: Mapping[str, Any], time: float, zoom: tuple[float, float]
    ) -> None:
        """Draw on an RGB image whose width and height are `zoom` times those that were tracked."""
        pen = ImageDraw.Draw(image, "RGBA")
        line = _line_width(image)
        boxes = [
            [value * by for value, by in zip(track["box"], zoom * 2, strict=True)]
            for track in result["tracks"]
        ]
        for track, (x1, y1, x2, y2) in zip(result["tracks"], boxes, strict=True):
            trail = self._trails.setdefault(track["id"], deque(maxlen=_TRAIL_POINTS))
            trail.append((time, (x1 + x2) / 2, (y1 + y2) / 2))
            for (then, *start), (_, *end) in zip(trail, list(trail)[1:], strict=False):
                fade = min(max(1 - (time - then) / _TRAIL_SECONDS, 0), 1)
                pen.line([*start, *end], (*_colour(track["id"]), round(255 * fade)), line)
        self._trails = {
            id: trail for id, trail in self._trails.items() if time - trail[-1][0] < _TRAIL_SECONDS
        }
        for track, (x1, y1, x2, y2) in zip(result["tracks"], boxes, strict=True):
            pen.rectangle([x1, y1, max(x1, x2), max(y1, y2)], outline=_colour(track["id"]), width=line)
        # The names are drawn last, so that no box crosses one.
        for track, (x1, y1, _, _) in zip(result["tracks"], boxes, strict=True):
            _tag(pen, image, f"{track['label']} #{track['id']}", x1, y1, _colour(track["id"]))
        self._last_event |= {event["name"]: time for event in result.get("events", [])}
        for name, corners in self._places.items():
            # Corners in pixels belong to the first picture, whose size the video keeps.
            scale = image.size if in_fractions(corners) else (1, 1)
            points = [(x * scale[0], y * scale[1]) for x, y in corners]
            recent = time - self._last_event.get(name, -math.inf) < _EVENT_SECONDS
            counts = "".join(
                f"  {way} {count}" for way, count in result.get("counts", {}).get(name, {}).items()
            )
            _place(pen, image, points, name + counts, _EVENT_COLOUR if recent else _PLACE_COLOUR)


def _place(
    pen: Any, image: Image.Image, points: list[tuple[float, float]], text: str, colour: Colour
) -> None:
    """A zone, or a line with an arrow that points in."""
    width = _line_width(image)
    if len(points) > 2:
        pen.polygon(points, (*colour, 40))
    else:
        (x1, y1), (x2, y2) = points
        x, y, step = (x1 + x2) / 2, (y1 + y2) / 2, 5 * width / math.dist(*points)
        dx, dy = (x2 - x1) * step, (y2 - y1) * step
        pen.polygon([(x - dx, y - dy), (x + dx, y + dy), (x + 1.6 * dy, y - 1.6 * dx)], colour, "black")
    # A dark edge keeps it visible on any picture.
    for fill, thickness in ((0, 0, 0), width + 2), (colour, width):
        pen.line([*points, points[0]], fill, thickness, "curve")
    _tag(pen, image, text, *min(points, key=lambda point: point[::-1]), colour)


def _tag(pen: Any, image: Image.Image, text: str, x: float, y: float, colour: Colour) -> None:
    """Text above a point, kept within the picture."""
    font, line = _font(max(12, round(max(image.size) / 64)), text.isascii()), _line_width(image)
    text = re.sub(r"\s", " ", text)
    width, height = pen.textlength(text, font) + 3 * line, font.size + 2 * line
    left, top = max(0, min(x, image.width - width)), max(0, min(y, image.height) - height)
    pen.rectangle([left, top, left + width, top + height], colour)
    pen.text((left + width / 2, top + height / 2), text, "black", font, anchor="mm")


def _line_width(image: Image.Image) -> int:
    return max(2, round(max(image.size) / 500))


def _colour(id: int) -> Colour:
    # Steps of the golden ratio keep the hues of IDs that are close together far apart.
    red, green, blue = colorsys.hsv_to_rgb(id * _GOLDEN_RATIO % 1, 0.62, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.lru_cache(maxsize=8)
def _font(size: int, is_ascii: bool) -> Any:
    """Pillow's own font has little beyond ASCII, so other text takes one of the system's if there is one."""
    for name in () if is_ascii else ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
