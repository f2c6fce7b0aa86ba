"""A stream's state as plain data. It holds text and no tokens, so another checkpoint can carry on from it."""

from typing import Any

import msgspec
import numpy as np

from streamproc_speech._audio.containers.raw import ENCODINGS
from streamproc_speech._segmenting.windows import THRESHOLD, default_pause_s
from streamproc_speech._stream.state import SpeechState

_VERSION = 2
# A talker that is restored may have this much audio waiting, which does not make it a recording.
_CATCH_UP_S = 20.0


def to_plain_data(state: SpeechState) -> dict[str, Any]:
    saved: dict[str, Any] = msgspec.msgpack.decode(msgspec.msgpack.encode(state))
    del saved["began"]
    return saved | {"version": _VERSION}


def from_plain_data(saved: dict[str, Any]) -> SpeechState:
    if saved["version"] == 1:
        saved = _from_version_1(saved)
    elif saved["version"] != _VERSION:
        raise ValueError(f"this speech snapshot has version {saved['version']}; the newest is {_VERSION}")
    state = msgspec.convert(saved, SpeechState)
    state.began -= state.seconds + _CATCH_UP_S
    return state


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one channel of bare samples.

    It did not record whether the language was given or detected, so its language is taken as given.
    """
    converter, latency = old["converter"], old["cutter"]["latency"]
    encoding, rate, channels = converter["encoding"], converter["sample_rate"], converter["channels"]
    shape = {"sample_rate": rate, "channels": channels}
    stride = ENCODINGS[encoding] * channels
    resampler = {"sample_rate": rate, "held": converter["held"], "produced": converter["produced"]}
    reader = {"type": "Raw", "held": converter["partial"], "stride": stride, "floats": encoding == "f32le"}
    intake = shape | {
        "encoding": encoding,
        "split": False,
        "reader": reader,
        "decoder": {"format": shape | {"codec": f"pcm_{encoding}"}},
        "converter": shape | {"mixer": {"sample_rate": rate}, "resamplers": [resampler]},
    }
    pause_s = default_pause_s(latency)
    channel = {name: old[name] for name in ("language", "unheard", "windows", "recent", "interim_at")} | {
        "cutter": old["cutter"] | {"pause_s": pause_s},
        "memory": np.stack([np.asarray(old["memory"], np.float32)] * 2, axis=1).tobytes(),
        "interim": [old["interim"], old["language"] or "", False] if old["interim"] else None,
    }
    added = {"language": old["language"], "latency": latency, "pause_s": pause_s, "vad_threshold": THRESHOLD}
    return {"options": old["options"] | added, "intake": intake, "channels": [channel]}
