"""What the terminal shows while speech is transcribed: lines that stay, above a status that is redrawn."""

import shutil
import sys
import threading
import unicodedata
from typing import TextIO


class Captions:
    """Each source's interim text, rewritten in place on a terminal and left out anywhere else."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._interims: dict[object, str] = {}
        self._drawn = 0

    def write(self, text: str, file: TextIO) -> None:
        with self._lock:
            self._erase()
            file.write(text)
            file.flush()
            self._draw()

    def update(self, source: object, interim: str, label: str = "") -> None:
        with self._lock:
            # A line that wrapped could not be erased, so only its end is shown.
            room = shutil.get_terminal_size().columns - 1 - _width(label)
            while interim and _width(interim) > room:
                interim = interim[1:]
            line = label + interim if interim else ""
            if self._interims.get(source, "") != line:
                self._interims[source] = line
                self._erase()
                self._draw()

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._terminal = False

    def _erase(self) -> None:
        if self._drawn:
            print(f"\x1b[{self._drawn}F\x1b[J", end="", file=sys.stderr, flush=True)
            self._drawn = 0

    def _draw(self) -> None:
        if self._terminal:
            lines = [line for line in self._interims.values() if line]
            print("".join(f"\x1b[2m{line}\x1b[0m\n" for line in lines), end="", file=sys.stderr, flush=True)
            self._drawn = len(lines)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
