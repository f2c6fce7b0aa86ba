"""Where one source's results go."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from streamproc import Outcome, SetupError
from streamproc.commands import Screen
from streamproc_tracking._runner.mot import mot_lines
from streamproc_tracking._runner.sources import TrackSource

_SUFFIXES = {"jsonl": "jsonl", "mot": "txt", "video": "tracked.mp4"}


@dataclasses.dataclass(frozen=True)
class OutputPaths:
    stem: str
    #: None is standard output.
    folder: Path | None
    format: str
    render: bool
    #: Without a folder, write nothing.
    quiet: bool = False
    #: Follows the stem, to tell this run's files from an earlier one's.
    mark: str = ""

    def all(self) -> list[Path]:
        """The text file, then the video."""
        return self._of(self.format, *["video"] * self.render)

    def claim(self, is_camera: bool) -> "OutputPaths":
        """These paths, or others marked with the time where a camera's results could be lost by them."""
        if not self.folder or not (is_camera or _came_from_a_camera(*self._of("jsonl"))):
            return self
        if (text := self.all()[0]).exists() and not text.is_file():
            return self  # A pipe or a device, which somebody has put there to read from.
        now = time.strftime(".%Y%m%dT%H%M%SZ", time.gmtime())
        marks = itertools.chain(["", now], (f"{now}-{number}" for number in itertools.count(2)))
        return next(filter(OutputPaths._reserve, (dataclasses.replace(self, mark=mark) for mark in marks)))

    def _reserve(self) -> bool:
        if any(path.exists() for path in self._of(*_SUFFIXES)):
            return False
        try:
            # Exclusive, since another process may have a camera of the same name.
            self.all()[0].touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _of(self, *kinds: str) -> list[Path]:
        names = [f"{self.stem}{self.mark}.{_SUFFIXES[kind]}" for kind in kinds]
        return [self.folder / name for name in names] if self.folder else []


def _came_from_a_camera(results: Path) -> bool:
    if not results.is_file():
        return False
    with results.open("rb") as file:
        return b'"wall_time": ' in file.readline(4096)


@contextlib.contextmanager
def writer(
    paths: OutputPaths, source: TrackSource, options: dict[str, Any], screen: Screen
) -> Iterator[Callable[[int, Outcome], None]]:
    """Gives a function to call with each frame's number and outcome, in order."""
    files = paths.all()
    try:
        with contextlib.ExitStack() as stack:
            write: Callable[[str], object] = (lambda _: None) if paths.quiet else screen.write
            if files:
                write = stack.enter_context(files[0].open("w", buffering=1, encoding="utf-8")).write
            renderer = None
            if paths.render:
                from streamproc_tracking._render.video import VideoRenderer

                renderer = VideoRenderer(files[1], source.fps, options, fragmented=source.is_camera)
                stack.callback(renderer.close)

            def add(number: int, outcome: Outcome) -> None:
                frame, result = outcome.frame, outcome.result
                if result is not None and paths.format == "mot":
                    write(mot_lines(number, result))
                elif result is not None:
                    times = {name: round(frame[name], 6) for name in ("time", "wall_time") if name in frame}
                    write(json.dumps({"source": paths.stem, "frame": number} | times | result) + "\n")
                if renderer:
                    renderer.add(frame, result)

            yield add
    except OSError as error:
        if not files:
            raise
        raise SetupError(f"cannot write {error.filename or files[0]}: {error.strerror}") from None
