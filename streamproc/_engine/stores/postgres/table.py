"""The `SessionTable`, in Postgres."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from streamproc._engine.stores.backend import (
    LARGE_BYTES,
    RETURN_SECONDS,
    Change,
    NoOwner,
    SleeperQuery,
    SleepingSession,
    Wake,
)
from streamproc._engine.stores.postgres import statements as sql
from streamproc._engine.stores.postgres.connection import PostgresConnection
from streamproc._engine.stores.postgres.schema import Packed, decode_body, decode_unsaved, listed_columns
from streamproc._engine.stores.signing import Signer
from streamproc._engine.stores.table import (
    FIRST_EPOCH,
    LEASE_SECONDS,
    Gateway,
    NotTaken,
    Query,
    SessionRow,
    digest,
    stage_of,
)
from streamproc._protocol import manifest
from streamproc._router.record import Identity, Record, StoreUsage, StreamName, Unsaved
from streamproc.errors import SetupError

#: Python copies a statement's data while it holds the GIL.
_STATEMENT_BYTES = 4 * 2**20
_PARTS_PER_READ = 128
T = TypeVar("T")
#: The columns that a save sets. In a delete they are empty.
_DELETED = dict.fromkeys(
    ("token", "nonce", "head", "body", "digest", "signature", "unsaved", "id", "folded_id"), b""
) | {"stage": "deleted", "asleep": None, "grace": None, "space": "", "live": False, "bytes": 0}

_encode = msgspec.msgpack.encode


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}


def _keys(identity: Identity) -> dict[str, Any]:
    """The columns by which a session is found."""
    return {
        "uid": identity.uid,
        "name": _encode(identity.name),
        "handler": identity.name.handler,
        "token": digest(identity.token),
        "nonce": digest(identity.nonce),
    }


def _in_statements(items: Sequence[T], size_of: Callable[[T], int]) -> Iterator[Sequence[T]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += size_of(item)
        if size >= _STATEMENT_BYTES or end == len(items):
            yield items[start:end]
            start, size = end, 0


class PostgresTable:
    def __init__(self, connection: PostgresConnection, signer: Signer, gateway: str) -> None:
        self.connection = connection
        self._run, self._signer, self._gateway = connection.run, signer, gateway
        self._as_owner = {"owner": gateway}
        self._serials = itertools.count(1)

    # Reading

    def find(self, queries: Sequence[Query]) -> list[SessionRow | None]:
        keys = [(_encode(name), None if token is None else digest(token)) for name, token in queries]
        found: dict[tuple[bytes, bytes | None], SessionRow] = {}
        if names := [name for name, token in keys if token is None]:
            for name, *columns in self._run(sql.FIND_BY_NAME, [names]):
                found[name, None] = self._row(columns)
        if tokens := [token for _, token in keys if token is not None]:
            for name, *columns in self._run(sql.FIND_BY_TOKEN, [tokens]):
                row = self._row(columns)
                found[name, row.token] = row
        return [found.get(key) for key in keys]

    def _row(self, columns: list[Any]) -> SessionRow:
        uid, epoch, stage, token, nonce, owner, silence, signed, signature, unsaved = columns
        trusted = stage == "reserved" or self._signer.accepts(f"session {uid}", signed, signature)
        code = None
        with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
            code = decode_unsaved(unsaved or b"").code
        return SessionRow(uid, epoch, stage, token, nonce, owner, silence, trusted, code)

    def identities(self, uids: Sequence[str]) -> list[Identity | None]:
        found = {}
        for uid, head in self._run(sql.HEADS, [list(uids)]):
            try:
                found[uid] = Packed(head, []).record(0).identity
            except (msgspec.MsgspecError, UnicodeError):
                continue
        return [found.get(uid) for uid in uids]

    def read(self, uid: str) -> Record | None:
        stored = self._stored([uid])
        return next((self._verified(uid, epoch, rows) for (_, epoch), rows in stored.items()), None)

    def read_parts(self, uid: str, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        parts: dict[bytes, bytes] = {}
        for start in range(0, len(digests), _PARTS_PER_READ):
            parts.update(self._run(sql.READ_PARTS, [uid, list(digests[start : start + _PARTS_PER_READ])]))
        return manifest.verified(parts)

    def _stored(self, uids: list[str]) -> dict[tuple[str, int], list[list[Any]]]:
        """By uid and epoch: a session's own row, and those of its pieces."""
        stored = defaultdict(list)
        for uid, epoch, *columns in self._run(sql.READ, {"uid": uids}) if uids else []:
            stored[uid, epoch].append(columns)
        return stored

    def usage(self) -> StoreUsage:
        usage = StoreUsage(Counter(), Counter())
        for space, handler, size, asleep in self._run(sql.USAGE, {"lease": LEASE_SECONDS}):
            usage.bytes[space, handler] += size
            usage.asleep_by_handler[handler] += asleep
        return usage

    def sleepers(self, query: SleeperQuery) -> tuple[list[SleepingSession], int]:
        handler, id, space = query.after
        if "\0" in query.handler + handler + space:  # no name has one, and Postgres refuses it in text
            return [], 0
        terms = query._asdict() | {"search": query.search.encode(), "lease": LEASE_SECONDS}
        terms |= {"after_handler": handler, "after_id": id.encode(), "after_space": space}
        ((total,),) = self._run(sql.COUNT_SLEEPERS, terms)
        rows = self._run(sql.SLEEPERS, terms)
        return [
            SleepingSession(StreamName(space, handler, id.decode()), *rest)
            for space, handler, id, *rest in rows
        ], total

    def owned(self) -> dict[str, int]:
        return dict(self._run(sql.OWNED, [self._gateway]))

    def epochs(self, uids: Sequence[str]) -> dict[str, int]:
        return dict(self._run(sql.EPOCHS, [list(uids)]))

    # Changes of owner

    def reserve(self, identities: Sequence[Identity]) -> list[bool]:
        rows = [_keys(each) | {"head": Packed.of(Record(each, 0, 0, [], [])).head} for each in identities]
        made = {
            uid for (uid,) in self._run(sql.RESERVE, _columns(rows) | self._as_owner | {"epoch": FIRST_EPOCH})
        }
        return [identity.uid in made for identity in identities]

    def take(self, rows: Sequence[SessionRow]) -> list[Record | NotTaken]:
        taken = set(self._run(sql.TAKE, _columns([row._asdict() for row in rows]) | self._as_owner))
        stored = self._stored([uid for uid, *_ in taken])
        # Two claims may name one row, and only the first gets it.
        return [
            self._as_found(row, self._verified(row.uid, row.epoch + 1, stored.pop((row.uid, row.epoch + 1))))
            if (row.uid, row.epoch, row.stage, row.token) in taken and (row.uid, row.epoch + 1) in stored
            else NotTaken.CHANGED
            for row in rows
        ]

    def _as_found(self, row: SessionRow, record: Record | None) -> Record | NotTaken:
        """The columns by which it was found are not signed, so they have to agree with what is."""
        agrees = record is not None and (digest(record.identity.token), stage_of(record)) == (
            row.token,
            row.stage,
        )
        return record if record is not None and agrees else NotTaken.FORGED

    def _verified(self, uid: str, epoch: int, stored: list[list[Any]]) -> Record | None:
        (_, head, body, signature, asleep, unsaved), *pieces = sorted(stored, key=lambda columns: columns[0])
        try:
            packed = Packed(head, decode_body(body) if body else [data for _, _, data, *_ in pieces])
            unsaved = decode_unsaved(unsaved) if unsaved else Unsaved()
        except msgspec.MsgspecError:
            return None
        signed, purpose = packed.digest(), f"session {uid}"
        if not self._signer.accepts(purpose, signed, signature):
            return None
        # An idle session is not written again, and would outlast the secret that is being retired.
        if (current := self._signer.sign(purpose, signed)) != signature:
            self._run(sql.SIGN_AGAIN, [current, uid, signed])
        return packed.record(epoch)._replace(asleep=bool(asleep), unsaved=unsaved)

    def drop(self, rows: Sequence[SessionRow]) -> list[bool]:
        dropped = {uid for (uid,) in self._run(sql.DROP, _columns([row._asdict() for row in rows]))}
        return [row.uid in dropped for row in rows]

    def release(self, epochs: Mapping[str, int]) -> None:
        if epochs:
            self._run(sql.RELEASE, {"uid": list(epochs), "epoch": list(epochs.values())})

    def expire(self, keep_seconds: Mapping[str, float], watched_seconds: float) -> list[StreamName]:
        terms: dict[str, Any] = {
            "handlers": list(keep_seconds),
            "keep": list(map(float, keep_seconds.values())),
        }
        terms |= {"watched": float(watched_seconds), "lease": LEASE_SECONDS, "return": RETURN_SECONDS}
        names: list[bytes] = []
        while some := self._run(sql.EXPIRE, terms | self._as_owner):
            names += [name for (name,) in some]
        return [msgspec.msgpack.decode(name, type=StreamName) for name in names]

    # Writing

    def write(self, changes: Sequence[Change]) -> set[str]:
        if not changes:
            self._run(sql.PROBE)
        refused = {uid for uid, _, to in changes if isinstance(to, Record | Wake)}
        saves_and_deletes = [each for each in changes if not isinstance(each.to, Wake | NoOwner)]
        for some in _in_statements(saves_and_deletes, lambda change: change.size):
            serial = next(self._serials)
            terms = self._write_parts(some, serial) | {"serial": serial}
            rows = [{"uid": each.uid, "epoch": each.epoch} | self._values(each, serial) for each in some]
            refused -= {uid for (uid,) in self._run(sql.WRITE, _columns(rows) | terms)}
        if rows := [
            {"uid": uid, "epoch": epoch, "unsaved": _encode(to.unsaved)}
            for uid, epoch, to in changes
            if isinstance(to, Wake)
        ]:
            refused -= {
                uid for (uid,) in self._run(sql.WAKE, _columns(rows) | {"serial": next(self._serials)})
            }
        self.release({uid: epoch for uid, epoch, to in changes if isinstance(to, NoOwner)})
        return refused

    def _write_parts(self, changes: Sequence[Change], serial: int) -> dict[str, Any]:
        """They count only once a row lists them. Returns which parts the rows' write is to keep."""
        records = [(uid, epoch, to) for uid, epoch, to in changes if isinstance(to, Record)]
        new: list[dict[str, Any]] = [
            {"uid": uid, "epoch": epoch, "digest": name, "data": data}
            for uid, epoch, record in records
            for name, data in record.parts.items()
        ]
        for some in _in_statements(new, lambda row: len(row["data"])):
            self._run(sql.WRITE_PARTS, _columns(some) | {"serial": serial})
        listed = [(uid, name) for uid, _, record in records for name in manifest.sizes(record.snapshot)]
        return {"listed_uid": [uid for uid, _ in listed], "listed_digest": [name for _, name in listed]}

    def _values(self, change: Change, serial: int) -> dict[str, Any]:
        uid, epoch, record = change
        if not isinstance(record, Record):
            return _DELETED
        packed, identity = Packed.of(record), record.identity
        if large := (size := sum(map(len, packed.parts))) > LARGE_BYTES:
            self._write_pieces({"uid": uid, "epoch": epoch, "serial": serial}, packed.parts)
        signed = packed.digest()
        size += len(packed.head) + sum(manifest.sizes(record.snapshot).values())
        return listed_columns(identity, size) | {
            "stage": stage_of(record),
            "token": digest(identity.token),
            "nonce": digest(identity.nonce),
            "head": packed.head,
            "body": b"" if large else _encode(packed.parts),
            "digest": signed,
            "signature": self._signer.sign(f"session {uid}", signed),
            "asleep": epoch if record.asleep else None,
            "unsaved": _encode(record.unsaved),
            "grace": None if record.keep_seconds is None else float(record.keep_seconds),
        }

    def _write_pieces(self, version: dict[str, Any], parts: Sequence[bytes]) -> None:
        """Write a large record's pieces, which count only once its row names their version."""
        if not self._run(sql.BEGIN_PIECES, version):
            return  # the row's own write will be refused too
        for number, data in enumerate(parts):
            self._run(sql.PIECE, version | {"number": number, "data": data})

    def copy_in(self, records: Iterable[Record]) -> int:
        """All or none, with no owner. Returns how many were not there already."""
        copied = 0
        with self.connection.transaction():
            for record in (each for each in records if not self.epochs([each.identity.uid])):
                copied += 1
                if not self._run(sql.COPY, _keys(record.identity) | {"epoch": record.epoch}):
                    name = record.identity.name
                    raise SetupError(
                        f"the database has another session of {name.handler!r} for the stream {name.id!r}; "
                        "nothing was copied"
                    )
                self.write([Change(record.identity.uid, record.epoch, record)])
        return copied

    # The other gateways

    def beat(self, summary: dict[str, Any]) -> list[Gateway]:
        sealed = self._signer.seal(f"gateway {self._gateway}", _encode(summary))
        gateways = []
        for id, silence, said in self._run(sql.BEAT, {"id": self._gateway, "summary": sealed}):
            data = self._signer.unseal(f"gateway {id}", said)
            gateways.append(Gateway(id, silence, None if data is None else msgspec.msgpack.decode(data)))
        return gateways

    def exchange(self, mail: Mapping[str, bytes]) -> list[tuple[str, bytes]]:
        own = self._gateway
        if mail:
            bodies = [self._signer.seal(f"mail {own} {to}", body) for to, body in mail.items()]
            self._run(sql.SEND, [own, list(mail), bodies])
        opened = [
            (sender, self._signer.unseal(f"mail {sender} {own}", sealed))
            for sender, sealed in self._run(sql.COLLECT, [own])
        ]
        return [(sender, body) for sender, body in opened if body is not None]

    def leave(self) -> None:
        self.release(self.owned())
        self._run(sql.LEAVE, [self._gateway])
