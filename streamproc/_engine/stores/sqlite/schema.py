"""The format of the state file, and its migration from earlier ones."""

import contextlib
import sqlite3
import zlib
from collections.abc import Sequence

import msgspec

from streamproc._router.record import Identity, Record, Unsaved
from streamproc.errors import SetupError

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"Strm")

_FORMAT_1 = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE runs (count INTEGER NOT NULL);
INSERT INTO runs VALUES (0);
-- header: msgpack [identity, position, skipped, outcomes]. checksum: CRC-32 of header and snapshot.
CREATE TABLE sessions (uid TEXT PRIMARY KEY, header BLOB NOT NULL, checksum INTEGER NOT NULL, snapshot BLOB);
CREATE TABLE pieces (uid TEXT, number INTEGER, data BLOB NOT NULL, PRIMARY KEY (uid, number));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
_COUNT = """
INSERT INTO usage
VALUES ({row}.space, {row}.handler, {sign}{row}.bytes, {sign}({row}.asleep OR NOT {row}.held))
ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes, asleep = asleep + excluded.asleep;
"""
_ADD, _SUBTRACT = _COUNT.format(row="new", sign="+"), _COUNT.format(row="old", sign="-")
#: `streams` serves to find, list, count and expire sessions without reading their snapshots.
_FORMAT_2 = f"""
BEGIN;
CREATE TABLE streams (
    uid TEXT PRIMARY KEY, handler TEXT, id TEXT, space TEXT, folded_id TEXT, live INTEGER, bytes INTEGER,
    -- held: a server has it in memory. since: when it was last written or released, in Unix time.
    asleep INTEGER, held INTEGER, since REAL,
    -- msgpack, of `Unsaved`.
    unsaved BLOB
) WITHOUT ROWID;
CREATE UNIQUE INDEX streams_by_name ON streams (handler, id, space);
CREATE INDEX streams_by_age ON streams (handler, since);
CREATE TRIGGER one_session_per_name BEFORE INSERT ON streams BEGIN
    DELETE FROM streams WHERE (handler, id, space) = (new.handler, new.id, new.space) AND uid <> new.uid;
END;
CREATE TABLE usage (space TEXT, handler TEXT, bytes INTEGER, asleep INTEGER, PRIMARY KEY (space, handler));
CREATE TRIGGER count_insert AFTER INSERT ON streams BEGIN {_ADD} END;
CREATE TRIGGER count_update AFTER UPDATE ON streams BEGIN {_SUBTRACT} {_ADD} END;
CREATE TRIGGER count_delete AFTER DELETE ON streams BEGIN {_SUBTRACT} END;
-- The parts that a session's snapshot lists, if it is a `manifest`.
CREATE TABLE parts (uid TEXT, digest BLOB, data BLOB NOT NULL, PRIMARY KEY (uid, digest));
PRAGMA user_version = 2;
"""

decode_header = msgspec.msgpack.Decoder(tuple[Identity, int, int, list[bytes]]).decode
decode_unsaved = msgspec.msgpack.Decoder(Unsaved).decode
#: What damaged bytes make those two raise.
DAMAGE = (msgspec.MsgspecError, TypeError, UnicodeError)


def encode_header(record: Record) -> bytes:
    return msgspec.msgpack.encode(record[:4])


def checksum(header: bytes, snapshot: Sequence[bytes]) -> int:
    total = zlib.crc32(header)
    for piece in snapshot:
        total = zlib.crc32(piece, total)
    return total


def stream_row(
    identity: Identity, size: int, asleep: bool, unsaved: Unsaved, now: float
) -> tuple[object, ...]:
    space, handler, id = identity.name
    encoded = msgspec.msgpack.encode(unsaved)
    return identity.uid, handler, id, space, id.casefold(), identity.live, size, asleep, True, now, encoded


def set_up(db: sqlite3.Connection, name: str, was_closed: bool) -> None:
    """Make or migrate the tables. `was_closed` says that the last server to use the file stopped in order."""
    if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        db.executescript(_FORMAT_1)
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise SetupError(f"{name} is not a streamproc state file, and was left as it is")
    if not 1 <= (version := db.execute("PRAGMA user_version").fetchone()[0]) <= FORMAT_VERSION:
        raise SetupError(f"{name} has format {version}, and this release reads {FORMAT_VERSION}: upgrade it")
    # Snapshots have checksums, and are checked as they are read.
    check = "PRAGMA quick_check(1)" if version == 1 else "PRAGMA quick_check(streams)"
    if (verdict := db.execute(check).fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))
    if version == 1:
        _migrate_to_2(db, was_closed)


def _migrate_to_2(db: sqlite3.Connection, was_closed: bool) -> None:
    """A server of format 1 saved every session as it stopped. Of two with one name, the later counts."""
    with db:
        db.executescript(_FORMAT_2)
        for header, size in db.execute(
            """SELECT header, length(header) + coalesce(
                length(snapshot), (SELECT sum(length(data)) FROM pieces WHERE uid = sessions.uid), 0
            ) FROM sessions ORDER BY rowid"""
        ):
            with contextlib.suppress(*DAMAGE):
                row = stream_row(decode_header(header)[0], size, was_closed, Unsaved(), 0)
                db.execute(f"INSERT INTO streams VALUES ({', '.join('?' * len(row))})", row)
