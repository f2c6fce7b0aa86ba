"""The `Table`, in Postgres."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from streamproc._engine.stores.backend import LARGE_BYTES, Change
from streamproc._engine.stores.postgres import statements as sql
from streamproc._engine.stores.postgres.connection import PostgresConnection
from streamproc._engine.stores.postgres.schema import Packed, decode_body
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
from streamproc._router.record import Identity, Record, StreamName
from streamproc.errors import SetupError

#: Python copies a statement's data while it holds the GIL.
_STATEMENT_BYTES = 4 * 2**20
_WRITTEN = ("uid", "epoch", "stage", "token", "nonce", "head", "body", "digest", "signature")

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


def _in_statements(changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
    start = size = 0
    for end, change in enumerate(changes, 1):
        size += change.size
        if size >= _STATEMENT_BYTES or end == len(changes):
            yield changes[start:end]
            start, size = end, 0


class PostgresTable:
    """`grace` is how long this gateway's sessions are to wait for a claim once it has gone."""

    def __init__(self, connection: PostgresConnection, signer: Signer, gateway: str, grace: float) -> None:
        self.connection = connection
        self._run, self._signer, self._gateway = connection.run, signer, gateway
        self._as_owner = {"owner": gateway, "grace": float(grace)}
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
        uid, epoch, stage, token, nonce, owner, silence, signed, signature = columns
        trusted = stage == "reserved" or self._signer.accepts(f"session {uid}", signed, signature)
        return SessionRow(uid, epoch, stage, token, nonce, owner, silence, trusted)

    def identities(self, uids: Sequence[str]) -> list[Identity | None]:
        found = {}
        for uid, head in self._run(sql.HEADS, [list(uids)]):
            try:
                found[uid] = Packed(head, []).record(0).identity
            except (msgspec.MsgspecError, UnicodeError):
                continue
        return [found.get(uid) for uid in uids]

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
        stored = defaultdict(list)
        for uid, epoch, *columns in self._run(sql.READ, {"uid": [uid for uid, *_ in taken]}) if taken else []:
            stored[uid, epoch].append(columns)
        # Two claims may name one row, and only the first gets it.
        return [
            self._verified(row, sorted(stored.pop((row.uid, row.epoch + 1))))
            if (row.uid, row.epoch, row.stage, row.token) in taken and (row.uid, row.epoch + 1) in stored
            else NotTaken.CHANGED
            for row in rows
        ]

    def _verified(self, row: SessionRow, stored: list[list[Any]]) -> Record | NotTaken:
        (_, head, body, signature), *pieces = stored
        try:
            packed = Packed(head, decode_body(body) if body else [data for _, _, data, _ in pieces])
        except msgspec.MsgspecError:
            return NotTaken.FORGED
        signed, purpose = packed.digest(), f"session {row.uid}"
        if not self._signer.accepts(purpose, signed, signature):
            return NotTaken.FORGED
        record = packed.record(row.epoch + 1)
        if digest(record.identity.token) != row.token or stage_of(record) != row.stage:
            return NotTaken.FORGED
        # An idle session is not written again, and would outlast the secret that is being retired.
        if (current := self._signer.sign(purpose, signed)) != signature:
            self._run(sql.SIGN_AGAIN, [current, row.uid, signed])
        return record

    def drop(self, rows: Sequence[SessionRow]) -> list[bool]:
        dropped = {uid for (uid,) in self._run(sql.DROP, _columns([row._asdict() for row in rows]))}
        return [row.uid in dropped for row in rows]

    def release(self, epochs: Mapping[str, int]) -> None:
        if epochs:
            self._run(sql.RELEASE, {"uid": list(epochs), "epoch": list(epochs.values())})

    def expire(self, handlers: Sequence[str], watched_seconds: float) -> list[StreamName]:
        terms = {"handlers": list(handlers), "watched": float(watched_seconds), "lease": LEASE_SECONDS}
        names: list[bytes] = []
        while some := self._run(sql.EXPIRE, terms | self._as_owner):
            names += [name for (name,) in some]
        return [msgspec.msgpack.decode(name, type=StreamName) for name in names]

    # Writing

    def write(self, changes: Sequence[Change]) -> set[str]:
        if not changes:
            self._run(sql.PROBE)
        refused = {change.uid for change in changes if change.record is not None}
        for some in _in_statements(changes):
            serial = next(self._serials)
            rows = [dict(zip(_WRITTEN, self._values(change, serial), strict=True)) for change in some]
            refused -= {uid for (uid,) in self._run(sql.WRITE, _columns(rows) | {"serial": serial})}
        return refused

    def _values(self, change: Change, serial: int) -> tuple[Any, ...]:
        uid, epoch, record = change
        if record is None:
            return uid, epoch, "deleted", *[b""] * 6
        packed, identity = Packed.of(record), record.identity
        if large := change.size > LARGE_BYTES:
            self._write_pieces({"uid": uid, "epoch": epoch, "serial": serial}, packed.parts)
        signed = packed.digest()
        return (
            *(uid, epoch, stage_of(record), digest(identity.token), digest(identity.nonce), packed.head),
            *(b"" if large else _encode(packed.parts), signed, self._signer.sign(f"session {uid}", signed)),
        )

    def _write_pieces(self, version: dict[str, Any], parts: Sequence[bytes]) -> None:
        """They count only once the row names their version."""
        if not self._run(sql.BEGIN_PIECES, version):
            return  # the row's own write will be refused too
        for number, data in enumerate(parts):
            self._run(sql.PIECE, version | {"number": number, "data": data})

    def copy_in(self, records: Sequence[Record]) -> int:
        """All or none, with no owner. Returns how many were not there already."""
        with self.connection.transaction():
            present = self.epochs([record.identity.uid for record in records])
            new = [record for record in records if record.identity.uid not in present]
            for record in new:
                if not self._run(sql.COPY, _keys(record.identity) | {"epoch": record.epoch}):
                    name = record.identity.name
                    raise SetupError(
                        f"the database has another session of {name.handler!r} for the stream {name.id!r}; "
                        "nothing was copied"
                    )
                self.write([Change(record.identity.uid, record.epoch, record)])
        return len(new)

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
