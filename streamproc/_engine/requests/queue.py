"""One stream's requests: their order, their repeats, and the session that they go to. No I/O.

To the router, the queue is the session's client. It joins the session for its first request, and leaves
after its last. The router calls it in the middle of its own work, so those calls only note what happened,
and `advance` acts on it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Raw

from streamproc import errors
from streamproc._engine.directory import Claim, Directory, OwnedElsewhere
from streamproc._engine.frame_request import FrameReply, FrameRequest, Requester, Submit, refusal
from streamproc._engine.stores.writer import StoreWriter
from streamproc._protocol import wire
from streamproc._router import admission
from streamproc._router.attachment import Farewell
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._router.session import ServerSession

#: How long a numbered request waits for the one before it, which may be on another connection.
GAP_SECONDS = 1.0
#: How long a request goes on looking for its stream while the gateway that has it is stopping.
_HANDOVER_SECONDS = 30.0
_FIRST_FRAME_FAILED = wire.error("session_lost", "the stream's first frame failed")


class QueueContext(NamedTuple):
    router: Router
    directory: Directory
    writer: StoreWriter
    clock: Callable[[], float]
    changed: Callable[["RequestQueue"], None]


@dataclass(eq=False, slots=True)
class _QueuedRequest:
    request: FrameRequest
    requester: Requester
    arrived_at: float
    #: Set once it has gone to the session.
    seq: int | None = None
    reply: FrameReply | None = None
    started: bool = False


class RequestQueue:
    writable = resumable = True

    def __init__(self, name: StreamName, context: QueueContext) -> None:
        self.name, self._context, self._router = name, context, context.router
        #: In order of arrival: those that have yet to go to the session, and those that have gone.
        self.waiting: list[_QueuedRequest] = []
        self._running: list[_QueuedRequest] = []
        #: A request that opens or closes the stream. Those behind it wait, since it decides what they meet.
        self._barrier: _QueuedRequest | None = None
        #: False after a join that failed for now, until the next tick.
        self.may_join = True
        self._joining: _QueuedRequest | None = None
        self._session: ServerSession | None = None
        self._opened: wire.Opened | None = None
        #: The session's last message, and whether it has ended.
        self._farewell: tuple[Farewell, bool] | None = None
        self._next_seq = 0
        self._moved_at = context.clock()
        self._has_submitted = False
        #: While another gateway has the stream: how to send it a request, and how many it has.
        self._forward: Submit | None = None
        self._forwarded = 0

    @property
    def is_finished(self) -> bool:
        return not (self.waiting or self._joining or self._session or self._forwarded)

    def add(self, request: FrameRequest, requester: Requester) -> None:
        queued = _QueuedRequest(request, requester, self._context.clock())
        try:
            # This comes first, or a read-only key could add to a queue that another key has begun.
            self._router.admission.check_caller(request.caller, self.name)
            if self.waiting or self._running or self._forwarded:
                self._check_room(request)
        except errors.Error as error:
            return requester.reply(refusal(error))
        self.waiting.append(queued)
        self.may_join = True

    def _check_room(self, request: FrameRequest) -> None:
        _, traits = admission.check_pool(self._router.pools, self.name.handler, False)
        others, most_bytes = self.waiting + self._running, self._router.limits.window_bytes
        # The one that the others wait for is always let in.
        is_awaited = request.seq is not None and not self._running and self._lowest_waiting() > request.seq
        if len(others) + self._forwarded >= traits.window * (2 if is_awaited else 1):
            full = f"{traits.window} requests, which is its handler's window"
        elif not is_awaited and sum(len(each.request.data or b"") for each in others) >= most_bytes:
            full = f"{most_bytes} bytes of frames (--window-bytes)"
        else:
            return
        raise admission.retry_after(1.0, errors.Overloaded(f"the stream {self.name.id!r} already has {full}"))

    def _lowest_waiting(self) -> int:
        return min((each.request.seq or 0 for each in self.waiting), default=0)

    def advance(self) -> None:
        if self._farewell is not None:
            self._session_is_gone(*self._farewell)
        elif self._barrier is not None and self._barrier.reply is not None:
            self._follow_barrier(self._barrier, self._barrier.reply)
        if self.waiting and self._router.stopping:
            self._refuse(self.waiting, errors.ShuttingDown("the server is stopping"))
        has_a_way = self._session or self._joining or self._forward or self._forwarded
        if self.waiting and self.may_join and not has_a_way:
            self._join()
        if self._forward is not None:
            self._forward_waiting(self._forward)
        if self._session is not None and self._opened is not None and self._farewell is None:
            self._joining = None
            while self._barrier is None and self._farewell is None and (queued := self._take_next()):
                self._run(queued, self._session)
            self._refuse_gaps()
            if not (self.waiting or self._running or self._farewell):
                session, self._session, self._opened = self._session, None, None
                # A client that retries a refused start must not keep the old stream from expiring.
                self._router.detach(session, keep_alive=self._has_submitted)

    def _refuse(self, some: list[_QueuedRequest], error: errors.Error) -> None:
        for queued in list(some):
            self.waiting.remove(queued)
            queued.requester.reply(refusal(error))

    # Finding the stream

    def _join(self) -> None:
        # A numbered frame may have overtaken the request that starts its stream.
        first = self.waiting[0]
        if first.request.seq:
            first = next((each for each in self.waiting if each.request.start != "never"), first)
        request, self._joining, self._forward = first.request, first, None
        join = wire.OpenWriteThrough(
            Raw(request.options),
            adopt=request.start != "always",
            create=request.start != "never",
            digest=_digest(request),
            redirect=True,
        )
        claim = Claim(request.caller, self.name, join, self, request.options_are_text, self._joined)
        self._context.directory.open(claim)

    def _joined(self, answer: ServerSession | errors.Error) -> None:
        if isinstance(answer, ServerSession):
            assert self._joining is not None
            self._session, self._joining.started = answer, not answer.adoptable
            self._router.deliver(answer)
            if self._opened is not None:
                return
        elif isinstance(answer, OwnedElsewhere):
            self._joining, self._forward = None, answer.forward
        else:
            self._not_joined(answer)
        self._context.changed(self)

    def _not_joined(self, error: errors.Error) -> None:
        first, self._joining = self._joining, None
        if first not in self.waiting:
            return
        assert first is not None
        if isinstance(error, errors.UnknownStream) and first.request.seq and not self._gap_is_over(first):
            self.may_join = any(each.request.start != "never" for each in self.waiting)
        else:
            self._refuse([first], error)

    def _forward_waiting(self, forward: Submit) -> None:
        waiting, self.waiting = self.waiting, []
        for queued in waiting:
            self._forwarded += 1
            forward(queued.request, _ForwardedRequester(queued, self._returned))

    def _returned(self, queued: _QueuedRequest, reply: FrameReply) -> None:
        self._forwarded -= 1
        code = reply.outcome.code if isinstance(reply.outcome, wire.Failure) else ""
        is_moving = reply.refused and code == errors.ShuttingDown.code
        if is_moving and self._context.clock() < queued.arrived_at + _HANDOVER_SECONDS:
            self.may_join = False
            self.waiting = sorted([queued, *self.waiting], key=lambda each: each.arrived_at)
        else:
            queued.requester.reply(reply)
        if not self._forwarded or code in (errors.ShuttingDown.code, errors.Unavailable.code):
            self._forward = None
        self._context.changed(self)

    # Running requests

    def _take_next(self) -> _QueuedRequest | None:
        for index, queued in enumerate(self.waiting):
            if queued.started:
                return self.waiting.pop(index)
        for index, queued in enumerate(self.waiting):
            if (queued.request.seq or 0) <= self._next_seq:
                return self.waiting.pop(index)
        return None

    def _gap_is_over(self, queued: _QueuedRequest) -> bool:
        return self._context.clock() > max(queued.arrived_at, self._moved_at) + GAP_SECONDS

    def _refuse_gaps(self) -> None:
        if self.waiting and self._barrier is None:
            assert self._opened is not None
            reach = self._next_seq + self._opened.window
            for queued in list(self.waiting):
                if (seq := queued.request.seq or 0) > reach or self._gap_is_over(queued):
                    self._refuse([queued], self._out_of_order(seq))

    def _out_of_order(self, seq: int) -> errors.Error:
        return errors.OutOfOrder(f"frame {seq} came where {self._next_seq} was expected")

    def _run(self, queued: _QueuedRequest, session: ServerSession) -> None:
        request = queued.request
        seq = queued.seq = self._next_seq if request.seq is None else request.seq
        try:
            # A repeat of the request that opened the stream is no second start.
            if request.start == "always" and (seq or _digest(request) != session.identity.nonce):
                raise admission.in_use(self.name)
            if request.data is None:
                self._close(queued, session)
            elif seq < self._next_seq:
                self._repeat(queued, seq, session)
            else:
                self._submit(queued, seq, request.data, session)
        except errors.Error as error:
            queued.requester.reply(refusal(error))

    def _submit(self, queued: _QueuedRequest, seq: int, data: bytes, session: ServerSession) -> None:
        request = queued.request
        frame = wire.Frame(seq, Raw(data), request.timeout, ack=0 if request.repeatable else seq)
        frame.traceparent = request.traceparent
        self._router.submit(session, frame)
        self._next_seq, self._moved_at, self._has_submitted = seq + 1, self._context.clock(), True
        self._running.append(queued)
        if request.end or queued.started or request.start == "always":
            self._barrier = queued

    def _repeat(self, queued: _QueuedRequest, seq: int, session: ServerSession) -> None:
        if (outcome := session.outcome(seq)) is None and seq < session.shown:
            raise errors.OutOfOrder(
                f"frame {seq} is too old: its answer is no longer kept, and the next is {self._next_seq}"
            )
        self._running.append(queued)
        # If the first try of a start was cut off, this one has to remove the stream after a failure.
        if queued.request.start == "always" and self._next_seq == 1:
            self._barrier = queued
        if outcome is not None:
            self.send(outcome)

    def _close(self, queued: _QueuedRequest, session: ServerSession) -> None:
        if queued.seq != self._next_seq:
            raise self._out_of_order(queued.seq or 0)
        self._running.append(queued)
        self._barrier = queued
        self._router.close(session)

    def _follow_barrier(self, barrier: _QueuedRequest, reply: FrameReply) -> None:
        """Its frame has its outcome."""
        assert self._session is not None
        succeeded = isinstance(reply.outcome, wire.Result)
        if succeeded and barrier.request.end:
            self._router.close(self._session, all_answered=True)
        elif not succeeded and (barrier.started or barrier.request.start == "always"):
            # A start that fails leaves nothing behind, so that it can be sent again.
            self._router.discard(self._session, _FIRST_FRAME_FAILED)
        else:
            self._running.remove(barrier)
            self._barrier = None
            barrier.requester.reply(reply)

    def _session_is_gone(self, last: Farewell, finished: bool) -> None:
        session, barrier, running = self._session, self._barrier, self._running
        assert session is not None and not isinstance(last, wire.Detached)
        uid = session.identity.uid
        if self._joining is not None and isinstance(last, wire.Failure):
            self._not_joined(wire.exception(last))
        self._session = self._opened = self._farewell = self._barrier = self._joining = None
        self._running = []
        if finished:
            self._router.forget(session)
        if finished and barrier is not None and barrier.request.end:
            # A snapshot that cannot be read is kept for better code, but not past its client's close.
            self._context.writer.delete(uid, session.epoch)

        def answer() -> None:
            for queued in running:
                queued.requester.reply(queued.reply or FrameReply(last, uid))

        # A crash must not bring back a stream whose end has been reported.
        if barrier is not None:
            return self._context.writer.when_written(uid, answer)
        answer()

    def _reply(self, queued: _QueuedRequest, outcome: wire.Outcome) -> FrameReply:
        assert self._session is not None
        gap = (identity := self._session.identity).gap
        return FrameReply(outcome, identity.uid, gap[0] if gap and gap[1] == queued.seq else None)

    # For the router, to which this is an `AttachedClient`

    def greet(self, opened: wire.Opened) -> None:
        self._opened, self._next_seq = opened, opened.next_seq
        self._context.changed(self)

    def send(self, message: wire.Outcome | wire.PartialResult) -> None:
        for queued in [each for each in self._running if each.seq == message.seq]:
            if isinstance(message, wire.PartialResult):
                if queued.request.partials:
                    queued.requester.partial(message)
            elif queued is self._barrier:
                queued.reply = self._reply(queued, message)
            else:
                self._running.remove(queued)
                queued.requester.reply(self._reply(queued, message))
        self._context.changed(self)

    def set_reading(self, reading: bool) -> None:
        """The queue keeps to the window."""

    def dismiss(self, last: Farewell, finished: bool) -> None:
        self._farewell = last, finished
        self._context.changed(self)


class _ForwardedRequester(NamedTuple):
    queued: _QueuedRequest
    returned: Callable[[_QueuedRequest, FrameReply], None]

    def partial(self, partial: wire.PartialResult) -> None:
        self.queued.requester.partial(partial)

    def reply(self, reply: FrameReply) -> None:
        self.returned(self.queued, reply)


def _digest(request: FrameRequest) -> bytes:
    if request.start != "always":
        return b""
    return hashlib.sha256(request.options + (request.data or b"")).digest()
