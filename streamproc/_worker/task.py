"""One assignment of a session to this worker, from open or restore to release, as one coroutine."""

from __future__ import annotations

import enum
import logging
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from streamproc._protocol import link
from streamproc._worker import snapshots
from streamproc._worker.activity_table import note_partial
from streamproc._worker.batcher import Call
from streamproc._worker.context import WorkerContext
from streamproc._worker.faults import HANDLER_FAULTS, describe, is_out_of_memory, trace
from streamproc._worker.frame_queue import FrameQueue, QueuedFrame
from streamproc._worker.stopwatch import Stopwatch
from streamproc._worker.work_queue import Tenant, Work
from streamproc.errors import BadFrame, BadOptions, Cancelled, Overloaded, TooLarge
from streamproc.handler import Handler, Stream

logger = logging.getLogger("streamproc")

_BULK_FRAMES = 16
#: The router holds checkpointed results until they are committed, and every commit writes all that it
#: holds. To bound that, a stream waits for the store after this many bytes of them.
_CHECKPOINTED_BYTES = 2**21
#: A state that may be larger is saved on a thread, so that only its own stream waits.
_INLINE_SNAPSHOT_BYTES = 2**20

_UNSAVEABLE = (
    "the stream's state cannot be saved ({}); give the handler `snapshot` and `restore` methods "
    "that leave that part out, or set `recoverable = False`"
)


class Pause(enum.Enum):
    #: Until the router sends something.
    IDLE = enum.auto()
    #: Until the other streams have had their turn, if the slice is used up.
    SLICE = enum.auto()
    #: Until the quarantine lets the stream run alone.
    QUARANTINE = enum.auto()


# Reading a member off its class takes as long as a function call.
IDLE, SLICE, QUARANTINE = Pause


@types.coroutine
def _wait(reason: Pause | Work) -> Generator[Pause | Work, Any, Any]:
    return (yield reason)


class _AssignmentEnded(Exception):
    """The task must release its state and end. The reason is already in the outbox."""


