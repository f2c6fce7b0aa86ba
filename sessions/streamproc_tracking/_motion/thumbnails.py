"""Small copies of a stream's pictures, and cheap comparisons of two of them."""

import numpy as np

from streamproc_tracking._kernels import GREY, IMAGE, INT, TABLE, inner, kernel, reads
from streamproc_tracking._types import Floats, Pixels

_SIDE = 512
#: The difference in grey level that counts as a change. A sensor's noise stays below it, once encoded.
_CHANGE = 10
#: The step in grey level between neighbours that makes an edge.
_EDGE = 24
#: The camera has moved if this share of the edges has changed, in this share of a 6 x 6 grid of tiles.
_MOST_EDGES, _MOST_TILES, _TILES = 0.8, 0.4, 6
_PLANE = reads("uint8", 2)


def step_for(size: tuple[int, int]) -> int:
    """A thumbnail takes every Nth pixel, and this gives N. Averaging the pixels would cost too much."""
    return -(-max(size) // _SIDE)


@kernel(IMAGE, nogil=True)
def grey(rgb: Pixels) -> Pixels:
    """Red and blue have the same weight, so the order of the channels does not matter."""
    height, width = rgb.shape[:2]
    result = np.empty((height, width), np.uint8)
    for y in range(height):
        for x in range(width):
            result[y, x] = (2 * np.intp(rgb[y, x, 1]) + np.intp(rgb[y, x, 0]) + np.intp(rgb[y, x, 2])) >> 2
    return result


@kernel(_PLANE, _PLANE, _PLANE, TABLE, INT, nogil=True)
def coloured(luma: Pixels, blue: Pixels, red: Pixels, to_rgb: Floats, step: int) -> Pixels:
    """Every `step`th pixel of a picture's planes, in RGB."""
    rgb = np.empty((-(-luma.shape[0] // step), -(-luma.shape[1] // step), 3), np.uint8)
    for row in range(rgb.shape[0]):
        for column in range(rgb.shape[1]):
            y, x = row * step, column * step
            bright, u, v = luma[y, x], blue[y >> 1, x >> 1], red[y >> 1, x >> 1]
            for channel in range(3):
                value = to_rgb[channel, 0] * bright + to_rgb[channel, 1] * u + to_rgb[channel, 2] * v
                rgb[row, column, channel] = min(max(int(value + to_rgb[channel, 3] + 0.5), 0), 255)
    return rgb


@inner
def _apart(one: np.uint8, other: np.uint8, limit: int) -> np.bool_:
    return np.uint8(max(one, other) - min(one, other)) > np.uint8(limit)


@kernel(GREY, GREY, nogil=True)
def differ(before: Pixels, after: Pixels) -> bool:
    """Whether anything has changed. Noise touches single pixels, so it takes a block of 2 x 2."""
    if before.shape != after.shape:
        return True
    height, width = before.shape
    changed = np.empty(width, np.bool_)
    for y in range(max(height - 1, 1)):
        below, found = min(y + 1, height - 1), False
        # Without an early exit, these loops take many pixels at once.
        for x in range(width):
            changed[x] = _apart(before[y, x], after[y, x], _CHANGE)
        for x in range(width):
            changed[x] &= _apart(before[below, x], after[below, x], _CHANGE)
        for x in range(width - 1):
            found |= changed[x] & changed[x + 1]
        if found:
            return True
    return False


@kernel(GREY, GREY, nogil=True)
def view_moved(before: Pixels, after: Pixels) -> bool:
    """Whether nearly all edges have changed, all over the picture, as when the camera itself moves."""
    if before.shape != after.shape:
        return False
    rows, columns = (before.shape[0] + 7) // 8, before.shape[1] - 1
    edges = moved = 0
    tiles = np.zeros(_TILES**2, np.bool_)
    for row in range(rows):
        old, new = before[8 * row], after[8 * row]
        for x in range(columns):
            if _apart(old[x], old[x + 1], _EDGE):
                edges += 1
                if _apart(old[x], new[x], _CHANGE) or _apart(old[x + 1], new[x + 1], _CHANGE):
                    moved += 1
                    tiles[_TILES * (row * _TILES // rows) + x * _TILES // columns] = True
    # On a plain background all edges belong to moving objects, so the changes must also be spread out.
    return bool(moved > _MOST_EDGES * edges and tiles.sum() > _TILES**2 * _MOST_TILES)
