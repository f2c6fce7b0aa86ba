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

#: In a name, once its words are separated by spaces. A tokenizer's special tokens are no secrets.
_SECRET_WORD = re.compile(
    r"\b(\w*(password|passwd|passphrase|secret|apikey|credential)\w*|pass|pwd|keys?|auth|authorization|bearer|dsn"
    r"|(?<!\b(eos|bos|pad|unk|sep|cls|end) )(?<!\b(mask|stop) )tokens?)\b"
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


class InMemory(NamedTuple):
    found: list[Found]
    #: The gateways that may have more.
    omissions: list[str]


def in_memory(router: Router, query: ExportQuery) -> list[Found]:
    sessions = [router.registry[name] for name in router.registry.names() if query.matches(name)]
    current = [each.segment() for each in sessions if each.recoverable]
    # A session that is asleep has left its snapshot to the store.
    found = [_found(each, False) for each in router.history.segments(query.matches)]
    found += [_found(each, True) for each in current if each.snapshot]
    # Most parts are in several segments, and are sent only with the first.
    seen: set[bytes] = set()
    for each in found:
        each.parts = {digest: data for digest, data in each.parts.items() if digest not in seen}
        seen.update(each.parts)
    return found


def size(found: list[Found]) -> int:
    frames = [frame for each in found for frame in each.segment.frames]
    snapshots = [data for each in found for data in (*each.segment.snapshot, *each.parts.values())]
    return sum(map(len, snapshots)) + sum(len(frame.data) + len(frame.result or b"") for frame in frames)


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
    segments: list[export.ExportedSegment], parts: manifest.Parts, omissions: list[str]
) -> list[export.ExportedSegment]:
    """A segment whose snapshot has lost parts is joined to the one before it, or else left out."""
    kept: list[export.ExportedSegment] = []
    for segment in segments:
        if not manifest.missing(segment.snapshot, parts):
            kept.append(segment)
        elif kept and segment.follows(earlier := kept[-1]):
            frames = earlier.frames + segment.frames
            kept[-1] = replace(earlier, frames=frames, end=segment.end, closing=segment.closing)
        elif segment.end or any(frame.fault for frame in segment.frames):
            omissions.append(
                f"a failure from frame {segment.position} on is left out, for lack of its snapshot"
            )
    if not kept:
        raise errors.Unavailable(
            "; ".join(omissions) or "the stream has moved on from its snapshot; try again"
        )
    return kept


def _looks_secret(name: str, value: Any) -> bool:
    text = str(value)
    if re.fullmatch(r"[-+.\d]{1,6}|true|false", text, re.I):
        return False
    # The names inside a map count too, whether it is given as one or as JSON.
    names = " ".join([name, *re.findall(r"""["']([\w-]+)["']\s*:""", text)])
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", names).lower()
    return bool(_SECRET_WORD.search(words)) or mask_secrets(text) != text


def assemble(
    query: ExportQuery,
    segments: list[export.ExportedSegment],
    parts: manifest.Parts,
    settings: dict[str, Any],
    omissions: list[str],
) -> export.Export:
    segments = _restorable(segments, parts, omissions)
    withheld = [name for name, value in settings.items() if _looks_secret(name, value)]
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
        omissions=omissions,
    )
