"""Light handlers for the console to talk to. Whatever they say to the page is markup."""

import os
import time

import numpy as np

import streamproc

MARKUP = "<img src=x onerror=alert(1)>"
TOTAL = "total=tests.console.handlers:Total"


class Tones(streamproc.Handler):
    """Answers as `speech` does. Each half second of audio is "transcribed" as its pitch."""

    lossless = True

    def open(self, sample_rate: int, language: str | None = None):
        if language == "xx":
            raise streamproc.BadOptions(f"no such language {MARKUP}")
        return {"rate": sample_rate, "audio": b"", "start": 0.0}

    async def process(self, stream, frame):
        state, start, final = stream.state, stream.state["start"], []
        state["audio"] += frame
        if len(state["audio"]) >= state["rate"]:
            samples = np.frombuffer(state["audio"], "<i2")
            pitch = np.abs(np.fft.rfft(samples)).argmax() * state["rate"] / len(samples)
            final.append({"text": f"{pitch:.0f} Hz {MARKUP}", "start": start, "end": start + 0.5})
            state.update(audio=b"", start=start + 0.5)
        return {"final": final, "interim": f"so far {MARKUP}"}

    async def close(self, stream):
        return {"final": [{"text": "last words", "start": stream.state["start"]}], "interim": ""}


class Total(streamproc.Handler):
    """Adds numbers up, so a frame that is lost or applied twice shows in every later result."""

    window = 4

    def open(self, start: int = 0):
        return start

    async def process(self, stream, frame):
        match frame:
            case {"echo": value}:
                return value
            case {"describe": values}:
                return [repr(value) for value in values]
            case {"make": _}:
                return [np.arange(6, dtype="<f4").reshape(2, 3), np.array([True, False]), {7: 2**63}]
            case {"skipped": _}:
                return stream.skipped
            case {"packets": _}:
                return stream.skipped
            case {"arrays": _}:
                return [
                    np.array([[1, -2], [3, 2**62]]),
                    np.array([[True], [False]]),
                    np.array([0.1, np.nan], "f4"),
                    np.array([1 - 2j]),
                    np.zeros((2, 0)),
                ]
            case {"until stopped": _}:
                stream.emit("going")
                while not stream.stopping:
                    await self.pause(0.02)
                stream.state += 100
                return "stopped"
            case {"generate": gate}:
                for word in ("one", "two"):
                    stream.emit(word)
                while not os.path.exists(gate):
                    await self.pause(0.02)
                return "one two"
            case {"count": count}:
                for index in range(count):
                    stream.emit(index)
                    await self.pause(0.002)
                return "counted"
            case {"sleep": seconds}:
                await self.pause(seconds)
                return "slept"
            case int():
                stream.state += await self.add(frame)
                return stream.state
        raise streamproc.BadFrame("not a number")

    @streamproc.batched(max_size=8)
    def add(self, items):
        return items

    @streamproc.batched(max_size=8)
    def pause(self, items):
        time.sleep(max(items))
        return items

    async def close(self, stream):
        return {"total": stream.state}
