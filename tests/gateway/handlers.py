"""Small handlers, and their names on the command line."""

import os

import numpy as np

import streamproc

ECHO = "echo=tests.gateway.handlers:Echo"
SPEECH = "speech=tests.gateway.handlers:Dictation"


class Echo(streamproc.Handler):
    """Returns its frame, or does what a text frame names."""

    window = 4

    def __init__(self, device, greeting="hello", sizes: list[int] | None = None):
        self.settings = {"greeting": greeting, "sizes": sizes}

    def open(self, gain=1.0, loud=False, names: list[str] | None = None):
        return {"gain": gain, "loud": loud, "names": names}

    async def process(self, stream, frame):
        match frame:
            case "options":
                return stream.state
            case "settings":
                return self.settings | {"max_size": self.step.max_size}
            case "environment":
                return dict(os.environ)
            case "arrays":
                stream.emit("soon")
                return {"grid": np.eye(2, dtype=np.int8), "nan": np.float32("nan"), 7: b"\xff"}
            case "tuple keys":
                return {(1, 2): 3}
            case {"raise": message}:
                raise ValueError(message)
            case {"letters": count}:
                return "x" * count
        return await self.step(frame)

    @streamproc.batched
    def step(self, items):
        return items

    async def close(self, stream):
        return "bye"


class Dictation(streamproc.Handler):
    """Shaped like `speech`, but its audio is text, padded with zeros. A full stop ends a segment."""

    lossless = True

    def open(self, sample_rate, channels, encoding, language, interim, words):
        if language == "xx":
            raise streamproc.BadOptions("language 'xx' is not supported")
        rate = sample_rate * channels * {"s16le": 2, "f32le": 4, "mulaw": 1}[encoding]
        return {"rate": rate, "start": 0.0, "end": 0.0, "text": "", "about": f"{encoding} {language}."}

    async def process(self, stream, frame):
        state = stream.state
        if frame == {"flush": True}:
            return await self.close(stream)
        if (text := frame.rstrip(b"\0").decode()) == "fail":
            raise RuntimeError("the model broke")
        state["text"] += state["about"] if text == "about" else text
        state["end"] += len(frame) / state["rate"]
        if state["text"].endswith("."):
            return await self.close(stream)
        return {"final": [], "interim": state["text"]}

    async def close(self, stream):
        state = stream.state
        span = {"start": state["start"], "end": state["end"]}
        words = [{"text": word, **span} for word in state["text"].split()]
        final = [{"text": state["text"], "paused": True, "words": words, **span}] if words else []
        state["text"], state["start"] = "", state["end"]
        return {"final": final, "interim": ""}
