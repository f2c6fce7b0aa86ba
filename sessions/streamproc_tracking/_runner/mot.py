"""MOTChallenge text files: detections in, tracks out."""

import io
import math
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc.errors import SetupError

_COLUMNS = ("frame", "id", "left", "top", "width", "height", "score")
_USED = (0, 2, 3, 4, 5, 6)
_MAX_COLUMNS = 10
# Every frame up to the last is yielded, so a timestamp in the first column would run for years.
_MAX_FRAME = 100_000_000
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
# The format's column for each name that a header might use. It has none for right edges or centres.
_PLACES = {
    name: place
    for place, names in {
        0: "frame frame_id",
        2: "left bb_left",
        3: "top bb_top",
        4: "width bb_width w",
        5: "height bb_height h",
        6: "score conf confidence",
        -1: "x2 xmax right cx",
    }.items()
    for name in names.split()
}


def read_detections(path: str | os.PathLike[str]) -> Iterator[NDArray[np.float64]]:
    """One N x 6 array (x1, y1, x2, y2, score, class) for each frame, from frame 1 to the last one named.

    A row is `frame, id, left, top, width, height, score`, and up to three more columns that are ignored.
    The format has no class, so that is 0. The whole file is checked before this returns. Boxes are passed on
    as they are, so one that is NaN or inverted costs its own frame and no other.
    """
    rows = _read_rows(Path(path))
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    if (rows[:, 5] == -1).all():  # the format's mark for a value that is not given
        rows[:, 5] = 1
    detections = np.column_stack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5], rows[:, 5], np.zeros(len(rows))])
    return _by_frame(rows[:, 0].copy(), detections)


def mot_lines(frame_number: int, result: Mapping[str, Any]) -> str:
    """A result's tracks as lines of a MOTChallenge file. Frames count from 1."""
    lines = []
    for track in result["tracks"]:
        x1, y1, x2, y2 = track["box"]
        box = f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
        lines.append(f"{frame_number},{track['id']},{box},{track['score']:.3f},-1,-1,-1\n")
    return "".join(lines)


def _by_frame(frames: NDArray[np.float64], detections: NDArray[np.float64]) -> Iterator[NDArray[np.float64]]:
    start, frame = 0, 1.0
    while start < len(frames):
        end = int(frames.searchsorted(frame, side="right"))
        yield detections[start:end]
        start, frame = end, frame + 1


def _read_rows(path: Path) -> NDArray[np.float64]:
    """Frame, left, top, width, height and score of every row."""
    values = array("d")
    header: list[str] = []
    named = None
    for number, line in enumerate(io.StringIO(_text(path), newline=None), 1):
        fields = _split(line)
        if not fields or fields[0].startswith("#"):
            continue
        try:
            if not values and _is_heading(fields):
                named = _named_columns(header := fields)
            else:
                values.extend(_parse(_in_order(fields, named, header) if named else fields))
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: {error}") from None
    if header and not (values or named) and not len(_COLUMNS) <= len(header) <= _MAX_COLUMNS:
        raise SetupError(f"{path} has text but no rows of {', '.join(_COLUMNS)}")
    if not values:
        raise SetupError(f"{path} is empty: it has no detections")
    return np.array(values).reshape(-1, 6)


def _text(path: Path) -> str:
    import webencodings  # Imported late, so that `streamproc --help` needs no extra.

    try:
        # Only a header can hold more than ASCII, so it does no harm that other bytes are replaced.
        text: str = webencodings.decode(path.read_bytes(), "utf-8")[0]
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise SetupError(f"{path} is not a text file of detections")
    return text


def _split(line: str) -> list[str]:
    line = line.strip()
    separator = next((mark for mark in ";\t|," if mark in line), None)
    if separator == "," and line.count(",") < 6 <= len(line.split()) - 1 and ", " not in line:
        separator = None  # The commas are decimal marks.
    fields = [field.strip().strip("\"'") for field in line.split(separator)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_heading(fields: list[str]) -> bool:
    """Whether this is a title or a header. pandas numbers the columns that have no names."""
    if len(fields) >= len(_COLUMNS) and fields == [str(column) for column in range(len(fields))]:
        return True
    return not any(_NUMBER.fullmatch(field) for field in (fields[0], *fields[2:]))


def _named_columns(header: list[str]) -> dict[int, int] | None:
    """For each of the format's columns, where this file has it. None unless the header names them all."""
    places = {_PLACES.get(name.lower()): column for column, name in reversed(list(enumerate(header)))}
    if all(place in places for place in _USED):
        return {place: places[place] for place in _USED}
    if len(header) >= len(_COLUMNS):
        for column, name in enumerate(header):
            if _PLACES.get(name.lower(), column) != column:
                order = ", ".join(_COLUMNS)
                raise ValueError(f"the header has {name} as column {column + 1}; the columns must be {order}")
    return None


def _in_order(fields: list[str], named: dict[int, int], header: list[str]) -> list[str]:
    # In the format's own order, a header need not name the last columns.
    most = max(len(header), _MAX_COLUMNS * all(place == column for place, column in named.items()))
    if not max(named.values()) < len(fields) <= most:
        raise ValueError(f"found {len(fields)} columns, and the header has {len(header)}")
    return [fields[named[place]] if place in named else "" for place in range(len(_COLUMNS))]


def _parse(fields: list[str]) -> list[float]:
    if not len(_COLUMNS) <= len(fields) <= _MAX_COLUMNS:
        raise ValueError(f"found {len(fields)} columns, need 7 to 10 that start with {', '.join(_COLUMNS)}")
    numbers = "".join(fields)
    if "," in numbers and "." in numbers:
        raise ValueError("numbers have both commas and points; write them without thousands separators")
    row = []
    for column in _USED:
        try:
            row.append(float(fields[column].replace(",", ".")))
        except ValueError:
            raise ValueError(f"{_COLUMNS[column]} is {fields[column][:40]!r}, not a number") from None
    if not (math.isfinite(row[0]) and row[0].is_integer() and 1 <= row[0] <= _MAX_FRAME):
        raise ValueError(f"frame is {fields[0][:40]}, but frames are whole numbers from 1 to {_MAX_FRAME:,}")
    return row
