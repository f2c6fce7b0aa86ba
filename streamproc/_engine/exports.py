"""Puts a stream's export together, from what each gateway has in memory and from the store."""

import re
import time
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from streamproc import errors
from streamproc._engine.stores.backend import Backend, SleeperQuery
from streamproc._protocol import export, manifest
from streamproc._router.record import Record, StreamName
from streamproc._router.router import Router
from streamproc._router.segment import Segment
from streamproc._worker.faults import mask_secrets

_SECRET_NAME = re.compile(
    r"(?<![a-z])(pass(word|wd|phrase)?|secret|token|(api)?key|credentials?|auth|dsn)(?![a-z])", re.I
)
_PAGE = 1000


class ExportQuery(NamedTuple):
    handler: str
    id: str
    #: None matches any.
    space: str | None

    def matches(self, name: StreamName) -> bool:
        return (name.handler, name.id) == (self.handler, self.id) and self.space in (None, name.space)


class Found(msgspec.Struct):
    """Gateways send each other this, so new fields need defaults."""

    space: str
    segment: export.ExportedSegment
    #: Whether it reaches up to the stream's present.
    is_current: bool = False
    parts: dict[bytes, bytes] = {}


def in_memory(router: Router, query: ExportQuery) -> list[Found]:
    sessions = [router.registry[name] for name in router.registry.names() if query.matches(name)]
    current = [each.segment() for each in sessions if each.recoverable]
    # A session that is asleep has left its snapshot to the store.
    return [_found(each, False) for each in router.history.segments(query.matches)] + [
        _found(each, True) for each in current if each.snapshot
    ]


def in_store(backend: Backend, query: ExportQuery) -> list[Found]:
    """The snapshots of the matching sessions that are asleep."""
    records: list[Record | None] = []
    after = query.handler, query.id[:-1], ""
    while after[1] <= query.id:
        page, _ = backend.sleepers(
            SleeperQuery(query.space, query.handler, query.id.casefold(), after, _PAGE)
        )
        records += [backend.read(each.uid) for each in page if query.matches(each.name)]
        if len(page) < _PAGE:
            break
        after = query.handler, page[-1].name.id, page[-1].name.space
    return [_found(Segment.stored(each), True) for each in records if each is not None]


def _found(segment: Segment, is_current: bool) -> Found:
    return Found(segment.identity.name.space, segment.export(), is_current, segment.parts)


def in_order(query: ExportQuery, found: list[Found]) -> list[export.ExportedSegment]:
    if not found:
        raise errors.UnknownStream(
            f"{query.handler!r} has no stream {query.id[:256]!r} that is running, asleep or lately failed"
        )
    if len(spaces := sorted({each.space for each in found})) > 1:
        raise errors.SetupError(
            f"{len(spaces)} spaces have a stream {query.id!r}; name one of: {', '.join(spaces[:20])}"
        )
    # After a move, two gateways can have the same stretch. The longer copy is kept.
    by_start = {
        (each.segment.uid, each.segment.position): each.segment
        for each in sorted(found, key=lambda each: (len(each.segment.frames), each.segment.end is not None))
    }
    uids = list(dict.fromkeys(each.segment.uid for each in found))
    current = {each.segment.uid for each in found if each.is_current}
    order = sorted(by_start, key=lambda start: (start[0] in current, uids.index(start[0]), start[1]))
    return [by_start[start] for start in order]


def _restorable(
    segments: list[export.ExportedSegment], parts: manifest.Parts
) -> list[export.ExportedSegment]:
    """A segment whose snapshot has lost parts is joined to the one before it, or else left out."""
    kept: list[export.ExportedSegment] = []
    for segment in segments:
        if not manifest.missing(segment.snapshot, parts):
            kept.append(segment)
        elif kept and segment.follows(earlier := kept[-1]):
            frames = earlier.frames + segment.frames
            kept[-1] = replace(earlier, frames=frames, end=segment.end, closing=segment.closing)
    if not kept:
        raise errors.Unavailable("the store no longer has the stream's snapshot; if it is running, try again")
    return kept


def assemble(
    query: ExportQuery,
    segments: list[export.ExportedSegment],
    parts: manifest.Parts,
    settings: dict[str, Any],
) -> export.Export:
    segments = _restorable(segments, parts)
    withheld = [
        name
        for name, value in settings.items()
        if _SECRET_NAME.search(name) or mask_secrets(str(value)) != str(value)
    ]
    return export.Export(
        format=export.FORMAT,
        version=export.VERSION,
        handler=query.handler,
        stream_id=query.id,
        time=time.time(),
        settings={name: value for name, value in settings.items() if name not in withheld},
        withheld_settings=withheld,
        segments=segments,
        parts={digest: parts[digest] for each in segments for digest in manifest.sizes(each.snapshot)},
    )
