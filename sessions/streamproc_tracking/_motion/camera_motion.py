"""Camera motion between two frames, from small grey copies of them.

Patches of the two are aligned by phase correlation. A shift, zoom and roll is then fitted to the
patches that agree, which leaves out those on moving objects.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

_SIDE = 192  # the longer side at which images are compared
_PATCH = 32
_GRID = 7  # patches along the longer side
_MIN_PEAK = 0.25  # correlation peaks of unrelated patches stay below this
_AGREE = 0.6  # the most pixels, at that size, by which a patch may differ from the fitted motion
_MIN_PATCHES = 4

_Points = NDArray[np.complex128]


def _shrink(grey: NDArray[Any]) -> NDArray[np.float32]:
    """The image at no more than 192 pixels a side."""
    height, width = grey.shape
    scale = min(1.0, _SIDE / max(height, width))
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    # Averaging 4 x 4 samples stops aliasing.
    ys = ((np.arange(4 * rows) + 0.5) * (height / (4 * rows))).astype(np.intp)
    xs = ((np.arange(4 * columns) + 0.5) * (width / (4 * columns))).astype(np.intp)
    samples = grey[ys].take(xs, axis=1).reshape(rows, 4, 4 * columns).sum(axis=1, dtype=np.uint16)
    total = samples[:, 0::4] + samples[:, 1::4] + samples[:, 2::4] + samples[:, 3::4]
    small: NDArray[np.float32] = total.astype(np.float32) / 16
    return small


def estimate(previous_grey: NDArray[Any], grey: NDArray[Any], size: tuple[int, int]) -> NDArray[np.float64]:
    """The 2 x 3 warp from the previous image's pixels to this one's.

    It is the identity where the images do not tell: a blank scene, a cut, or a change of shape.
    """
    before, after = _shrink(previous_grey), _shrink(grey)
    if before.shape != after.shape or min(after.shape) < _PATCH:
        return np.eye(2, 3)
    # The whole image finds a pan that is too fast for a patch, but a large moving object can mislead it.
    pan = np.round(_shifts(before[None], after[None])[0][0])
    guesses = [0j, pan] if abs(pan) > 2 else [0j]
    starts, ends = max((_agreeing(*_flow(before, after, g)) for g in guesses), key=lambda pair: len(pair[0]))
    if len(starts) < _MIN_PATCHES:
        return np.eye(2, 3)
    spread = starts - starts.mean()
    turn = np.vdot(spread, ends - ends.mean()) / np.vdot(spread, spread)
    shift = ends.mean() - turn * starts.mean()
    warp = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    across, down = size[0] / after.shape[1], size[1] / after.shape[0]
    in_pixels: NDArray[np.float64] = np.diag([across, down]) @ warp @ np.diag([1 / across, 1 / down, 1.0])
    return in_pixels


def _flow(before: NDArray[Any], after: NDArray[Any], guess: complex) -> tuple[_Points, _Points]:
    """Where patches were and where they are now, as x + iy. Patches with no clear match are left out."""
    dx, dy = int(guess.real), int(guess.imag)
    axes = []
    for size, offset in zip(before.shape, (dy, dx), strict=True):
        first, last = max(0, -offset), size - _PATCH - max(0, offset)
        if last < first:
            return np.empty(0, complex), np.empty(0, complex)
        count = max(2, round(_GRID * size / max(before.shape)))
        axes.append(np.unique(np.linspace(first, last, count).astype(np.intp)))
    ys, xs = (grid.ravel() for grid in np.meshgrid(*axes, indexing="ij"))
    shifts, peaks = _shifts(
        sliding_window_view(before, (_PATCH, _PATCH))[ys, xs],
        sliding_window_view(after, (_PATCH, _PATCH))[ys + dy, xs + dx],
    )
    clear = peaks > _MIN_PEAK
    centres = (xs + 1j * ys + _PATCH / 2 * (1 + 1j))[clear]
    return centres, centres + guess + shifts[clear]


def _shifts(before: NDArray[Any], after: NDArray[Any]) -> tuple[_Points, NDArray[Any]]:
    """Each image's shift, and the height of its correlation peak, which is 1 for a perfect match."""
    count, height, width = before.shape
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
    old, new = (fft.rfft2((x - x.mean(axis=(1, 2), keepdims=True)) * window) for x in (before, after))
    cross = new * old.conj()
    surface = fft.irfft2(cross / (np.abs(cross) + 1.0), s=(height, width))
    y, x = np.divmod(surface.reshape(count, -1).argmax(axis=1), width)
    each = np.arange(count)
    peaks = surface[each, y, x]

    def fraction(low: NDArray[Any], high: NDArray[Any]) -> Any:
        # A shift between pixels splits the peak between two neighbours in proportion.
        side = np.maximum(np.maximum(low, high), 0)
        return np.sign(high - low) * side / (side + peaks + 1e-9)

    dx = (x + width // 2) % width - width // 2
    dy = (y + height // 2) % height - height // 2
    dx = dx + fraction(surface[each, y, x - 1], surface[each, y, (x + 1) % width])
    dy = dy + fraction(surface[each, y - 1, x], surface[each, (y + 1) % height, x])
    return dx + 1j * dy, peaks


def _agreeing(starts: _Points, ends: _Points) -> tuple[_Points, _Points]:
    """The patches that best agree on one motion. Every pair proposes one, so nothing is random."""
    if len(starts) < _MIN_PATCHES:
        return starts, ends
    i, j = np.triu_indices(len(starts), 1)
    turns = (ends[i] - ends[j]) / (starts[i] - starts[j])
    errors = np.abs(turns[:, None] * (starts - starts[i, None]) + ends[i, None] - ends)
    best = errors[np.minimum(errors, _AGREE).sum(axis=1).argmin()] < _AGREE
    return starts[best], ends[best]
