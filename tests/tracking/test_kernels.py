import numba
import numpy as np
import pytest

from streamproc_tracking._kernels import FLOAT, kernel
from streamproc_tracking._motion import camera_motion, flow, thumbnails
from streamproc_tracking._tracker import colours


def test_a_kernel_compiles_where_no_cache_is_writable():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # With no file, there is no place for its cache.
    with pytest.raises(RuntimeError):
        numba.njit(cache=True)(namespace["double"])
    assert kernel(FLOAT)(namespace["double"])(2) == 4


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (33, 47)])
def test_kernels_stay_inside_pictures_of_any_shape(shape):
    """Run as Python, a kernel has its indices checked."""
    rng = np.random.default_rng(0)
    before, after = rng.integers(0, 256, (2, *shape), np.uint8)
    rgb, chroma = np.dstack([before] * 3), before[::2, ::2]
    boxes = np.array([[-1e7, -1e7, 1e7, 1e7], [5, 5, 5, 5], [1e6, 1e6, 2e6, 2e6], [0, 0, *shape[::-1]]])
    calls = [
        (thumbnails.grey, rgb),
        (thumbnails.coloured, before, chroma, chroma, np.eye(3, 4), 2),
        (thumbnails.differ, before, after),
        (thumbnails.view_moved, before, after),
        (camera_motion._shrink, before),
        (colours.describe, rgb, boxes, *shape[::-1]),
        (flow.find_shifts, before, after, boxes, np.array([[0, 0], [1e7, 1e7], [-1e7, 3], [0.5, 0]]), 0.2),
    ]
    for function, *arguments in calls:
        np.testing.assert_allclose(function(*arguments), function.py_func(*arguments), atol=1e-5)
