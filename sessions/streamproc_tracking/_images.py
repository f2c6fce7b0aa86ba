"""Arrays of any ordinary kind as 8-bit RGB, and their resizing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamproc import BadFrame
from streamproc_tracking._types import Pixels


def check_array(array: NDArray[Any], max_pixels: int) -> Pixels:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not shaped or array.dtype.kind != "u" or array.dtype.itemsize > 2:
        hint = '; send boxes as {"detections": boxes}' if array.shape[1:] == (6,) else ""
        raise BadFrame(
            f"an image array is height x width x 3 of uint8, not {array.shape} of {array.dtype}{hint}"
        )
    if not 0 < array.shape[0] * array.shape[1] <= max_pixels:
        size = f"{array.shape[1]} x {array.shape[0]}"
        raise BadFrame(f"the image is {size} pixels; the limit is from 1 to {max_pixels:,} in all")
    array = np.atleast_3d(array if array.dtype.itemsize == 1 else (array >> 8).astype(np.uint8))
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array[..., :3]


def resize(image: Pixels, size: tuple[int, int], bicubic: bool = False) -> Pixels:
    """The image at that height and width."""
    if image.shape[:2] == size:
        return image
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(image).resize(size[::-1], method))


def as_rgb(image: Pixels, bgr: bool) -> Pixels:
    return image[..., ::-1] if bgr else image
