"""Where one source's results go."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from streamproc import SetupError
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
        """These paths, or the same with the time added if they would overwrite a camera's results."""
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
        line = file.readline(4096)
    return b'"wall_time": ' in line and b'"recorded": true' not in line


class ResultWriter:
    """Writes one source's results as text and, if asked, as a video."""

    def __init__(self, paths: OutputPaths, options: dict[str, Any], screen: Screen) -> None:
        self._paths, self._options = paths, options
        #: The files that are being written.
        self.files: list[Path] = []
        self._open_files = contextlib.ExitStack()
        self._write: Callable[[str], object] = (lambda _: None) if paths.quiet else screen.write
        self._renderer: Any = None
        self._is_open = False
        self._heading: dict[str, Any] = {"source": paths.stem}
        self._times: dict[str, float] = {}

    def open(self, source: TrackSource, say: Callable[[str], None]) -> None:
        """Does nothing while the files are open, so that a camera's sessions share them."""
        if source.start_time is not None:
            self._heading["recorded"] = True
        if self._is_open or not self._paths.folder:
            return
        with self._closed_on_failure():
            self.files = files = self._paths.claim(source.is_camera).all()
            if files != self._paths.all():
                say(f"keeping an earlier run's files, and writing {files[0]}")
            self._write = self._open_files.enter_context(files[0].open("w", 1, "utf-8")).write
            if self._paths.render:
                from streamproc_tracking._render.video import VideoRenderer

                self._renderer = VideoRenderer(
                    files[1], source.fps, self._options, fragmented=source.is_camera
                )
                self._open_files.callback(self._renderer.close)
        self._is_open = True

    def add(self, number: int, frame: dict[str, Any], result: dict[str, Any] | None) -> None:
        with self._closed_on_failure():
            if result is not None and self._paths.format == "mot":
                self._write(mot_lines(number, result))
            elif result is not None:
                self._times = {name: round(frame[name], 6) for name in ("time", "wall_time") if name in frame}
                self._write_line(number, result)
            if self._renderer:
                self._renderer.add(frame, result)

    def add_final(self, number: int, result: dict[str, Any]) -> None:
        """Add a result that has events and no picture, under the number and times of the frame before it."""
        if self._paths.format == "jsonl" and (self._is_open or not self._paths.folder):
            with self._closed_on_failure():
                self._write_line(number, result)

    def _write_line(self, number: int, result: dict[str, Any]) -> None:
        line = self._heading | {"frame": number} | self._times | result
        line.pop("places", None)  # These are the command's own input, and the same in every line.
        self._write(json.dumps(line) + "\n")

    def close(self) -> None:
        with self._closed_on_failure():
            self._open_files.close()

    @contextlib.contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SetupError) as error:
            self._is_open = False
            with contextlib.suppress(OSError, SetupError):
                self._open_files.close()
            if isinstance(error, SetupError) or not self._paths.folder:
                raise
            raise SetupError(f"cannot write {error.filename or self.files[0]}: {error.strerror}") from None
