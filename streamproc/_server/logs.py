"""The server's log: its two formats, and the lines about clients."""

import json
import logging
import time
from datetime import UTC, datetime

from streamproc._protocol import wire
from streamproc._router.connection import Connection
from streamproc._router.session import Session
from streamproc._text import escaped, indented, one_line

logger = logging.getLogger("streamproc")

_REFUSALS_PER_MINUTE = 60


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(level.upper())


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _Text(logging.Formatter):
    """Only a record's first line starts in the first column, whatever text it quotes."""

    def format(self, record: logging.LogRecord) -> str:
        first, *rest = super().format(record).rstrip().split("\n")
        lines = [indented(line.removeprefix("    ")) for line in rest]
        return "\n".join([f"{_time(record)} {record.levelname} {escaped(first)}", *lines])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        names = {name: vars(record)[name] for name in ("stream", "worker") if name in vars(record)}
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


class LoggedConnection(Connection):
    """Logs how a connection begins and ends. Frames pass through nothing here."""

    #: The last worker that it was known to be on.
    _worker: str | None = None

    def _greet(self, session: Session) -> None:
        super()._greet(session)
        self._log("is attached")

    def fail(self, last: wire.Error | wire.Closed) -> None:
        if self._closed:
            return
        if isinstance(last, wire.Closed):
            self._log("closed")
        elif last.code in ("session_lost", "shutting_down") and self.session is not None:
            # Aborts and shutdowns are routine, and a state lost to a fault has its own line.
            self._log(f"ended: {one_line(last.message)[:300]}")
        else:
            refusals.log(*self._line(f"was cut off with {last.code}: {one_line(last.message)[:300]}"))
        super().fail(last)

    def lost(self, clean: bool) -> None:
        if self.session is not None:
            self._log("lost its client")
        super().lost(clean)

    def _log(self, what: str) -> None:
        message, names = self._line(what)
        logger.debug("%s", message, extra=names)

    def _line(self, what: str) -> tuple[str, dict[str, str | None]]:
        if self.session is not None and self.session.slot is not None:
            self._worker = self.session.slot.id
        stream, where = self.name.id[:256], f" on worker {self._worker}" if self._worker else ""
        return f"stream {stream!r}{where} {what}", {"stream": stream, "worker": self._worker}
