"""Camera motion between two frames, from small grey copies of them.

Patches of the two are aligned by phase correlation. A shift, zoom and roll is then fitted to the
patches that agree, which leaves out those on moving objects.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from streamproc_tracking._kernels import GREY, INDICES, INT, inner, kernel, reads
from streamproc_tracking._types import Floats, Indices, Pixels

_SIDE = 192  # the longer side at which images are compared
_PATCH = 32
_GRID = 7  # patches along the longer side
_MIN_PEAK = 0.25  # correlation peaks of unrelated patches stay below this
_AGREE = 0.6  # the most pixels, at that size, by which a patch may differ from the fitted motion
_MIN_PATCHES = 4
_CONVINCING = 0.5  # the share of all patches that no other motion can outvote

#: Positions and shifts, as x + iy.
_Points = NDArray[np.complex128]
_Images = NDArray[np.float32]
_IMAGE, _POINTS = reads("float32", 2, "C"), reads("complex128", 1)
_ORIGIN = np.zeros(1, np.intp)


def estimate(previous_grey: Pixels, grey: Pixels, size: tuple[int, int]) -> Floats:
    """The 2 x 3 warp from the previous image's pixels to this one's.

    It is the identity where the images do not tell: a blank scene, a cut, or a change of shape.
    """
    before, after = _shrink(previous_grey), _shrink(grey)
    if before.shape != after.shape or min(after.shape) < _PATCH:
        return np.eye(2, 3)
    # The whole image finds a pan that is too fast for a patch. Odd lengths make an FFT slow.
    shape = tuple(side - side % 16 for side in after.shape)
    whole = _shifts(before, after, _ORIGIN, _ORIGIN, 0j, shape)[0].item()
    pan = complex(round(whole.real), round(whole.imag)) if abs(whole) > 2.5 else 0j
    count, turn, shift = _fit(*_flow(before, after, pan))
    # A large moving object can mislead it, but then fewer of the patches agree.
    if pan and count < _CONVINCING * len(_grid(after.shape, 0j)[0]):
        count, turn, shift = max(
            _fit(*_flow(before, after, 0j)), (count, turn, shift), key=lambda fit: fit[0]
        )
    if count < _MIN_PATCHES:
        return np.eye(2, 3)
    across, down = size[0] / after.shape[1], size[1] / after.shape[0]
    return np.array(
        [
            [turn.real, -turn.imag * across / down, shift.real * across],
            [turn.imag * down / across, turn.real, shift.imag * down],
        ]
    )


@kernel(GREY, nogil=True)
def _shrink(grey: Pixels) -> _Images:
    """The image at no more than 192 pixels a side. Averaging 4 x 4 samples stops aliasing."""
    height, width = grey.shape
    scale = min(1.0, _SIDE / max(height, width))
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    xs = np.empty(4 * columns, np.uintp)
    for sample in range(4 * columns):
        xs[sample] = int((sample + 0.5) * (width / (4 * columns)))
    small, sums = np.empty((rows, columns), np.float32), np.empty(width, np.int32)
    for row in range(rows):
        sums[:] = 0
        for sample in range(4 * row, 4 * row + 4):
            line = grey[int((sample + 0.5) * (height / (4 * rows)))]
            for x in range(width):
                sums[x] += line[x]
        for x in range(columns):
            total = sums[xs[4 * x]] + sums[xs[4 * x + 1]] + sums[xs[4 * x + 2]] + sums[xs[4 * x + 3]]
            small[row, x] = total / 16
    return small


def _flow(before: _Images, after: _Images, guess: complex) -> tuple[_Points, _Points]:
    """Where patches were and where they are now. Patches with no clear match are left out."""
    ys, xs, centres = _grid(before.shape, guess)
    if not len(centres):
        return centres, centres
    shifts, peaks = _shifts(before, after, ys, xs, guess, (_PATCH, _PATCH))
    clear = peaks > _MIN_PEAK
    return centres[clear], (centres + guess + shifts)[clear]


@functools.lru_cache(256)
def _grid(shape: tuple[int, int], guess: complex) -> tuple[Indices, Indices, _Points]:
    """The tops, left edges and centres of patches that are in the image before and after the shift."""
    axes = []
    for size, offset in zip(shape, (int(guess.imag), int(guess.real)), strict=True):
        first, last = max(0, -offset), size - _PATCH - max(0, offset)
        count = max(2, round(_GRID * size / max(shape))) if first <= last else 0
        axes.append(np.unique(np.linspace(first, last, count).astype(np.intp)))
    ys, xs = (grid.ravel() for grid in np.meshgrid(*axes, indexing="ij"))
    return ys, xs, xs + 1j * ys + _PATCH / 2 * (1 + 1j)


@functools.lru_cache(64)
def _window(height: int, width: int) -> _Images:
    return np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)


def _shifts(
    before: _Images, after: _Images, ys: Indices, xs: Indices, guess: complex, shape: tuple[int, ...]
) -> tuple[_Points, Floats]:
    """Each patch's shift beyond `guess`, and the height of its correlation peak: 1 for a perfect match."""
    patches = _patches(before, after, ys, xs, int(guess.imag), int(guess.real), _window(*shape))
    return _peaks(fft.irfft2(_cross_power(fft.rfft2(patches)), s=shape))


