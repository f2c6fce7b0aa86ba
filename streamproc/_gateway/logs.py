"""The server's log: its two formats, and the lines about clients."""

import json
import logging
import time
from datetime import UTC, datetime

from streamproc._protocol import wire
from streamproc._router.attachment import Farewell
from streamproc._router.record import StreamName
from streamproc._text import escaped, indented, one_line

logger = logging.getLogger("streamproc")

_REFUSALS_PER_MINUTE = 60


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(level.upper())


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _TextFormatter(logging.Formatter):
    """Only a record's first line starts in the first column, whatever text it quotes."""

    def format(self, record: logging.LogRecord) -> str:
        first, *rest = super().format(record).rstrip().split("\n")
        lines = [indented(line.removeprefix("    ")) for line in rest]
        return "\n".join([f"{_time(record)} {record.levelname} {escaped(first)}", *lines])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        names = {
            name: vars(record)[name] for name in ("stream", "uid", "seq", "worker") if name in vars(record)
        }
        head = {"time": _time(record), "level": record.levelname.lower()}
        return json.dumps(head | names | {"message": super().format(record)})


class _Refusals:
    """Anyone can cause these, so only so many are written."""

    def __init__(self) -> None:
        self._minute = -1.0
        self._count = 0

    def log(self, message: str, names: dict[str, str | None] | None = None) -> None:
        if (minute := time.monotonic() // 60) != self._minute:
            self._minute, self._count = minute, 0
        self._count += 1
        if self._count <= _REFUSALS_PER_MINUTE:
            logger.info("%s", message, extra=names)
        else:
            logger.debug("%s", message, extra=names)
        if self._count == _REFUSALS_PER_MINUTE:
            logger.info("more refusals in this minute are logged only with --log-level debug")


refusals = _Refusals()


class StreamLog:
    """The port's `Observer`: logs how each connection begins and ends."""

    def attached(self, name: StreamName, worker: str | None) -> None:
        _debug(name, worker, "is attached")

    def dismissed(self, name: StreamName, worker: str | None, last: Farewell, had_session: bool) -> None:
        if isinstance(last, wire.Closed):
            _debug(name, worker, "closed")
        elif isinstance(last, wire.Detached):
            _debug(name, worker, "was detached")
        elif had_session and (
            last.code in ("session_lost", "shutting_down") or (last.code == "idle" and last.retryable)
        ):
            # Aborts, sleep and shutdowns are routine, and a state lost to a fault has its own line.
            _debug(name, worker, f"ended: {one_line(last.message)[:300]}")
        else:
            refusals.log(
                *_line(name, worker, f"was cut off with {last.code}: {one_line(last.message)[:300]}")
            )

    def lost(self, name: StreamName, worker: str | None) -> None:
        _debug(name, worker, "lost its client")


def _debug(name: StreamName, worker: str | None, what: str) -> None:
    message, names = _line(name, worker, what)
    logger.debug("%s", message, extra=names)


def _line(name: StreamName, worker: str | None, what: str) -> tuple[str, dict[str, str | None]]:
    stream, where = name.id[:256], f" on worker {worker}" if worker else ""
    return f"stream {stream!r}{where} {what}", {"stream": stream, "worker": worker}
