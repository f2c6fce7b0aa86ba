"""Which store a server gets, from its settings."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from streamproc._engine.storage import SqliteStorage, Storage
from streamproc._engine.stores.signing import Signer
from streamproc._engine.stores.sqlite.folder import Folder, default_folder, folder_path
from streamproc._engine.stores.sqlite.table import IN_MEMORY, TEMPORARY, SqliteTable
from streamproc._extras import needs_extra
from streamproc.errors import SetupError


class StoreChoice(NamedTuple):
    #: Call on the event loop.
    open: Callable[[], Storage]
    #: Where sessions are kept, for the log.
    place: str


def choose_storage(
    port: int,
    state_dir: str | os.PathLike[str] | None,
    state_db: str | None,
    no_state: bool,
    secrets: str | None = None,
) -> StoreChoice:
    if state_dir is not None and state_db is not None:
        raise SetupError(
            "give a state folder or a state database, not both; copy-state moves sessions across"
        )
    if no_state and (state_dir is not None or state_db is not None):
        raise SetupError("--no-state keeps nothing on disk, so it goes with no state folder or database")
    if state_db is not None:
        return _database(state_db, secrets)
    if state_dir is not None:
        return _folder(folder_path(state_dir))
    if no_state:
        return _ephemeral(IN_MEMORY, "memory (--no-state)")
    # A port that is picked at random is no name by which the next server could find the sessions.
    return _folder(default_folder(port)) if port else _ephemeral(TEMPORARY, "a temporary file (--port 0)")


def _folder(path: Path) -> StoreChoice:
    return StoreChoice(lambda: SqliteStorage(Folder(path)), str(path.absolute()))


def _ephemeral(name: str, place: str) -> StoreChoice:
    return StoreChoice(lambda: SqliteStorage(SqliteTable(name)), f"{place}, and end with this server")


def _database(url: str, secrets: str | None) -> StoreChoice:
    with needs_extra("postgres"):
        from streamproc._engine.shared_storage import SharedStorage
        from streamproc._engine.stores.postgres.connection import parse_url
    parameters, signer = parse_url(url), Signer(secrets)
    name, host = parameters.get("dbname", "of its user"), parameters.get("host", "this machine")
    return StoreChoice(lambda: SharedStorage(parameters, signer), f"the Postgres database {name} on {host}")
