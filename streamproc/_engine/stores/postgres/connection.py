"""A connection to Postgres that reconnects by itself, and keeps the password out of its errors."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from streamproc._engine.stores.backend import Reason, StoreError
from streamproc.errors import SetupError

#: The URL can override these. They make a network that has gone silent show within seconds.
_DEFAULTS = {
    "application_name": "streamproc",
    "connect_timeout": "3",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}
#: A stronger `synchronous_commit` than `off` is the operator's choice, and is left alone.
_SETTINGS = """
SELECT set_config('lock_timeout', '5s', false), set_config('jit', 'off', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('idle_in_transaction_session_timeout', '30s', false),
    set_config('tcp_keepalives_idle', '5', false), set_config('tcp_user_timeout', '10s', false),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""
_PHRASES: dict[Reason, str] = {
    "unreachable": "cannot be reached",
    "login": "refuses its password or its user",
    "slow": "is slow to answer",
    "full": "is full",
    "read_only": "is read-only",
    "other": "refuses a request",
}
#: By the start of the SQLSTATE.
_REASONS: dict[str, Reason] = {
    "08": "unreachable",
    "57P": "unreachable",
    "28": "login",
    "55P03": "slow",
    "57014": "slow",
    "53100": "full",
    "54000": "full",
    "25006": "read_only",
}

Parameters = Mapping[str, Any] | Sequence[Any] | None


def failure(reason: Reason, detail: str = "") -> StoreError:
    return StoreError(reason, f"the server's state database {_PHRASES[reason]}", detail)


def parse_url(url: str) -> dict[str, Any]:
    # No message quotes the URL or the library's complaint, since either may hold the password.
    wrong = SetupError(
        "the state database's URL must look like postgresql://user:password@host/name, "
        "with any of @ / : ? % in the password written as %40 and so on"
    )
    if not url.startswith(("postgresql://", "postgres://")):
        raise wrong
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise wrong from None
    # An unescaped password spills into these, which errors do name.
    places = "".join(str(given.get(name, "")) for name in ("host", "port", "dbname"))
    if "@" in places or (not str(given.get("port", "")).replace(",", "").isdigit() and given.get("port")):
        raise wrong
    # Left to itself, psycopg returns bytes for the text of a database that was made under the C locale.
    return _DEFAULTS | given | {"client_encoding": "UTF8"}


class PostgresConnection:
    """Only one thread may use it, but any other may read `waiting_on` and call `cut`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        #: A new object for each statement while it runs, and otherwise None.
        self.waiting_on: object | None = None
        self._parameters = parameters
        self._open: psycopg.Connection[Any] | None = None

    def run(self, statement: str, parameters: Parameters = None) -> list[Any]:
        """Outside `transaction`, each statement commits by itself, and must be safe to make twice.

        So a gateway that freezes never holds a lock that its successor needs.
        """
        may_be_stale = self._open is not None and not self._open.pgconn.transaction_status
        try:
            return self._run(statement, parameters)
        except StoreError as error:
            if not may_be_stale or error.reason != "unreachable":
                raise
        return self._run(statement, parameters)

    def _run(self, statement: str, parameters: Parameters) -> list[Any]:
        with self._translated():
            cursor = self.connected().execute(statement, parameters, binary=parameters is not None)
            return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.run("BEGIN")
        try:
            yield
            self.run("COMMIT")
        except BaseException:
            self.close()
            raise

    def listen(self, channel: str, seconds: float) -> bool:
        """Whether a notification came within this time."""
        if self._open is None:
            self.run(f'LISTEN "{channel}"')
        with self._translated():
            return bool(list(self.connected().notifies(timeout=seconds, stop_after=1)))

    def connected(self) -> psycopg.Connection[Any]:
        if self._open is None:
            self._open = psycopg.connect(autocommit=True, **self._parameters)
            self._open.execute(_SETTINGS)
        return self._open

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        self.waiting_on = object()
        try:
            yield
        except psycopg.Error as error:
            # Whatever went wrong, the next connection may reach a server that has taken this one's place.
            self.close()
            raise self._explain(error) from None
        finally:
            self.waiting_on = None

    def _explain(self, error: psycopg.Error) -> StoreError:
        # The rest of a server's message can quote a row, with its token.
        detail = error.diag.message_primary or str(error).partition("\n")[0]
        if password := self._parameters.get("password"):
            detail = detail.replace(password, "***")
        if error.sqlstate:
            found = (reason for start, reason in _REASONS.items() if error.sqlstate.startswith(start))
            return failure(next(found, "other"), detail)
        # A failure to connect has no SQLSTATE.
        refused = any(words in detail for words in ("authentication", "password", "pg_hba", "role "))
        return failure("login" if refused else "unreachable", detail)

    def cut(self) -> None:
        """Make the statement that is running fail."""
        if (connection := self._open) is not None:
            with (
                contextlib.suppress(psycopg.Error, OSError),
                socket.socket(fileno=os.dup(connection.fileno())) as twin,
            ):
                twin.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        connection, self._open = self._open, None
        if connection is not None:
            connection.close()
