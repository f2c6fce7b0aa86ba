"""The format of the state folder: one SQLite file, and a lock."""

import contextlib
import logging
import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from streamproc._engine.stores.backend import LARGE_BYTES, Change, StoreError
from streamproc._router.record import Identity, Record
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

FORMAT_VERSION = 1
FILE_NAME = "sessions.sqlite"
_APPLICATION_ID = int.from_bytes(b"Strm")
#: Left free on the disk, since even a delete has to be written to SQLite's log.
_SPARE_BYTES = 2**19
#: Space that the log, and the file's free pages, may each keep for reuse.
_SLACK_BYTES = 4 * 2**20
#: A limit on a file's size, or a quota, shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_TOOBIG)

_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE runs (count INTEGER NOT NULL);
INSERT INTO runs VALUES (0);
-- header: msgpack [identity, position, skipped, outcomes]. checksum: CRC-32 of header and snapshot.
CREATE TABLE sessions (uid TEXT PRIMARY KEY, header BLOB NOT NULL, checksum INTEGER NOT NULL, snapshot BLOB);
CREATE TABLE pieces (uid TEXT, number INTEGER, data BLOB NOT NULL, PRIMARY KEY (uid, number));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# An upsert keeps the rowid, which is the order in which sessions were opened.
_SAVE = """
INSERT INTO sessions VALUES {} ON CONFLICT (uid) DO UPDATE
SET header = excluded.header, checksum = excluded.checksum, snapshot = excluded.snapshot
"""
#: Each statement hands the GIL back and forth with the gateway, so rows go many at a time.
_ROWS_PER_STATEMENT = 200

_decode_header = msgspec.msgpack.Decoder(tuple[Identity, int, int, list[bytes]]).decode


def _checksum(header: bytes, snapshot: list[bytes]) -> int:
    checksum = zlib.crc32(header)
    for piece in snapshot:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def folder_path(given: str | os.PathLike[str]) -> Path:
    # `Path("")` is the working directory, and an unset shell variable gives just that.
    if not os.fspath(given).strip():
        raise SetupError("the state folder's name is empty; give one, or leave the setting out")
    return Path(given)


