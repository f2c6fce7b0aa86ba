"""A stand-in for the speech handler, whose audio is text."""

import json
import os
import time

import numpy as np

import streamproc

STAND_IN = "speech=tests.speech.api.handlers:Reader"


class Reader(streamproc.Handler):
    """Each second of a channel is text padded with zeros. A full stop or a comma ends a segment.

    The text "~" is a sound without words, "options" says the stream's options, and "fail" raises.
    With the prompt "gate PATH", no audio is heard until that file exists.
    """

    lossless = True

    def open(self, **options):
        options = {"sample_rate": 16000} | options
        if options.get("language") == "xx":
            raise streamproc.BadOptions("language 'xx' is not supported")
        count = options.get("channels", 1) if options.get("split_channels") else 1
        channels = [{"text": "", "start": 0, "spoke_until": None} for _ in range(count)]
        return {"options": options, "held": b"", "seconds": 0, "channels": channels}

    @streamproc.batched
    def idle(self, items):
        time.sleep(0.02)
        return items

    async def process(self, stream, frame):
        if frame == {"flush": True}:
            return await self.close(stream)
        state, options, result = stream.state, stream.state["options"], {"final": [], "events": []}
        while (gate := options.get("prompt", "").partition("gate ")[2]) and not os.path.exists(gate):
            await self.idle(None)
        width = {"s16le": 2, "f32le": 4}.get(options.get("encoding", "s16le"), 1)
        size = options["sample_rate"] * options.get("channels", 1) * width
        state["held"] += frame
        while len(state["held"]) >= size:
            second, state["held"] = state["held"][:size], state["held"][size:]
            state["seconds"] += 1
            for number, samples in enumerate(
                np.frombuffer(second, "i2").reshape(-1, len(state["channels"])).T
            ):
                _hear(state, number, samples.tobytes().rstrip(b"\0").decode(), result)
        return _complete(state, result)

    async def close(self, stream):
        result = {"final": [], "events": []}
        for number in range(len(stream.state["channels"])):
            _end_turn(stream.state, number, result)
        return _complete(stream.state, result)


def _hear(state, number, text, result):
    channel, now = state["channels"][number], state["seconds"]
    if text == "fail":
        raise RuntimeError("the model broke")
    if not text:
        if now - (channel["spoke_until"] or now) >= state["options"].get("endpointing", 0.5):
            _end_turn(state, number, result)
        return
    if channel["spoke_until"] is None:
        result["events"].append({"type": "speech_started", "time": now - 1} | _label(state, number))
    if not channel["text"]:
        channel["start"] = now - 1
    channel["spoke_until"] = now
    channel["text"] += {"options": json.dumps(state["options"]), "~": ""}.get(text, text)
    if channel["text"].endswith((".", ",", "}", "\u3002")):
        _cut(state, number, result)


def _end_turn(state, number, result):
    _cut(state, number, result)
    channel = state["channels"][number]
    if channel["spoke_until"] is not None:
        result["events"].append(
            {"type": "speech_ended", "time": channel["spoke_until"]} | _label(state, number)
        )
    channel["spoke_until"] = None


def _cut(state, number, result):
    result["final"] += _segment(state, number)
    state["channels"][number]["text"] = ""


def _segment(state, number):
    channel = state["channels"][number]
    if not (texts := channel["text"].split()):
        return []
    start, end = channel["start"], channel["spoke_until"]
    edges = np.linspace(start, end, len(texts) + 1).round(3).tolist()
    words = [
        {"text": text, "start": edges[at], "end": edges[at + 1], "confidence": 0.5}
        for at, text in enumerate(texts)
    ]
    language = "de" if "Hallo" in channel["text"] else "en"
    segment = {"text": " ".join(texts), "start": start, "end": end, "paused": True, "language": language}
    segment |= {"confidence": 0.5, "avg_logprob": -0.7, "no_speech_prob": 0.1}
    return [segment | ({"words": words} if state["options"]["words"] else {}) | _label(state, number)]


def _label(state, number):
    return {"channel": number} if state["options"].get("split_channels") else {}


def _complete(state, result):
    count = len(state["channels"])
    guesses = [each for number in range(count) for each in _segment(state, number)]
    settled = min([state["seconds"], *(each["start"] for each in guesses)])
    guesses = guesses if state["options"]["interim"] else []
    interim = {"interim": " ".join(each["text"] for each in guesses), "interims": guesses}
    return result | interim | {"seconds": state["seconds"], "settled": settled, "channels": count}