@kernel(_IMAGE, _IMAGE, INDICES, INDICES, INT, INT, _IMAGE, nogil=True)
def _patches(
    before: _Images, after: _Images, ys: Indices, xs: Indices, dy: int, dx: int, window: _Images
) -> Any:
    """Both images' patches, less their means and faded at their edges."""
    height, width = window.shape
    patches = np.empty((2, len(ys), height, width), np.float32)
    for later in range(2):
        image = after if later else before
        for patch in range(len(ys)):
            top, left, sums = ys[patch] + later * dy, xs[patch] + later * dx, np.zeros(width, np.float32)
            for y in range(height):
                line = image[top + y, left:]
                for x in range(width):
                    sums[x] += line[x]
            mean = np.float32(sums.sum() / window.size)
            for y in range(height):
                line = image[top + y, left:]
                for x in range(width):
                    patches[later, patch, y, x] = (line[x] - mean) * window[y, x]
    return patches


@kernel(reads("complex64", 4, "C"), nogil=True)
def _cross_power(spectra: NDArray[np.complex64]) -> NDArray[np.complex64]:
    old, new = spectra[0].ravel(), spectra[1].ravel()
    cross = np.empty(len(old), np.complex64)
    for index in range(len(old)):
        each = new[index] * old[index].conjugate()
        scale = np.float32(1) / (np.sqrt(each.real * each.real + each.imag * each.imag) + np.float32(1))
        cross[index] = complex(each.real * scale, each.imag * scale)
    return cross.reshape(spectra.shape[1:])


@inner
def _refined(place: int, size: int, low: float, peak: float, high: float) -> float:
    """A shift between pixels splits the peak between two neighbours in proportion."""
    side = max(low, high, 0.0)
    fraction = side / (side + peak + 1e-9)
    return (place + size // 2) % size - size // 2 + (fraction if high > low else -fraction * (high < low))


@kernel(reads("float32", 3, "C"), nogil=True)
def _peaks(surfaces: _Images) -> tuple[_Points, Floats]:
    count, height, width = surfaces.shape
    shifts, peaks = np.empty(count, np.complex128), np.empty(count)
    for index in range(count):
        surface, peak, y, x = surfaces[index], -np.inf, 0, 0
        for row in range(height):
            for column in range(width):
                if surface[row, column] > peak:
                    peak, y, x = surface[row, column], row, column
        dx = _refined(x, width, surface[y, x - 1], peak, surface[y, (x + 1) % width])
        dy = _refined(y, height, surface[y - 1, x], peak, surface[(y + 1) % height, x])
        shifts[index], peaks[index] = complex(dx, dy), peak
    return shifts, peaks


@inner
def _miss(start: complex, end: complex, turn: complex, shift: complex) -> float:
    error = turn * start + shift - end
    return float(np.sqrt(error.real**2 + error.imag**2))


@kernel(_POINTS, _POINTS, nogil=True)
def _fit(starts: _Points, ends: _Points) -> tuple[int, complex, complex]:
    """How many patches best agree on one motion, and that motion as a factor and then a shift.

    Every pair proposes a motion, so nothing is random.
    """
    count, least, best = len(starts), np.inf, (1 + 0j, 0j)
    for i in range(count):
        for j in range(i + 1, count):
            turn = (ends[i] - ends[j]) / (starts[i] - starts[j])
            shift, total = ends[i] - turn * starts[i], 0.0
            for k in range(count):
                total += min(_miss(starts[k], ends[k], turn, shift), _AGREE)
            if total < least:
                least, best = total, (turn, shift)
    # The least-squares fit to the patches that agree with the best proposal.
    agreeing, start_sum, end_sum, products, squares = 0, 0j, 0j, 0j, 0.0
    for k in range(count):
        start, end = starts[k], ends[k]
        if _miss(start, end, best[0], best[1]) < _AGREE:
            agreeing, start_sum, end_sum = agreeing + 1, start_sum + start, end_sum + end
            products, squares = products + start.conjugate() * end, squares + abs(start) ** 2
    if agreeing < _MIN_PATCHES:
        return agreeing, 1 + 0j, 0j
    turn = (products - start_sum.conjugate() * end_sum / agreeing) / (
        squares - abs(start_sum) ** 2 / agreeing
    )
    return agreeing, turn, (end_sum - turn * start_sum) / agreeing
