"""Measurements as lines of a table, each printed as soon as it is known."""

from streamproc._bench.load import Measurement
from streamproc._text import one_line

_COLUMNS = ("streams", "frames/s", "  p50 ms", "  p99 ms", "mean batch", "server us/frame", "client us/frame")
HEADER = "  ".join(_COLUMNS)


def line(measured: Measurement, verdict: str | None = None) -> str:
    batches = measured.mean_batch
    cells = (
        f"{measured.streams:,}",
        _number(measured.frames_per_second, 0 if measured.frames_per_second >= 100 else 1),
        _number(measured.p50_ms, 2),
        _number(measured.p99_ms, 2),
        _number(next(iter(batches.values())), 1) if len(batches) == 1 else "-",
        _number(measured.server_cpu_us, 0),
        _number(measured.client_cpu_us, 0),
    )
    notes = [verdict] if verdict else []
    if len(batches) > 1:
        notes.append("mean batch: " + ", ".join(f"{name} {size:.1f}" for name, size in batches.items()))
    counts = {"dropped": measured.dropped, "unanswered": measured.unanswered, "WRONG": measured.wrong}
    notes += [f"{count:,} {word}" for word, count in counts.items() if count]
    notes += [f"{count:,} {code} ({message!r})" for code, (count, message) in measured.errors.items()]
    if not measured.results and not measured.errors:
        notes.append("no result in the window: raise --seconds")
    figures = [cell.rjust(len(column)) for cell, column in zip(cells, _COLUMNS, strict=True)]
    return "  ".join([*figures, "; ".join(notes)]).rstrip()


def refused(streams: int, message: str) -> str:
    return f"{streams:{len(_COLUMNS[0])},}  overloaded: {one_line(message)}"


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"
