"""The terminal of a command that has several jobs: lines that stay, above status lines that are redrawn."""

import logging
import shutil
import sys
import threading
import time
import unicodedata
from collections.abc import Callable
from typing import Self, TextIO

from streamproc._extras import needs_extra
from streamproc._text import escaped

_BAR_SECONDS = 0.1
_SOURCES_LOG = logging.getLogger("streamproc.media")


class _StatusLines(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())


class Screen:
    """Any thread may use it. Status lines go to standard error, and only where that is a terminal."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._statuses: dict[object, str] = {}
        #: When each bar was first and last drawn.
        self._bars: dict[object, tuple[float, float]] = {}
        self._drawn = 0
        self._warnings = _StatusLines(self.say)

    def __enter__(self) -> Self:
        # Sources' warnings go through the screen, or they would be erased with the status lines.
        _SOURCES_LOG.addHandler(self._warnings)
        self._level = _SOURCES_LOG.level
        _SOURCES_LOG.setLevel(logging.INFO)  # to show that a camera has reconnected
        return self

    def __exit__(self, *exception: object) -> None:
        _SOURCES_LOG.removeHandler(self._warnings)
        _SOURCES_LOG.setLevel(self._level)
        if self._terminal:
            with self._lock:
                self._erase()
                self._terminal = False

    def write(self, text: str) -> None:
        """Put text on standard output, whole and as it is."""
        self._write(text, sys.stdout)

    def say(self, line: str) -> None:
        """Put one line on standard error, with its control characters escaped."""
        self._write(escaped(line) + "\n", sys.stderr)

    def status(self, key: object, text: str, label: str = "") -> None:
        """Rewrite the status line of `key`. Empty text removes it."""
        if not self._terminal:
            return
        # A line that wrapped could not be erased, so only its end is shown.
        room = shutil.get_terminal_size().columns - 1
        label = _end(escaped(label), room // 2)
        line = label + _end(escaped(text), room - _width(label))
        with self._lock:
            if not text:
                self._statuses.pop(key, None)
                self._bars.pop(key, None)
            elif self._statuses.get(key) == line:
                return
            else:
                self._statuses[key] = line
            self._erase()
            self._draw()

    def progress(self, key: object, done: int, total: int | None, unit: str, label: str = "") -> None:
        """Show a bar as the status line of `key`. It is cheap enough to call for every frame."""
        now = time.monotonic()
        began, drawn = self._bars.get(key, (now, now - 2 * _BAR_SECONDS))
        if self._terminal and now - drawn >= _BAR_SECONDS:
            with needs_extra("media"):
                from tqdm import tqdm

            self._bars[key] = began, now
            room = shutil.get_terminal_size().columns - 1
            self.status(key, tqdm.format_meter(done, total, now - began, room, label, unit=f" {unit}"))

    def _write(self, text: str, file: TextIO) -> None:
        with self._lock:
            shared = self._terminal and file.isatty()
            if shared:
                self._erase()
            file.write(text)
            file.flush()
            if shared:
                self._draw()

    def _erase(self) -> None:
        if self._drawn:
            print(f"\x1b[{self._drawn}F\x1b[J", end="", file=sys.stderr, flush=True)
            self._drawn = 0

    def _draw(self) -> None:
        if self._terminal:
            # A line that scrolled off the screen could not be erased, so only those that fit are shown.
            lines = list(self._statuses.values())[: shutil.get_terminal_size().lines - 1]
            print("".join(f"\x1b[2m{line}\x1b[0m\n" for line in lines), end="", file=sys.stderr, flush=True)
            self._drawn = len(lines)


def _end(text: str, columns: int) -> str:
    while text and _width(text) > columns:
        text = text[1:]
    return text


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
