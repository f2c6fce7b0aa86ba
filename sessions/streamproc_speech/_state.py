"""What one stream remembers, and its snapshot."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from streamproc_speech._cutter import Cutter, Window
from streamproc_speech._pcm import RATE, Converter, Floats
from streamproc_speech._search import Lead, Search
from streamproc_speech._segments import Word
from streamproc_speech._vad import CONTEXT, MEMORY_SHAPE

_VERSION = 1
# From this latency on, a window is context enough, so a stream's windows can be decoded side by side.
_STANDALONE_S = 14.0
# A lead is the last window, and as many before it as fit in this. With a window it stays under 30 s.
_LEAD_S = 8.0
# A language is kept once a window has shown it with this probability, over this much speech.
_SURE_PROBABILITY, _SURE_S = 0.7, 2.0


@dataclass(slots=True)
class Options:
    task: str
    prompt: str
    interim: bool
    words: bool
    beams: int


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
    #: The last windows that became final, with their text.
    recent: list[Lead] = field(default_factory=list)
    interim: list[Word] = field(default_factory=list)
    #: The number of blocks that the stream had when `interim` was made.
    interim_at: int = 0

    @property
    def tail(self) -> bytes:
        return self.unheard[2 * CONTEXT :]

    @property
    def interim_text(self) -> str:
        return " ".join("".join(word.text for word in self.interim).split())

    @property
    def standalone(self) -> bool:
        return self.cutter.latency >= _STANDALONE_S

    @property
    def lead(self) -> Lead:
        return Lead(b"".join(past.audio for past in self.recent), "".join(past.text for past in self.recent))

    def remember(self, search: Search, words: list[Word]) -> None:
        """Keep what a final window tells about the next ones."""
        window = search.request.window
        if not words:
            return
        if search.language_probability >= _SURE_PROBABILITY and window.voiced_s >= _SURE_S:
            self.language = search.language
        if self.standalone or self.language is None or search.loops:
            # Text from a loop, or in the wrong language, would spread.
            self.recent = []
            return
        self.recent.append(Lead(window.audio, "".join(word.text for word in words)))
        while len(self.recent) > 1 and len(self.lead.audio) > 2 * RATE * _LEAD_S:
            del self.recent[0]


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
    parts: dict[str, Any] = {
        "options": Options(**saved["options"]),
        "converter": Converter(**saved["converter"]),
        "cutter": Cutter(**cutter),
        "windows": [Window(**window) for window in saved["windows"]],
        "recent": [Lead(**lead) for lead in saved["recent"]],
        "interim": [Word(*word) for word in saved["interim"]],
    }
    return State(**saved | parts)
