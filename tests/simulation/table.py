"""The shared store, in memory. tests/cluster/test_table.py holds it and Postgres to the same rules."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from streamproc._engine.stores.backend import RETURN_SECONDS, NoOwner, StoreError, Wake
from streamproc._engine.stores.table import (
    FIRST_EPOCH,
    LEASE_SECONDS,
    Gateway,
    NotTaken,
    SessionRow,
    digest,
    stage_of,
)
from streamproc._router.record import Record, StoreUsage
from tests.simulation import parts


@dataclass
class Stored:
    record: Record
    epoch: int
    owner: str | None
    since: float
    serial: int = 0
    parts: dict = field(default_factory=dict)

    @property
    def holds_name(self):
        return not self.record.last


class Database:
    def __init__(self, clock):
        self.clock = clock
        self.rows = {}
        #: By gateway: when it was last seen, and what it said.
        self.gateways = {}
        self.mail = defaultdict(list)

    def silence(self, stored):
        seen = self.gateways[stored.owner][0] if stored.owner in self.gateways else stored.since
        return self.clock() - max(stored.since, seen)

    def holder(self, name):
        holders = [each for each in self.rows.values() if each.holds_name]
        return next((each for each in holders if each.record.identity.name == name), None)


class Table:
    def __init__(self, database, gateway):
        self.database, self.gateway = database, gateway
        self.serials = itertools.count(1)
        #: Whether a write fails after its parts have landed, and before the records that list them.
        self.is_cut_short = lambda: False

    def _row(self, stored):
        identity = stored.record.identity
        found = identity.uid, stored.epoch, stage_of(stored.record), digest(identity.token)
        owner = stored.owner, self.database.silence(stored)
        return SessionRow(*found, digest(identity.nonce), *owner, True, stored.record.unsaved.code)

    def find(self, queries):
        return [stored and self._row(stored) for stored in itertools.starmap(self._find, queries)]

    def _find(self, name, token):
        if token is None:
            return self.database.holder(name)
        for stored in self.database.rows.values():
            if (stored.record.identity.name, stored.record.identity.token) == (name, token):
                return stored
        return None

    def as_found(self, row):
        stored = self.database.rows.get(row.uid)
        return stored if stored and self._row(stored)[:4] == row[:4] else None

    def identities(self, uids):
        return [stored and stored.record.identity for stored in map(self.database.rows.get, uids)]

    def is_free(self, name):
        return self.database.holder(name) is None

    def reserve(self, identities):
        database, made = self.database, []
        for identity in identities:
            made.append(identity.uid not in database.rows and self.is_free(identity.name))
            if made[-1]:
                record = Record(identity, 0, 0, [], [])
                database.rows[identity.uid] = Stored(record, FIRST_EPOCH, self.gateway, database.clock())
        return made

    def take(self, rows):
        return [self._take(stored) if (stored := self.as_found(row)) else NotTaken.CHANGED for row in rows]

    def _take(self, stored):
        stored.epoch, stored.serial, stored.owner = stored.epoch + 1, 0, self.gateway
        stored.since = self.database.clock()
        return stored.record._replace(epoch=stored.epoch)

    def drop(self, rows):
        return [bool(self.as_found(row) and self.database.rows.pop(row.uid)) for row in rows]

    def may_save(self, stored, change, serial):
        return stored.epoch == change.epoch and stored.serial <= serial

    def may_delete(self, stored, change):
        return stored.epoch == change.epoch

    def write_parts(self, stored, new, serial):
        stored.parts, stored.serial = stored.parts | new, serial

    def write(self, changes):
        rows, serial, refused = self.database.rows, next(self.serials), set()
        for change in changes:
            stored = rows.get(change.uid)
            if stored and getattr(change.to, "parts", None) and self.may_save(stored, change, serial):
                self.write_parts(stored, change.to.parts, serial)
        if any(getattr(change.to, "parts", None) for change in changes) and self.is_cut_short():
            raise StoreError("unreachable", "the database cannot be reached")
        for change in changes:
            stored = rows.get(change.uid)
            if change.to is None:
                if stored and self.may_delete(stored, change):
                    del rows[change.uid]
            elif isinstance(change.to, NoOwner):
                self.release({change.uid: change.epoch})
            elif stored and self.may_save(stored, change, serial):
                if isinstance(change.to, Wake):
                    stored.record = stored.record._replace(asleep=False, unsaved=change.to.unsaved)
                else:
                    stored.parts = parts.collect(stored.parts, change.to)
                    stored.record = change.to._replace(parts={})
                stored.serial = serial
            else:
                refused.add(change.uid)
        return refused

    def read(self, uid):
        stored = self.database.rows.get(uid)
        return stored and stored.record._replace(epoch=stored.epoch)

    def read_parts(self, uid, digests):
        return parts.read(stored.parts, digests) if (stored := self.database.rows.get(uid)) else {}

    def usage(self):
        return StoreUsage(Counter(), Counter())

    def owned(self):
        return {
            uid: stored.epoch for uid, stored in self.database.rows.items() if stored.owner == self.gateway
        }

    def epochs(self, uids):
        return {uid: stored.epoch for uid, stored in self.database.rows.items() if uid in uids}

    def release(self, epochs):
        for uid, stored in self.database.rows.items():
            if epochs.get(uid) == stored.epoch:
                stored.owner, stored.since = None, self.database.clock()

    def expire(self, keep_seconds, watched_seconds):
        database, expired = self.database, []
        for uid, stored in list(database.rows.items()):
            name, lease = stored.record.identity.name, LEASE_SECONDS * bool(stored.owner)
            if name.handler not in keep_seconds or stored.owner == self.gateway:
                continue
            keep = stored.record.keep_seconds or keep_seconds[name.handler]
            if (
                database.silence(stored) > keep + lease
                and watched_seconds > min(keep, RETURN_SECONDS) + lease
            ):
                del database.rows[uid]
                expired.append(name)
        return expired

    def beat(self, summary):
        gateways, now = self.database.gateways, self.database.clock()
        gateways[self.gateway] = now, summary
        return [Gateway(id, now - seen, said) for id, (seen, said) in gateways.items()]

    def exchange(self, mail):
        for recipient, body in mail.items():
            self.database.mail[recipient].append((self.gateway, body))
        return self.database.mail.pop(self.gateway, [])

    def leave(self):
        self.release(self.owned())
        self.database.gateways.pop(self.gateway, None)
