"""What the fake camera and microphone play."""

import io
import wave

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, FPS, SECONDS = 480, 270, 10, 5
#: The square's, in pixels per second.
SPEED = 80
PITCH = 440


def write_square(path, codec, **options):
    """A bright square that crosses a dark picture."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for index in range(FPS * SECONDS):
            image = np.full((HEIGHT, WIDTH, 3), 30, np.uint8)
            left = index * SPEED // FPS
            image[100:180, left : left + 80] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def boxed(left):
    """A tracking frame with a white square, and its box."""
    image, file = Image.new("RGB", (WIDTH, HEIGHT)), io.BytesIO()
    image.paste("white", (left, 100, left + 80, 180))
    image.save(file, "JPEG")
    return {"image": file.getvalue(), "detections": [[left, 100, left + 80, 180, 0.9, 0]]}


def write_tone(path):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        samples = 12000 * np.sin(2 * np.pi * PITCH * np.arange(160_000) / 16000)
        sound.writeframes(samples.astype("<i2").tobytes())
    return path
