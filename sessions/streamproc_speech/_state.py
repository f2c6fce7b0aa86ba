"""What one stream remembers, and its snapshot."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from streamproc_speech._cutter import Cutter, Window
from streamproc_speech._pcm import Converter, Floats
from streamproc_speech._segments import Word
from streamproc_speech._vad import CONTEXT, MEMORY_SHAPE

_VERSION = 1


@dataclass(slots=True)
class Options:
    task: str
    prompt: str
    interim: bool
    words: bool


@dataclass(slots=True)
class State:
    options: Options
    converter: Converter
    cutter: Cutter
    #: None until it has been given or detected for good.
    language: str | None
    #: The detector's context, then samples that do not fill a block yet.
    unheard: bytes = bytes(2 * CONTEXT)
    memory: Floats = field(default_factory=lambda: np.zeros(MEMORY_SHAPE, np.float32))
    #: Windows that are cut, and wait for more to share their batches.
    windows: list[Window] = field(default_factory=list)
    #: The end of the final text.
    recent: str = ""
    interim: list[Word] = field(default_factory=list)
    #: The number of blocks that the stream had when `interim` was made.
    interim_at: int = 0

    @property
    def tail(self) -> bytes:
        return self.unheard[2 * CONTEXT :]

    @property
    def interim_text(self) -> str:
        return " ".join("".join(word.text for word in self.interim).split())


def snapshot(state: State) -> dict[str, Any]:
    """Plain data that holds text rather than tokens, so that another checkpoint can carry on from it."""
    saved = asdict(state)
    saved["cutter"] |= {"audio": bytes(state.cutter.audio), "voiced": bytes(state.cutter.voiced)}
    return saved | {"version": _VERSION, "interim": [list(word) for word in state.interim]}


def restore(saved: dict[str, Any]) -> State:
    saved = dict(saved)
    if (version := saved.pop("version")) != _VERSION:
        raise ValueError(f"this speech snapshot has version {version}; this release reads {_VERSION}")
    cutter = saved["cutter"] | {name: bytearray(saved["cutter"][name]) for name in ("audio", "voiced")}
    parts = {
        "options": Options(**saved["options"]),
        "converter": Converter(**saved["converter"]),
        "cutter": Cutter(**cutter),
        "windows": [Window(**window) for window in saved["windows"]],
        "interim": [Word(*word) for word in saved["interim"]],
    }
    return State(**saved | parts)
