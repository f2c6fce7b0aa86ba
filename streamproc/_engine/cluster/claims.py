"""An `open`, where the store is shared: the stream's row is made this gateway's before the router sees it.

A client that has the token takes the row at once: it would not have come here if its owner still served it.
Any other client has to wait until the owner lets the row go, or until the owner's lease has lapsed. So does
one whose frames were answered by other code than this gateway's, since only the owner can save those.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial

from streamproc import errors
from streamproc._engine.cluster.forwarding import Forwarding
from streamproc._engine.cluster.membership import DISOWNED, SUPERSEDED, Membership, disown
from streamproc._engine.cluster.messages import ClaimRefused, ClaimRequest, MessageBus, SessionTaken
from streamproc._engine.directory import Claim, OwnedElsewhere, try_later
from streamproc._engine.stores.backend import CallQueue, StoreError
from streamproc._engine.stores.store_calls import Grouped, Resume, start, wait
from streamproc._engine.stores.table import FIRST_EPOCH, NotTaken, Query, SessionRow, SessionTable, digest
from streamproc._protocol import wire
from streamproc._router import admission
from streamproc._router.record import Identity, Record, Store, StreamName
from streamproc._router.router import REPLACED, Router
from streamproc._router.session import ServerSession
from streamproc._router.states import ASLEEP

logger = logging.getLogger("streamproc")

#: How long a claim waits for an owner that lives, and neither refuses nor lets go.
_PATIENCE_SECONDS = 15.0
_NOT_SIGNED = "the stored session is not signed with any of this gateway's secrets"


def _check_may_create(claim: Claim) -> None:
    if isinstance(claim.request, wire.OpenWriteThrough) and not claim.request.create:
        raise admission.unknown_stream(claim.name)


class Claims:
    def __init__(
        self,
        router: Router,
        store: Store,
        calls: CallQueue[SessionTable],
        members: Membership,
        bus: MessageBus,
        forwarding: Forwarding,
        clock: Callable[[], float],
    ) -> None:
        #: Sessions that were read from the store to be carried on here.
        self.taken = 0
        self._router, self._members, self._bus, self._clock = router, members, bus, clock
        self._store, self._forwarding = store, forwarding
        self._find: Grouped[SessionTable, Query, SessionRow | None] = Grouped(
            calls, lambda table, some: table.find(some)
        )
        self._reserve: Grouped[SessionTable, Identity, bool] = Grouped(
            calls, lambda table, some: table.reserve(some)
        )
        self._take: Grouped[SessionTable, SessionRow, Record | NotTaken] = Grouped(
            calls, lambda table, some: table.take(some)
        )
        self._drop: Grouped[SessionTable, SessionRow, bool] = Grouped(
            calls, lambda table, some: table.drop(some)
        )
        self._tickets = itertools.count()
        self._pending: dict[int, Claim] = {}
        self._waiting_for_tick: list[Resume] = []
        bus.on(ClaimRequest, self._wanted)
        bus.on(ClaimRefused, self._refused)

    def begin(self, claim: Claim) -> None:
        start(self._pursue(claim))

    def tick(self) -> None:
        if self._router.store_error:
            # Their calls may hang, and another gateway may be better off.
            for claim in list(self._pending.values()):
                claim.finish(try_later(self._router.store_error))
        waiting, self._waiting_for_tick = self._waiting_for_tick, []
        for resume in waiting:
            resume(None)

    # As the gateway that claims. Whatever was found may have changed during any `await`.

    async def _pursue(self, claim: Claim) -> None:
        ticket, deadline = next(self._tickets), self._clock() + _PATIENCE_SECONDS
        self._pending[ticket] = claim
        try:
            self._router.admission.check_caller(claim.caller, claim.name)
            if self._needs_no_store(claim):
                return claim.open(self._router)
            while not claim.over:
                if self._router.store_error:
                    raise try_later(self._router.store_error)
                if self._clock() > deadline:
                    raise try_later("the gateway that has the stream has not let it go yet")
                row = await self._find(Query(claim.name, claim.request.token))
                if not claim.over:
                    await self._attempt(claim, ticket, row)
        except StoreError as error:
            self._members.reconcile()  # the call may have made a row ours all the same
            claim.finish(try_later(str(error)))
        except errors.Error as error:
            claim.finish(error)
        finally:
            del self._pending[ticket]

    async def _next_tick(self) -> None:
        await wait(self._waiting_for_tick.append)

    def _needs_no_store(self, claim: Claim) -> bool:
        """A client that names our epoch has had no answer from a later owner, so our session suits it."""
        if self._router.registry.joinable(claim.name, claim.request):
            return True  # if it has been taken meanwhile, its next commit is refused
        session = self._router.registry.find(claim.name, claim.request)
        return session is not None and (claim.request.epoch == session.epoch or not session.recoverable)

    async def _attempt(self, claim: Claim, ticket: int, row: SessionRow | None) -> None:
        if row is None and claim.request.token is not None:
            raise errors.SessionLost(admission.NO_SESSION)
        if row is None:
            return await self._begin_afresh(claim)
        session = self._router.registry.session(row.uid)
        if session is not None and session.epoch == row.epoch and row.owner == self._members.id:
            return await self._attempt_here(claim, row, session)
        if row.owner == self._members.id:
            # Its session has gone from here, and the last write or the release has yet to land.
            self._members.reconcile()
            return await self._next_tick()
        await self._attempt_elsewhere(claim, ticket, row)

    async def _attempt_here(self, claim: Claim, row: SessionRow, session: ServerSession) -> None:
        router, request = self._router, claim.request
        if router.registry.find(claim.name, request) is session:
            return claim.open(self._router)
        if request.token is not None:
            raise errors.SessionLost(admission.NO_SESSION)
        if router.registry.named(claim.name) is not session:  # it has ended, and the store has yet to hear
            return await self._next_tick()
        if isinstance(request, wire.OpenWriteThrough) and (session.adoptable or not request.create):
            return claim.open(self._router)
        router.admission.new_identity(claim.caller, claim.name, request, claim.options_are_text)
        router.admission.check_free(claim.name)
        if request.adopt and session.adoptable:
            return claim.open(self._router)
        router.admission.check_store(claim.name)
        router.discard(session, REPLACED)
        await self._drop(row)

    async def _attempt_elsewhere(self, claim: Claim, ticket: int, row: SessionRow) -> None:
        request, owner_lives = claim.request, self._members.owner_lives(row)
        usable = row.stage != "reserved" and row.trusted
        if isinstance(request, wire.OpenWriteThrough):
            if request.redirect and row.owner is not None and owner_lives:
                if await self._forwarding.answers(row.owner):
                    raise OwnedElsewhere(partial(self._forwarding.send, row.owner))
                return
            if usable and not owner_lives:
                return await self._carry_on(claim, row)
            _check_may_create(claim)
        is_retry = request.nonce != wire.NIL and digest(bytes(request.nonce)) == row.nonce
        if usable and (request.token is not None or is_retry):
            if row.owner is None or not owner_lives or self._can_replay(claim.name, row):
                return await self._carry_on(claim, row)
            self._check_room(claim)
            self._bus.send(row.owner, ClaimRequest(ticket, row.uid, keep=True, resumes=True))
            return await self._next_tick()
        if owner_lives and (request.token is not None or not row.trusted):
            raise try_later(
                "only the gateway that has the session can resume it" if row.trusted else _NOT_SIGNED
            )
        if not row.trusted:
            logger.error("stream %r: %s", claim.name.id, _NOT_SIGNED)
        if request.token is not None:
            lost = "its gateway is gone, and the handler is not recoverable" if row.trusted else _NOT_SIGNED
            raise errors.SessionLost(lost)
        # This is called only so that a refusal is raised before the stream is disturbed.
        self._router.admission.new_identity(claim.caller, claim.name, request, claim.options_are_text)
        if not (usable and request.adopt):
            self._router.admission.check_store(claim.name)
        # A row left by this client's own first try has no other client, so its owner need not be asked.
        is_own = is_retry and self._router.admission.recoverable(claim.name.handler)
        if row.owner is not None and owner_lives and not is_own:
            self._bus.send(row.owner, ClaimRequest(ticket, row.uid, request.adopt))
            await self._next_tick()
        elif usable and request.adopt:
            await self._carry_on(claim, row)
        elif await self._drop(row):
            self._tell_owner(row)

    def _can_replay(self, name: StreamName, row: SessionRow) -> bool:
        slots = self._router.pools[name.handler].slots
        return row.stage == "ended" or row.code is None or any(slot.runs(row.code) for slot in slots)

    def _check_room(self, claim: Claim) -> None:
        """A client that resumes is refused a place only if there is another gateway, which it can try."""
        request = claim.request
        resumes = isinstance(request, wire.OpenWriteThrough) or (
            request.token is not None and self._members.is_alone
        )
        self._router.admission.check_room(claim.caller, claim.name, resumes)

    async def _begin_afresh(self, claim: Claim) -> None:
        router = self._router
        _check_may_create(claim)
        identity = router.admission.new_identity(
            claim.caller, claim.name, claim.request, claim.options_are_text
        )
        router.admission.check_store(claim.name)
        if not await self._reserve(identity):
            return
        self._clear_name(claim.name)
        try:
            if not claim.over:
                # Others may have been let in meanwhile.
                router.admission.check_caller(claim.caller, claim.name)
                router.admission.check_room(claim.caller, claim.name)
                return claim.finish(router.begin(identity, claim.client, FIRST_EPOCH))
        except errors.Error as error:
            claim.finish(error)
        self._store.delete(identity.uid, FIRST_EPOCH)

    async def _carry_on(self, claim: Claim, row: SessionRow) -> None:
        router = self._router
        if row.stage != "ended":
            self._check_room(claim)
        if (record := await self._take(row)) is NotTaken.CHANGED:
            return
        self._tell_owner(row)
        if (stale := router.registry.session(row.uid)) is not None:
            disown(router, stale, SUPERSEDED)
        if isinstance(record, NotTaken):
            logger.error("stream %r: %s", claim.name.id, _NOT_SIGNED)
            self._members.reconcile()
            if claim.request.token is not None:
                raise errors.SessionLost(_NOT_SIGNED)
            await self._drop(row._replace(epoch=row.epoch + 1))
            return
        self.taken += 1
        if row.stage != "ended":
            self._clear_name(claim.name)
        router.restore(record)
        if not claim.over:
            claim.open(self._router)

    def _clear_name(self, name: StreamName) -> None:
        """The store has just given the name to another session, so one that has it here is out of date."""
        if (stale := self._router.registry.named(name)) is not None:
            self._router.give_up(stale, DISOWNED)

    def _tell_owner(self, row: SessionRow) -> None:
        if row.owner is not None and row.owner != self._members.id:
            self._bus.send(row.owner, SessionTaken())

    def _refused(self, sender: str, message: ClaimRefused) -> None:
        if (claim := self._pending.get(message.ticket)) is not None:
            claim.finish(admission.busy(claim.name))

    # As the owner

    def _wanted(self, sender: str, message: ClaimRequest) -> None:
        router, session = self._router, self._router.registry.session(message.uid)
        if session is not None and router.registry.named(session.identity.name) is session:
            if message.resumes:
                session.dismiss(DISOWNED)
            if session.attached:
                self._bus.send(sender, ClaimRefused(message.ticket))
            elif not session.recoverable:
                router.discard(session, REPLACED)
            elif session.state is ASLEEP or (session.busy and not message.keep):
                # Its record stays, because the request may be from a client that has been refused since.
                router.give_up(session, SUPERSEDED)
            else:
                router.sleep(session)
        if router.registry.session(message.uid) is None:
            self._members.reconcile()
