"""Small grey copies of a stream's pictures, and cheap comparisons of two of them."""

import numpy as np

from streamproc_tracking._types import Pixels

_SIDE = 512
#: The difference in grey level that counts as a change. A sensor's noise stays below it, once encoded.
_CHANGE = 10
#: The step in grey level between neighbours that makes an edge.
_EDGE = 24
#: The camera has moved if this share of the edges has changed, in this share of a 6 x 6 grid of tiles.
_MOST_EDGES, _MOST_TILES, _TILES = 0.8, 0.4, 6


def step_for(size: tuple[int, int]) -> int:
    """A thumbnail takes every Nth pixel, and this gives N. Averaging the pixels would cost too much."""
    return -(-max(size) // _SIDE)


def grey(rgb: Pixels) -> Pixels:
    """Red and blue have the same weight, so the order of the channels does not matter."""
    total = rgb[..., 1].astype(np.uint16) * 2
    total += rgb[..., 0]
    total += rgb[..., 2]
    return (total // 4).astype(np.uint8)


def differ(before: Pixels, after: Pixels) -> bool:
    """Whether anything has changed. Noise touches single pixels, so it takes a block of 2 x 2."""
    if before.shape != after.shape:
        return True
    changed = _distance(before, after) > _CHANGE
    if not changed.any():
        return False
    changed = changed[1:] & changed[:-1] if len(changed) > 1 else changed
    return bool((changed[:, 1:] & changed[:, :-1]).any())


def view_moved(before: Pixels, after: Pixels) -> bool:
    """Whether nearly all edges have changed, all over the picture, as when the camera itself moves."""
    if before.shape != after.shape:
        return False
    before, after = before[::8], after[::8]
    edges = _distance(before[:, 1:], before[:, :-1]) > _EDGE
    changed = _distance(before, after) > _CHANGE
    moved = edges & (changed[:, 1:] | changed[:, :-1])
    if np.count_nonzero(moved) <= _MOST_EDGES * np.count_nonzero(edges):
        return False
    # On a plain background all edges belong to moving objects, so the changes must also be spread out.
    ys, xs = moved.nonzero()
    tiles = _TILES * (ys * _TILES // moved.shape[0]) + xs * _TILES // moved.shape[1]
    return len(np.unique(tiles)) > _TILES**2 * _MOST_TILES


def _distance(these: Pixels, those: Pixels) -> Pixels:
    distance: Pixels = np.maximum(these, those)
    distance -= np.minimum(these, those)
    return distance
