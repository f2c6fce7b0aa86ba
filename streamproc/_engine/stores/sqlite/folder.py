"""The state folder on its disk: where it is by default, its lock, and the room that it needs."""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from streamproc._engine.stores.backend import Change
from streamproc._engine.stores.sqlite.table import SLACK_BYTES, SqliteTable
from streamproc._router.record import Record
from streamproc.errors import SetupError

FILE_NAME = "sessions.sqlite"
#: Left free on the disk, since even a delete has to be written to SQLite's log.
_SPARE_BYTES = 2**19
_OTHER_CHOICES = "choose another with --state-dir, or keep nothing on disk with --no-state"


def folder_path(given: str | os.PathLike[str]) -> Path:
    # `Path("")` is the working directory, and an unset shell variable gives just that.
    if not os.fspath(given).strip():
        raise SetupError("the state folder's name is empty; give one, or leave the setting out")
    return Path(given)


def default_folder(port: int) -> Path:
    """systemd's folder for the service, or else one for this port in the user's own state folder."""
    if given := os.environ.get("STATE_DIRECTORY", "").partition(":")[0]:
        return Path(given)
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home) and not os.path.isabs(home := os.path.expanduser("~/.local/state")):
        raise SetupError(f"this user has no home for the state folder; {_OTHER_CHOICES}")
    return Path(home, "streamproc", str(port))


class Folder(SqliteTable):
    """The table in a file that outlasts the server, and that one server uses at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._log = Path(f"{self.path}-wal")
        with contextlib.ExitStack() as self._resources:
            try:
                self._lock(folder)
                # It holds the sessions' tokens.
                os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
                super().__init__(str(self.path), was_closed=not self._log.exists())
            except (OSError, sqlite3.OperationalError) as error:
                full = os.path.isdir(folder) and self._free_bytes() < _SPARE_BYTES
                cause = f"{error}{' (the disk is full)' if full else ''}"
                raise SetupError(f"cannot use the state folder {folder}: {cause}; {_OTHER_CHOICES}") from None
            except sqlite3.DatabaseError as error:
                raise SetupError(
                    f"{self.path} is damaged ({error}) and was left as it is; "
                    "move it away to start without its sessions"
                ) from None
            self._resources = self._resources.pop_all()

    def _lock(self, folder: Path) -> None:
        import fcntl

        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = self._resources.enter_context((folder / "lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another server is using the state folder {folder}; {_OTHER_CHOICES}") from None

    def _configure(self) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute(f"PRAGMA journal_size_limit = {SLACK_BYTES}")

    def _make_room(self, changes: Sequence[Change]) -> None:
        """A change goes to the log, and later from there to the file, and the disk must hold both.

        A log that cannot be moved to the file cannot be emptied either, and would keep the disk full.
        """
        size, log = sum(change.size for change in changes), self._log
        if self._free_bytes() >= 2 * size + _SPARE_BYTES + (log.stat().st_size if log.exists() else 0):
            return
        if deletes := [change for change in changes if change.to is None]:
            self._commit(deletes)
        self._tidy()
        replaced = sum(self._replaced_bytes(uid, to) for uid, _, to in changes if isinstance(to, Record))
        needed = size + max(0, size - replaced) + _SPARE_BYTES
        if (size or not changes) and (free := self._free_bytes()) < needed:
            raise self._failure(f"the disk has {free} bytes free, and {needed} are needed", full=True)

    def _free_bytes(self) -> int:
        """A limit on a file's size counts as a disk of that size."""
        import resource

        free, (limit, _) = shutil.disk_usage(self.path.parent).free, resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit == resource.RLIM_INFINITY:
            return free
        used = sum(file.stat().st_size for file in self.path.parent.glob(f"{FILE_NAME}*"))
        return max(0, min(free, limit - used))

    def close(self) -> None:
        super().close()
        self._resources.close()
