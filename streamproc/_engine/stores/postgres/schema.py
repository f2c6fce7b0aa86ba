"""The tables, and a record's form in them."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from streamproc._engine.stores.backend import StoreError
from streamproc._engine.stores.postgres.connection import PostgresConnection
from streamproc._engine.stores.signing import fingerprint
from streamproc._router.record import Identity, Record, Unsaved
from streamproc.errors import SetupError

VERSION = 2
#: Any number that other programs are unlikely to lock.
_SET_UP_LOCK = int.from_bytes(b"Strmproc")

_SCHEMA_1 = """
CREATE TABLE streamproc_schema (version integer NOT NULL);
INSERT INTO streamproc_schema VALUES (1);

CREATE TABLE streamproc_sessions (
    uid text PRIMARY KEY,
    -- msgpack [space, handler, id]. An ID can hold what text cannot.
    name bytea NOT NULL,
    handler text NOT NULL,
    stage text NOT NULL CHECK (stage IN ('reserved', 'saved', 'ended')),
    -- SHA-256 of each.
    token bytea NOT NULL,
    nonce bytea NOT NULL,
    owner text,
    -- When the owner last changed, and how long the session is kept without one.
    since timestamptz NOT NULL DEFAULT now(),
    grace float8,
    epoch bigint NOT NULL,
    -- Orders one epoch's writes: one that was given up for lost may still land after its retry.
    serial bigint NOT NULL DEFAULT 0,
    -- msgpack [identity, position, skipped, last, number of outcomes].
    head bytea NOT NULL,
    -- msgpack [outcome, ..., piece of the snapshot, ...]; or empty, and those are the pieces of `version`.
    body bytea NOT NULL,
    version bigint[] NOT NULL DEFAULT '{}',
    -- SHA-256 of the head and the body's parts, and an HMAC of that.
    digest bytea NOT NULL,
    signature bytea NOT NULL
) WITH (fillfactor = 50, autovacuum_vacuum_cost_delay = 0, toast.autovacuum_vacuum_cost_delay = 0);
ALTER TABLE streamproc_sessions ALTER body SET STORAGE EXTERNAL;
CREATE UNIQUE INDEX ON streamproc_sessions (name) WHERE stage <> 'ended';
CREATE INDEX ON streamproc_sessions (token);
CREATE INDEX ON streamproc_sessions (owner);

CREATE TABLE streamproc_pieces (
    uid text REFERENCES streamproc_sessions ON DELETE CASCADE,
    -- The epoch and the serial of their write.
    version bigint[],
    number integer,
    data bytea NOT NULL,
    PRIMARY KEY (uid, version, number)
);
ALTER TABLE streamproc_pieces ALTER data SET STORAGE EXTERNAL;

-- These two may be lost in a crash or a failover, and so cost no log and no flush.
CREATE UNLOGGED TABLE streamproc_gateways (
    id text PRIMARY KEY,
    seen timestamptz NOT NULL,
    summary bytea NOT NULL
);
CREATE UNLOGGED TABLE streamproc_mail (
    number bigint GENERATED ALWAYS AS IDENTITY,
    recipient text NOT NULL,
    sender text NOT NULL,
    sent timestamptz NOT NULL DEFAULT now(),
    body bytea NOT NULL
) WITH (autovacuum_vacuum_cost_delay = 0, toast.autovacuum_vacuum_cost_delay = 0);
ALTER TABLE streamproc_mail ALTER body SET STORAGE EXTERNAL;
CREATE INDEX ON streamproc_mail (recipient);
"""
# It adds only a table and columns that may be null, so gateways of schema 1 can run on until each restarts.
_SCHEMA_2 = """
ALTER TABLE streamproc_sessions
    -- The epoch in which it is asleep, so that a gateway which takes it without knowing this clears the mark.
    ADD asleep bigint,
    -- msgpack, of `Unsaved`.
    ADD unsaved bytea,
    -- For the list of streams and the store's size. The IDs are UTF-8.
    ADD space text COLLATE "C", ADD id bytea, ADD folded_id bytea, ADD live boolean, ADD bytes bigint;
