"""Drawn footage, and a detector that finds its coloured squares."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from streamproc_tracking import Tracking

SQUARES = "tracking=tests.tracking.scenes:Squares"
WIDTH, HEIGHT = 160, 120


class Squares(Tracking):
    labels = ("red", "blue")

    def find_objects(self, images):
        return [squares_in(image) for image in images]


def squares_in(image):
    rows = []
    for kind, channel in enumerate((0, 2)):
        ys, xs = np.nonzero(image[..., channel].astype(int) - image[..., 1] > 100)
        if len(xs):
            rows.append([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, 0.95, kind])
    return rows


def scene(index):
    """A red square going right at 2 pixels a frame and, from frame 6, a blue one going left."""
    image = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
    image[20:50, 10 + 2 * index : 34 + 2 * index] = (250, 20, 20)
    if index >= 6:
        image[70:100, 130 - 2 * index : 154 - 2 * index] = (20, 20, 250)
    return image


def clip(count=16):
    return [encode(scene(index)) for index in range(count)]


def photo(seed=0, size=(201, 120)):
    """Smooth colours, for models with random weights."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return np.asarray(Image.fromarray(patches).resize(size))


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def write_video(
    path, images, milliseconds=None, rotation=0, codec="libx264rgb", pixels="rgb24", crf="0", group=250
):
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, 25)
        stream.height, stream.width = images[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = pixels, Fraction(1, 1000)
        stream.options, stream.thread_count = {"crf": crf, "g": str(group), "sc_threshold": "0"}, 1
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, frame.time_base = (
                milliseconds[index] if milliseconds else 40 * index,
                Fraction(1, 1000),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def ids(results):
    return [sorted((track["label"], track["id"]) for track in result["tracks"]) for result in results]


def boxes(result):
    return np.array([track["box"] for track in sorted(result["tracks"], key=lambda track: track["id"])])