class StreamTask:
    def __init__(self, context: WorkerContext, command: link.OpenStream, clock: Callable[[], float]) -> None:
        self.key, self.space = command.key, command.space
        self.tenant = Tenant(command.key, command.space)
        self.frames = FrameQueue(command.live, self._start_decoding if context.decodes else None)
        self.current: QueuedFrame | None = None
        #: The current step (the open, a frame or the close), and how many crashes it is suspected of.
        self.seq = link.OPENING
        self.crashes = 0
        #: The running `process` or `close`, whether it has awaited, and how many batched calls it has made.
        self.in_handler: Coroutine[Any, Any, Any] | Generator[Any, Any, Any] | None = None
        self.awaited = False
        self.calls = 0
        #: Model time since the last snapshot.
        self.seconds = 0.0
        #: The loop's time and its share of batches so far, and how much of that was optional.
        self.work = self.optional_work = 0.0
        self.real_time = command.live
        #: Whether it has had a frame here. Its open and first frame may do one-off work, such as compiling.
        self.is_warm = False
        #: Of the current frame, if it is timed.
        self.stopwatch: Stopwatch | None = None

        # The worker's bookkeeping.
        self.waits_for: Pause | Call[StreamTask] | Work | None = None
        self.scheduled = False
        self.since = self.cost = 0.0
        self.coroutine = self._run(command)

        self._close_command: link.CloseStream | None = None
        self._leave_at: int | None = None
        self._released = self._given_back = self._waits_for_store = False
        self._context, self._clock = context, clock
        self._handler = context.handler
        self.stream = Stream(command.stream_id, command.uid, self._emit, command.live)
        self._position = self._saved_position = command.position
        self._save_at, self._write_through = command.save_at, command.write_through
        self._skipped, self._answer_replays = command.skipped, command.answer_replays
        self._log_bytes = self._checkpointed_bytes = 0
        self._snapshot_size = sum(map(len, command.snapshot)) or context.snapshot_size
        self._known_parts = None if command.known_parts is None else set(command.known_parts)
        self._partials = 0

    @property
    def in_bulk(self) -> bool:
        """Whether so many frames are queued that throughput matters more than one result's delay."""
        return self.frames.backlog >= _BULK_FRAMES and not self.stream.live

    @property
    def interrupted(self) -> bool:
        """Whether the handler's coroutine is to be closed instead of resumed."""
        if self.in_handler is None:
            return False
        return self._released or (
            self.current is not None and bool(self.current.abort) and self._handler.recoverable
        )

    @property
    def is_ending(self) -> bool:
        """Whether somebody waits for it to leave this worker, or to give up its frame."""
        return self._released or self._leave_at is not None or self.interrupted

    def give_back(self) -> None:
        """End the assignment with no outcome for the current step. The router then has it run again."""
        self._released = self._given_back = True

    def interrupt(self) -> Exception:
        """Close the handler's coroutine, and return what to throw into the task's own."""
        assert self.in_handler is not None
        try:
            self.in_handler.close()
        except HANDLER_FAULTS:
            logger.exception("an interrupted frame of stream %r failed to clean up", self.stream.id)
        return Cancelled()

    @property
    def needs_own_batch(self) -> bool:
        """Whether a suspect's call must run in a batch alone, so that the next crash shows whose fault it is.

        Most crashes are nobody's fault. So after one, a long generation is kept apart for one call only.
        """
        return self.crashes > 1 or self.calls == 1

    @property
    def crashes_ahead(self) -> int:
        """The highest count of suspected crashes among the steps that have not begun."""
        close = self._close_command
        closing = close.crashes if close is not None and close.seq != self.seq else 0
        return max([closing, *(queued.frame.crashes for queued in self.frames.queue)])

    @property
    def will_call_again(self) -> bool:
        """A guess at whether the stream will make another batched call as soon as this one returns."""
        return self.calls > 1 or self.frames.backlog > 0

    def receive(self, command: link.Command) -> bool:
        """Returns whether the task should be resumed. Runs none of the handler's code."""
        if type(command) is link.RunFrame:
            self.frames.add(command, Stopwatch(command.sample, self._clock) if command.sample else None)
            return self.waits_for is IDLE
        if type(command) is link.CancelFrame:
            self._cancel(command)
        elif type(command) is link.StopFrame:
            if self.current is not None and self.current.frame.seq == command.seq:
                self.stream._stopping = True
            elif (queued := self.frames.find(command.seq)) is not None:
                queued.stopped = True
        elif type(command) is link.CloseStream:
            self._close_command = command
        elif type(command) is link.SaveAndRelease:
            self._leave_at = command.position
        elif type(command) is link.ChangeMode:
            self.stream.live = self.real_time = command.live
            self.frames.set_live(command.live)
        elif type(command) is link.Proceed:
            self._waits_for_store = False
        else:
            self._released = True
        waited = self.waits_for
        if type(waited) is not Work:
            return waited is IDLE or (type(waited) is Call and self.interrupted)
        # `decode` has no access to the state, so it can be abandoned. Other work may be using the state,
        # so the task waits for it, unless it can be cancelled before it starts.
        if waited.kind == link.DECODE and self.current is not None and (self._released or self.current.abort):
            waited.cancel()
            return True
        return waited.kind == link.THREAD and self.interrupted and waited.cancel()

    def _cancel(self, command: link.CancelFrame) -> None:
        if self.current is not None and self.current.frame.seq == command.seq:
            self.current.abort = self.current.abort or command.code
        else:
            self.frames.cancel(command.seq, command.code)
        if command.answered and command.seq == self.seq and self._state_is_in_use():
            self._context.post(link.StateInUse(self.key))

    def _state_is_in_use(self) -> bool:
        waited = self.waits_for
        if type(waited) is Work:
            return waited.kind != link.DECODE and waited.running()
        return type(waited) is Call and waited.running > 0

    async def _run(self, command: link.OpenStream) -> None:
        if self._begin(link.OPENING, command.crashes):
            await _wait(QUARANTINE)
        try:
            self.stream.state = self._open(command)
        except _AssignmentEnded:
            self.crashes = 0
            return self._context.outbox.append(link.Released(self.key))
        restored = bool(command.snapshot)
        del command
        try:
            if self._handler.recoverable and not restored:
                await self._save(None, "handler_error")
            self._ask_if_real_time()
            self._context.outbox.append(link.StreamOpened(self.key, self.real_time))
            await self._serve()
        except _AssignmentEnded:
            pass
        self.frames.clear()
        if type(self._handler).release is not Handler.release:
            self._context.flush()  # if it hangs, the router must know that nobody waits for it
        try:
            self._handler.release(self.stream.state)
        except HANDLER_FAULTS:
            logger.exception("release failed for stream %r", self.stream.id)
            self._context.check_device()
        # The stream and this task form a cycle, so the state is dropped now and not left to the collector.
        self.stream.state, self.crashes = None, 0
        # Every assignment ends with this event, after which the router may place another stream here.
        self._context.outbox.append(link.Released(self.key))

    def _begin(self, seq: int, crashes: int) -> bool:
        """Make this the current step. Returns whether it has to run in quarantine."""
        self.seq, self.crashes = seq, crashes
        self._context.row.show(link.TURN, self.key, seq)
        return crashes >= link.QUARANTINE_CRASHES

    def _open(self, command: link.OpenStream) -> Any:
        try:
            if command.snapshot:
                return snapshots.restore(self._handler, command.snapshot)
            return self._context.open(command)
        except HANDLER_FAULTS as error:
            if isinstance(error, Overloaded):
                raise self._report_lost("overloaded", error) from None
            if command.snapshot:
                raise self._report_lost(
                    "session_lost", error, "the handler cannot read the snapshot: {}"
                ) from None
            raise self._report_lost(
                "bad_options" if isinstance(error, BadOptions) else "handler_error", error
            ) from None

    def _ask_if_real_time(self) -> None:
        try:
            self.real_time = bool(self._handler.is_real_time(self.stream))
        except HANDLER_FAULTS as error:
            raise self._report_lost("handler_error", error, "is_real_time failed: {}") from None

    async def _serve(self) -> None:
        while not self._released:
            if self.crashes:
                self.crashes = 0
                self._context.flush()  # report that the suspect step passed, before the next one can crash
            if self._leave_at is not None and self._position >= self._leave_at:
                if self._position == self._saved_position or await self._save(None, may_stay=True):
                    return
                self._leave_at = None
                continue
            if self._waits_for_store:
                await _wait(IDLE)
            elif self.frames.queue:
                self.current = queued = self.frames.take()
                self.stream._stopping = queued.stopped
                if self._begin(queued.frame.seq, queued.frame.crashes):
                    await _wait(QUARANTINE)
                await self._answer(queued)
                del queued  # an idle stream must not hold a decoded frame
                self.is_warm = True
                if self._context.asks_if_real_time:
                    self._ask_if_real_time()
                if self.frames.queue and not self.awaited:
                    await _wait(SLICE)
            elif (close := self._close_command) is not None:
                if self._begin(close.seq, close.crashes):
                    await _wait(QUARANTINE)
                return await self._close(close.seq)
            else:
                await _wait(IDLE)

    async def _answer(self, queued: QueuedFrame) -> None:
        frame, handler = queued.frame, self._handler
        self.awaited, self.calls, self.stream._checkpoint = False, 0, False
        self.stopwatch = None if queued.abort == "dropped" else queued.stopwatch
        outcome = await self._apply(queued)
        if self._given_back:
            raise _AssignmentEnded
        self.current = None
        self._position = frame.seq + 1
        if type(outcome) is link.FrameDone:
            self._skipped = 0
            self._log_bytes += len(frame.data)
        elif isinstance(outcome, link.FrameFailed) and outcome.spoiled:
            self._report_times(outcome)  # first, since the router hears nothing under this key afterwards
            self._context.outbox.append(outcome)
            raise _AssignmentEnded
        else:
            self._skipped += frame.skipped + (queued.abort == "dropped")
        if handler.recoverable and (
            self.stream._checkpoint
            or self._write_through
            or self._position == self._save_at
            or self._position - self._saved_position >= handler.snapshot_frames
            # A snapshot that is larger than the log it replaces would save no memory.
            or (self._log_bytes >= handler.snapshot_bytes and self._log_bytes >= (self._snapshot_size or 0))
            or self.seconds >= handler.snapshot_seconds
        ):
            await self._save(outcome)
        else:
            self._context.outbox.append(outcome)
        if self.stopwatch is not None:
            self._report_times(outcome)

    def _report_times(self, outcome: link.FrameDone | link.FrameFailed) -> None:
        stopwatch, self.stopwatch = self.stopwatch, None
        if stopwatch is not None:
            self._context.outbox.append(stopwatch.report(self.key, outcome))

    async def _apply(self, queued: QueuedFrame) -> link.FrameDone | link.FrameFailed:
        frame, stream, recoverable = queued.frame, self.stream, self._handler.recoverable
        started = finished = False
        try:
            if not (queued.abort or self._released):
                if self._context.decodes:
                    decoding = queued.decoding or self._start_decoding(queued)
                    value = decoding.result() if decoding.done() else await _wait(decoding)
                else:
                    value = self._context.decode(frame.data)
            if queued.abort or self._released:
                return link.FrameFailed(self.key, frame.seq, queued.abort)
            stream.seq, stream.skipped = frame.seq, self._skipped + frame.skipped
            stream.backlog = backlog = self.frames.backlog if frame.backlog is None else frame.backlog
            self._partials = 0
            started, self.in_handler = True, self._handler.process(stream, value)
            if queued.stopwatch is not None:
                self.in_handler = queued.stopwatch.process(self.in_handler)
            result = await self.in_handler
            finished = True
            if stream._stopping:
                stream.checkpoint()  # a replay could not stop at the same point
            data = self._context.encode(result) if frame.backlog is None or self._answer_replays else b""
            return link.FrameDone(self.key, frame.seq, data, backlog, stream._checkpoint and recoverable)
        except HANDLER_FAULTS as error:
            if not isinstance(error, Cancelled):
                self._context.check_device()
            if self.interrupted:
                return link.FrameFailed(self.key, frame.seq, queued.abort, spoiled=True)
            if isinstance(error, BadFrame):
                # A batched method may refuse an item after `process` has touched the state.
                code, spoiled = "bad_frame", self.awaited and started and recoverable
            else:
                code = "too_large" if isinstance(error, TooLarge) else "handler_error"
                # If only encoding failed, the state is intact. It is kept if it cannot be rolled back.
                spoiled = started and (recoverable or not finished)
            details = trace(error) if code == "handler_error" else ""
            return link.FrameFailed(
                self.key,
                frame.seq,
                code,
                describe(error),
                details,
                spoiled,
                stream.backlog,
                is_out_of_memory(error),
            )
        finally:
            self.in_handler = None

    def _start_decoding(self, queued: QueuedFrame) -> Work:
        frame, decode = queued.frame, self._context.decode
        timed = queued.stopwatch.timed("decode", decode) if queued.stopwatch else decode
        return self._context.start(Work(link.DECODE, self.tenant, frame.seq, timed, frame.data))

    async def _close(self, seq: int) -> None:
        stream = self.stream
        stream.seq, stream.skipped, stream.backlog, stream._stopping = seq, self._skipped, 0, False
        try:
            self.in_handler = self._handler.close(stream)
            data = self._context.encode(await self.in_handler)
            self._context.outbox.append(link.StreamClosed(self.key, data))
        except HANDLER_FAULTS as error:
            if not self._released:
                raise self._report_lost("handler_error", error) from None
        finally:
            self.in_handler = None

    async def _save(
        self, outcome: link.Event | None, failure: str = "session_lost", may_stay: bool = False
    ) -> bool:
        """Take a snapshot. `outcome` is sent in the same message as `SnapshotTaken`, so the two agree.

        A failure ends the assignment, or with `may_stay` leaves that to the router and returns False.
        """
        context = self._context
        save = self.stopwatch.timed("snapshot", snapshots.save) if self.stopwatch else snapshots.save
        on_thread = self._snapshot_size is None or self._snapshot_size > _INLINE_SNAPSHOT_BYTES

        parts = snapshots.NewParts(self.key, self._known_parts, context.post_now)
        try:
            if on_thread:
                context.flush()
                arguments = self._handler, self.stream.state, parts.put
                await _wait(context.start(Work(link.SNAPSHOT, self.tenant, self.seq, save, *arguments)))
            else:
                save(self._handler, self.stream.state, parts.put)
        except HANDLER_FAULTS as error:
            if not may_stay:
                raise self._report_lost(failure, error, _UNSAVEABLE) from None
            context.outbox.append(link.SaveFailed(self.key, self._lost(failure, error, _UNSAVEABLE)))
            return False
        context.outbox += parts.finish()
        self._snapshot_size = context.snapshot_size = parts.size
        if self._known_parts is not None:
            self._known_parts = parts.digests
        self._saved_position, self._log_bytes, self.seconds = self._position, 0, 0.0
        if outcome is not None:
            context.outbox.append(outcome)
        if type(outcome) is link.FrameDone and (outcome.checkpoint or self._write_through):
            self._checkpointed_bytes += len(outcome.data)
        if self._checkpointed_bytes > _CHECKPOINTED_BYTES:
            self._waits_for_store, self._checkpointed_bytes = True, 0
        context.outbox.append(
            link.SnapshotTaken(self.key, self._position, self._skipped, self._waits_for_store, parts.manifest)
        )
        return True

    def _emit(self, data: Any) -> None:
        if self.interrupted:
            raise Cancelled("nobody waits for this frame any more")  # ends a thread that would emit for ever
        note_partial()
        queued = self.current
        if queued is not None and queued.frame.backlog is None:
            partial = link.FramePartial(
                self.key, queued.frame.seq, self._partials, self._context.encode(data)
            )
            self._partials += 1
            self._context.post(partial, len(partial.data))

    def _report_lost(self, code: str, error: BaseException, wording: str = "{}") -> _AssignmentEnded:
        self._context.outbox.append(self._lost(code, error, wording))
        return _AssignmentEnded()

    def _lost(self, code: str, error: BaseException, wording: str) -> link.StreamLost:
        self._context.check_device()
        details = "" if isinstance(error, BadOptions | Overloaded) else trace(error)
        return link.StreamLost(
            self.key, code, wording.format(describe(error)), details, is_out_of_memory(error)
        )
