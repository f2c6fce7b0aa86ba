"""Looks at streams, on any gateway or in the store, and leaves them as they are."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from streamproc import errors
from streamproc._engine import exports, listing
from streamproc._engine.directory import Directory
from streamproc._engine.stores.backend import Backend, SleeperQuery, StoreError
from streamproc._protocol import link, manifest
from streamproc._protocol.export import Export
from streamproc._router import admission
from streamproc._router.placement import WorkerPool
from streamproc._router.router import Router
from streamproc._router.segment import Segment

#: After this long a list of streams, or a drain, does without the sessions that are asleep.
_ASK_SECONDS = 5.0
_READ_PARTS_SECONDS = 60.0
#: A stream may move on, and its old parts be collected, before they are read. Then another is tried.
_TRIALS = 4
T = TypeVar("T")


class Inspector:
    def __init__(self, router: Router, directory: Directory) -> None:
        self._router, self._directory = router, directory

    async def streams(self, query: listing.StreamQuery) -> listing.Page:
        """One page of the streams that the caller may see."""
        sleeper_query = query.sleeper_query()
        in_memory: asyncio.Queue[list[listing.Page]] = asyncio.Queue()
        self._directory.streams(query, in_memory.put_nowait)
        pages = await in_memory.get()
        if not query.errors and (found := await self._ask_store(lambda store: store.sleepers(sleeper_query))):
            pages.append(listing.sleepers_page(found[0], found[1], query))
        return listing.merge(pages, query)

    async def export(self, query: exports.ExportQuery, settings: dict[str, Any]) -> Export:
        """All that is kept of a stream."""
        admission.check_handler(self._router.pools, query.handler, stopping=False)
        if not self._router.admission.recoverable(query.handler):
            raise errors.SetupError(f"{query.handler!r} is not recoverable, so it has no snapshots to export")
        in_memory: asyncio.Queue[exports.InMemory] = asyncio.Queue()
        self._directory.export(query, in_memory.put_nowait)
        found, omissions = await in_memory.get()
        stored = await self._ask_store(partial(exports.in_store, query=query), _READ_PARTS_SECONDS)
        if stored is None and not any(each.is_current for each in found):
            omissions.append("the store did not answer")
        if omissions and not (found or stored):
            raise errors.Unavailable("; ".join(omissions))
        segments = exports.in_order(query, found + (stored or []))
        parts = {digest: data for each in found for digest, data in each.parts.items()}
        for segment in reversed(segments):
            parts |= await self._missing_parts(segment.uid, segment.snapshot, parts)
        return exports.assemble(query, segments, parts, settings, omissions)

    async def trial(self, pool: WorkerPool) -> list[link.Command]:
        """Commands that recover a copy of one of the handler's streams. Empty if it has none."""

        def read_a_sleeper(backend: Backend) -> Segment | None:
            sleepers, _ = backend.sleepers(SleeperQuery(None, pool.name, "", ("", "", ""), limit=1))
            record = backend.read(sleepers[0].uid) if sleepers else None
            return Segment.stored(record) if record else None

        sleeper = await self._ask_store(read_a_sleeper)
        for segment in [*itertools.islice(self._router.trials(pool), _TRIALS), sleeper]:
            if segment is not None and segment.snapshot:
                parts = await self._missing_parts(segment.identity.uid, segment.snapshot, segment.parts)
                if not manifest.missing(segment.snapshot, parts := segment.parts | parts):
                    return segment.trial(parts)
        return []

    async def _missing_parts(
        self, uid: str, snapshot: list[bytes], had: manifest.Parts
    ) -> dict[bytes, bytes]:
        """As many of them as the store still has."""
        if not (digests := manifest.missing(snapshot, had)):
            return {}
        return await self._ask_store(lambda store: store.read_parts(uid, digests), _READ_PARTS_SECONDS) or {}

    async def _ask_store(self, job: Callable[[Backend], T], seconds: float = _ASK_SECONDS) -> T | None:
        """None if the store does not answer."""
        answers: asyncio.Queue[T | StoreError] = asyncio.Queue()
        if not (self._router.store_error and self._router.store.shared):
            self._directory.calls.run(job, answers.put_nowait)
            with contextlib.suppress(TimeoutError):
                if not isinstance(answer := await asyncio.wait_for(answers.get(), seconds), StoreError):
                    return answer
        return None