class Folder:
    """A `Backend` for one server. `records` are the sessions that it held when it was opened."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.damaged = 0
        #: The size of each snapshot that is in pieces, by uid.
        self._in_pieces: dict[str, int] = {}
        with contextlib.ExitStack() as self._resources:
            try:
                self._lock(folder)
                self._open()
                self._tidy()
                ((run,),) = self._db.execute("UPDATE runs SET count = count + 1 RETURNING count")
                self.records = list(self._read(run))
            except (OSError, sqlite3.OperationalError) as error:
                full = " (the disk is full)" if folder.is_dir() and self._free_bytes() < _SPARE_BYTES else ""
                raise SetupError(f"cannot use the state folder {folder}: {error}{full}") from None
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
            raise SetupError(f"another server is using the state folder {folder}") from None

    def _open(self) -> None:
        # It holds the sessions' tokens.
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        # A cached statement would keep copies of the snapshots that it last wrote.
        db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False, cached_statements=0)
        self._db = db
        self._resources.callback(db.close)
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            db.executescript(_SCHEMA)
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise SetupError(f"{self.path} is not a streamproc state file, and was left as it is")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
            raise SetupError(
                f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}: upgrade it"
            )
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute(f"PRAGMA journal_size_limit = {_SLACK_BYTES}")
        # Some builds overwrite what is deleted, and then a delete needs as much room as the write did.
        db.execute("PRAGMA secure_delete = FAST")

    def _read(self, epoch: int) -> Iterator[Record]:
        for uid, header, checksum, inline in self._db.execute(
            "SELECT * FROM sessions ORDER BY rowid"
        ).fetchall():
            snapshot = [inline]
            if inline is None:
                rows = self._db.execute("SELECT data FROM pieces WHERE uid = ? ORDER BY number", [uid])
                snapshot = [piece for (piece,) in rows]
                self._in_pieces[uid] = sum(map(len, snapshot))
            if (
                all(isinstance(blob, bytes) for blob in (header, *snapshot))
                and _checksum(header, snapshot) == checksum
            ):
                yield Record(*_decode_header(header), snapshot, epoch)
            else:
                self.damaged += 1
                logger.error(
                    "the session %r in %s is damaged; it is skipped, and left in the file", uid, self.path
                )

    def write(self, changes: Sequence[Change]) -> set[str]:
        try:
            self._make_room(changes)
            self._commit(changes)
        except (sqlite3.Error, OSError) as error:
            self._tidy()
            full = getattr(error, "sqlite_errorcode", None) in _NO_ROOM
            raise self._failure(str(error), full) from None
        if any(change.record is None or change.uid in self._in_pieces for change in changes):
            self._tidy(only_if_sparse=True)
        return set()

    def _failure(self, cause: str, full: bool) -> StoreError:
        text = f"the server cannot write to its state folder: {cause}"
        return StoreError("full" if full else "other", text, str(self.path))

    def _make_room(self, changes: Sequence[Change]) -> None:
        """A change goes to the log, and later from there to the file, and the disk must hold both.

        A log that cannot be moved to the file cannot be emptied either, and would keep the disk full.
        """
        size, log = sum(change.size for change in changes), Path(f"{self.path}-wal")
        if self._free_bytes() >= 2 * size + _SPARE_BYTES + (log.stat().st_size if log.exists() else 0):
            return
        if deletes := [change for change in changes if change.record is None]:
            self._commit(deletes)
        self._tidy()
        replaced = sum(self._in_pieces.get(change.uid, 0) for change in changes)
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

    def _tidy(self, only_if_sparse: bool = False) -> None:
        """Give the disk back the file's free pages and the log, as far as that can be done now."""
        db = self._db
        with contextlib.suppress(sqlite3.Error):
            free, pages, page_bytes, can_shrink = db.execute(
                "SELECT * FROM pragma_freelist_count, pragma_page_count, pragma_page_size, pragma_auto_vacuum"
            ).fetchone()
            sparse = free * page_bytes > _SLACK_BYTES and 4 * free > pages
            if only_if_sparse and not sparse:
                return
            if can_shrink:
                self._shrink(free, page_bytes)
            elif sparse:  # the first release made this file
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        with contextlib.suppress(sqlite3.Error):
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _shrink(self, pages: int, page_bytes: int) -> None:
        """In steps, since each page that is moved needs room in the log first."""
        while pages > 0:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            pages -= (step := max(16, self._free_bytes() // page_bytes // 4))
            self._db.executescript(f"PRAGMA incremental_vacuum({step})")

    def _commit(self, changes: Sequence[Change]) -> None:
        db, rows, in_pieces = self._db, [], {}
        replaced = [change.uid for change in changes if change.uid in self._in_pieces]
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not changes:
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")  # always writes a page
            db.executemany("DELETE FROM pieces WHERE uid = ?", [[uid] for uid in replaced])
            db.executemany(
                "DELETE FROM sessions WHERE uid = ?", [[uid] for uid, _, record in changes if record is None]
            )
            for uid, _, record in changes:
                if record is None:
                    continue
                header, snapshot = msgspec.msgpack.encode(record[:4]), record.snapshot
                if large := (size := sum(map(len, snapshot))) > LARGE_BYTES:
                    in_pieces[uid] = size
                    db.executemany(
                        "INSERT INTO pieces VALUES (?, ?, ?)", [(uid, *p) for p in enumerate(snapshot)]
                    )
                rows.append((uid, header, _checksum(header, snapshot), None if large else b"".join(snapshot)))
            for start in range(0, len(rows), _ROWS_PER_STATEMENT):
                some = rows[start : start + _ROWS_PER_STATEMENT]
                db.execute(
                    _SAVE.format(",".join(["(?, ?, ?, ?)"] * len(some))), [v for row in some for v in row]
                )
        for uid in replaced:
            del self._in_pieces[uid]
        self._in_pieces |= in_pieces

    def close(self) -> None:
        self._resources.close()
