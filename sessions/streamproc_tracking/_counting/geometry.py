"""Lines and zones: reading them from a client, and where points lie against them."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from streamproc_tracking._boxes import FRACTIONS_BELOW, are_fractions
from streamproc_tracking._types import Floats, Rows

#: Each line's or zone's corners, by name.
Places = dict[str, list[list[float]]]
#: A picture's width and height.
Size = tuple[int, int]

_MAX_PLACES, _MAX_CORNERS, _MAX_NAME, _MAX_COORDINATE = 32, 100, 100, 1e7


def read_places(lines: Any, zones: Any) -> tuple[Places | None, Places | None]:
    """Each is None if it was not given. Raises `ValueError` with what is wrong."""
    return None if lines is None else _read("line", lines), None if zones is None else _read("zone", zones)


def check_together(lines: Collection[str], zones: Collection[str]) -> None:
    if len(lines) + len(zones) > _MAX_PLACES:
        raise ValueError(f"there are {len(lines) + len(zones)} lines and zones; the limit is {_MAX_PLACES}")
    for name in lines:
        if name in zones:
            raise ValueError(f"{name!r} names both a line and a zone")


def check_units(places: Places, boxes: Rows) -> None:
    """With no picture, nothing converts between pixels and fractions."""
    fractions, pixels = are_fractions(boxes), boxes[:, :4].max() > FRACTIONS_BELOW
    for name, corners in places.items():
        if pixels and in_fractions(corners):
            raise ValueError(f"{name!r} is from 0 to 1 but the boxes are in pixels: give both in one unit")
        if fractions and not in_fractions(corners):
            raise ValueError(f"the boxes are from 0 to 1 but {name!r} is in pixels: give both in one unit")


def check_in_view(name: str, corners: list[list[float]], size: Size) -> None:
    """Refuse a line or a zone that no object in a picture of this size could be counted at."""
    points = np.array(corners) * (size if in_fractions(corners) else 1)
    # Objects stand within the picture, so none gets to the far side of a line along its edge.
    # One that lies within the first pixels has fractions on one axis and pixels on the other.
    low, high = np.full(2, FRACTIONS_BELOW), np.array(size) - 1.0
    steps = np.roll(points, -1, axis=0) - points
    steps[steps == 0] = 1e-12
    # On each axis, an edge is within the picture between two shares of its length.
    first, last = np.sort([(low - points) / steps, (high - points) / steps], axis=0)
    in_view = (first.max(axis=1).clip(min=0) < last.min(axis=1).clip(max=1)).any()
    around = len(points) > 2 and not outside_zone(high[None] / 2, points)[0]
    # A place within the first few pixels is fractions with a mistake in one number.
    if not (in_view or around) or points.max() < 5 * FRACTIONS_BELOW < min(size):
        kind = "line" if len(points) == 2 else "zone"
        raise ValueError(
            f"{kind} {name!r} could never count: it lies outside the picture of {size[0]} x {size[1]}; "
            "give its points in those pixels, or all as fractions from 0 to 1"
        )


def _read(kind: str, given: Any) -> Places:
    if not isinstance(given, dict):
        raise ValueError(f"{kind}s must map names to lists of [x, y], not be a {type(given).__name__}")
    if len(given) > _MAX_PLACES:
        raise ValueError(f"there are {len(given)} {kind}s; the limit is {_MAX_PLACES}")
    places = {}
    for name, corners in given.items():
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
            raise ValueError(f"a {kind}'s name is text of 1 to {_MAX_NAME} characters, not {name!r:.40}")
        corners = corners.tolist() if isinstance(corners, np.ndarray) else corners
        if not isinstance(corners, list | tuple) or not all(map(_is_point, corners[: _MAX_CORNERS + 1])):
            raise ValueError(f"{kind} {name!r} must be a list of points, each [x, y] in finite numbers")
        if kind == "line" and len(corners) != 2:
            raise ValueError(f"line {name!r} has {len(corners)} points; it needs 2")
        if kind == "zone" and not 3 <= len(corners) <= _MAX_CORNERS:
            raise ValueError(f"zone {name!r} has {len(corners)} points; it needs 3 to {_MAX_CORNERS}")
        points = np.array(corners, np.float64)
        if np.linalg.matrix_rank(points - points[0], tol=1e-9) < (1 if kind == "line" else 2):
            raise ValueError(f"{kind} {name!r} has no {'length' if kind == 'line' else 'area'}")
        places[name] = points.tolist()
    return places


def _is_point(point: Any) -> bool:
    return (
        isinstance(point, list | tuple)
        and len(point) == 2
        and all(isinstance(x, numbers.Real) and abs(float(x)) <= _MAX_COORDINATE for x in point)
    )


def in_fractions(corners: list[list[float]]) -> bool:
    """Corners in fractions of the picture may reach past its edges."""
    return all(abs(value) < FRACTIONS_BELOW for corner in corners for value in corner)


def against_line(points: Floats, line: Floats) -> tuple[Floats, Floats]:
    """Each point's distance to the "in" side of the line, and its place along it: 0 to 1 between the ends."""
    dx, dy = line[1] - line[0]
    length = np.hypot(dx, dy)
    offsets = points - line[0]
    return offsets @ (dy, -dx) / length, offsets @ (dx, dy) / length**2


def outside_zone(points: Floats, corners: Floats) -> Floats:
    """Each point's distance from the zone: 0 inside it."""
    dx, dy = (np.roll(corners, -1, axis=0) - corners).T
    x, y = points[:, :1] - corners[:, 0], points[:, 1:] - corners[:, 1]
    along = ((x * dx + y * dy) / np.maximum(dx * dx + dy * dy, 1e-30)).clip(0, 1)
    distances = np.hypot(x - along * dx, y - along * dy).min(axis=1)
    # A point is inside if an odd number of edges pass to its right.
    passes = ((y < 0) != (y < dy)) & ((y * dx > x * dy) == (dy > 0))
    return np.where(passes.sum(axis=1) % 2, 0.0, distances)