-- A gateway of schema 1 saved its sessions before it released them.
UPDATE streamproc_sessions SET asleep = epoch, grace = NULL WHERE owner IS NULL AND stage = 'saved';
-- The parts that a session's snapshot lists, if it is a `manifest`, and any of a write that was cut short.
CREATE TABLE streamproc_parts (
    uid text REFERENCES streamproc_sessions ON DELETE CASCADE,
    digest bytea,
    data bytea NOT NULL,
    PRIMARY KEY (uid, digest)
) WITH (autovacuum_vacuum_cost_delay = 0, toast.autovacuum_vacuum_cost_delay = 0);
ALTER TABLE streamproc_parts ALTER data SET STORAGE EXTERNAL;
UPDATE streamproc_schema SET version = 2;
"""
_UNLISTED = """
SELECT uid, head, length(body) + (
    SELECT coalesce(sum(length(data)), 0) FROM streamproc_pieces WHERE uid = s.uid AND version = s.version
) FROM streamproc_sessions s WHERE id IS NULL AND stage = 'saved'
"""
_LIST = """
UPDATE streamproc_sessions SET (space, id, folded_id, live, bytes) =
    (%(space)s, %(id)s, %(folded_id)s, %(live)s, %(bytes)s) WHERE uid = %(uid)s AND id IS NULL
"""

decode_unsaved = msgspec.msgpack.Decoder(Unsaved).decode
_decode_head = msgspec.msgpack.Decoder(tuple[Identity, int, int, bytes, int]).decode
decode_body = msgspec.msgpack.Decoder(list[bytes]).decode


def set_up(connection: PostgresConnection) -> None:
    try:
        if (version := _version(connection)) == VERSION:
            _list_rows_of_schema_1(connection)
    except StoreError as error:
        raise SetupError(f"cannot use the state database: {error.detail}") from None
    if version != VERSION:
        connection.close()
        raise SetupError(
            f"the state database has schema {version}, and this release reads {VERSION}: upgrade it"
        )


def _version(connection: PostgresConnection) -> int:
    """Makes or migrates the tables. Gateways that start at once take turns."""
    with connection.transaction():
        connection.run("SET LOCAL lock_timeout = '60s'")
        connection.run("SELECT pg_advisory_xact_lock(%s)", [_SET_UP_LOCK])
        # Unlike a look-up by name, a query of the catalogue sees what the last holder of the lock made.
        if not connection.run(
            "SELECT 1 FROM pg_class WHERE relname = 'streamproc_schema' AND pg_table_is_visible(oid)"
        ):
            connection.run(_SCHEMA_1)
        ((version,),) = connection.run("SELECT max(version) FROM streamproc_schema")
        if version == 1:
            connection.run(_SCHEMA_2)
    return VERSION if version == 1 else int(version or 0)


def _list_rows_of_schema_1(connection: PostgresConnection) -> None:
    """At every start, because the gateways that were still to be upgraded have written more of them."""
    for uid, head, size in connection.run(_UNLISTED):
        with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
            connection.run(_LIST, listed_columns(_decode_head(head)[0], len(head) + size) | {"uid": uid})


def listed_columns(identity: Identity, size: int) -> dict[str, Any]:
    space, _, id = identity.name
    return {
        "space": space,
        "id": id.encode(),
        "folded_id": id.casefold().encode(),
        "live": identity.live,
        "bytes": size,
    }


class Packed(NamedTuple):
    head: bytes
    parts: Sequence[bytes]

    @classmethod
    def of(cls, record: Record) -> "Packed":
        head = (record.identity, record.position, record.skipped, record.last, len(record.outcomes))
        return cls(msgspec.msgpack.encode(head), [*record.outcomes, *record.snapshot])

    def digest(self) -> bytes:
        return fingerprint([self.head, *self.parts])

    def record(self, epoch: int) -> Record:
        identity, position, skipped, last, outcomes = _decode_head(self.head)
        parts = list(self.parts)
        return Record(identity, position, skipped, parts[:outcomes], parts[outcomes:], epoch, last)
