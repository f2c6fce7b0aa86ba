"""One stream's life on the server: its states, and every transition between them.

Only this file changes a session, and the router follows its `state`. Its parts each keep one thing: `Ledger`
the frames and outcomes, `Assignment` the worker, `Attachment` the client, and `Persistence` the store.
"""

import math
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router import blame
from streamproc._router.assignment import Assignment
from streamproc._router.attachment import AttachedClient, Attachment, Last
from streamproc._router.context import SessionContext
from streamproc._router.ledger import Ledger
from streamproc._router.load import StreamLoad
from streamproc._router.log import GRACE_SECONDS, Entry
from streamproc._router.persistence import MAX_UNSAVED_FRAMES, Persistence
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.record import CodeVersion, Identity, Record
from streamproc._router.segment import Segment
from streamproc._router.states import (
    ASLEEP,
    ENDED,
    FORGOTTEN,
    LEAVING,
    PLACED,
    SAVING,
    TRANSITIONS,
    WAITING,
    WAKING,
    SessionState,
)
from streamproc._router.stream_stats import StreamStats
from streamproc._router.timing import TimedFrame
from streamproc._router.viewers import Viewer

#: A write-through session's outcomes are written with every commit, so few are kept for repeats.
_KEPT_BYTES = 2**18
_TOO_EARLY = "a client that adopts a stream must wait for `opened`, which says where its frames begin"
_DAMAGED = wire.error("session_lost", "the stored session is damaged")
_UNREAD = wire.error("session_lost", "the session's last answers were not read in time")


class ServerSession:
    def __init__(self, record: Record, pool: WorkerPool, context: SessionContext) -> None:
        restored, last = record.stored, wire.from_server(record.last) if record.last else None
        self.identity, self._pool, self._context = record.identity, pool, context
        self.state = ENDED if last else ASLEEP if restored else WAITING
        self._ledger = Ledger(record, pool.totals, context.history, context.clock())
        self._log, self._outcomes = self._ledger.log, self._ledger.outcomes
        self._persistence = Persistence(record, context.store)
        self._attachment = Attachment(
            self._log, self._outcomes, self._persistence, record.identity.window, context.limits, restored
        )
        self._assignment: Assignment | None = None
        #: The worker that it is on, or was on last, and since when.
        self.worker: str | None = None
        self.placed_at = 0.0
        self._active_at = context.clock()
        #: About the longest of the client's recent pauses between frames. None before its first frame.
        self.usual_pause: float | None = None
        self._opening = Entry(link.OPENING)
        self._closing: Entry | None = None
        self._last: Last | None = last if isinstance(last, Last) else None
        #: Its last message, if the handler or a frame was the cause.
        self._fault: wire.Failure | None = None
        #: Whether the handler's `open` has made a state, and whether that can be saved to move or sleep.
        self._has_state, self.recoverable = restored, True
        #: Whether it is to sleep once all its frames are in a snapshot. Another frame calls that off.
        self.sleepy = False
        #: Whether its state could not be saved when it last tried to leave its worker.
        self._save_failed = False
        #: Its identity before an unfinished adoption. The store keeps this one, so that a crash undoes that.
        self._before_adoption: Identity | None = None
        self._blame = blame.Blame(context.limits)
        #: The worker that had no room to restore it. It waits for `retry`.
        self.refused_by: Slot | None = None
        #: The worker that it is to go to, once it has left its own or its snapshot has come from the store.
        self.preferred: Slot | None = None
        self.load = StreamLoad(record.identity.live)

    @property
    def attached(self) -> bool:
        return self._attachment.client is not None

    @property
    def busy(self) -> bool:
        """Whether it has a frame, an `open` or a `close` that no worker has finished."""
        owed = self._log.settled < self._log.next_seq or self._closing is not None or not self._has_state
        return owed and self._last is None

    @property
    def epoch(self) -> int:
        return self._persistence.epoch

    @property
    def answered(self) -> int:
        return self._outcomes.count

    @property
    def next_seq(self) -> int:
        return self._log.next_seq

    @property
    def shown(self) -> int:
        """How many frames have an outcome that may be sent."""
        return self._outcomes.visible_count

    @property
    def _writes_through(self) -> bool:
        return self.identity.write_through and self._persistence.on

    @property
    def resumable(self) -> bool:
        return self._attachment.resumable

    @property
    def watched(self) -> bool:
        return bool(self._ledger.viewers.viewers)

    @property
    def idle(self) -> bool:
        """Whether it could sleep now."""
        if self.attached and self._save_failed and self.quiet_seconds <= self._context.limits.idle_seconds:
            return False
        return self.recoverable and not (self.busy or (self.attached and not self._attachment.greeted))

    @property
    def has_had_a_turn(self) -> bool:
        """Whether it has had a frame answered on its present worker, and could leave that."""
        answered_before = self._assignment.answered_before if self._assignment else math.inf
        return self.recoverable and self.answered > answered_before

    @property
    def unanswered(self) -> int:
        return max(self._log.next_seq - self._outcomes.count, self.busy)

    @property
    def waits_for_store(self) -> bool:
        persistence, attachment = self._persistence, self._attachment
        if self.state in (SAVING, WAKING) and (self.busy or attachment.detaching):
            return persistence.on
        if persistence.loading:
            return persistence.on
        unsaved = persistence.durable is None or self._outcomes.holds_back or attachment.adopting
        return (persistence.on and unsaved) or persistence.ending

    @property
    def has_unsaved_answers(self) -> bool:
        """Whether a store that outlasts the server lacks frames that were answered."""
        return self._persistence.on and (self._persistence.durable or 0) < self._outcomes.count

    @property
    def code_to_replay(self) -> CodeVersion | None:
        """The code that answered the frames which a new worker would have to replay, if there are any."""
        log, answered = self._log, self._outcomes.count
        replays = log.next_seq < answered or log.has_results_below(answered)
        return self._persistence.unsaved.code if replays else None

    @property
    def log_bytes(self) -> int:
        return self._log.size + self._outcomes.size + len(self.identity.options)

    @property
    def kept_result_bytes(self) -> int:
        return self._log.result_bytes

    @property
    def held_bytes(self) -> int:
        """The memory that it takes after it has ended."""
        final = len(self._last.data) if isinstance(self._last, wire.Closed) else 0
        return self.log_bytes + final

    @property
    def is_worth_keeping(self) -> bool:
        """Of an ended one: whether a client is there, or could resume it and find nothing in the store."""
        return self.attached or (self._attachment.has_token and not self._persistence.record_is_kept)

    @property
    def is_opening(self) -> bool:
        return not self._has_state

    @property
    def adoptable(self) -> bool:
        return self._has_state and self._closing is None

    def describe(self) -> dict[str, Any]:
        place = {
            "state": "waiting" if self.state is WAKING else self.state.name.lower(),
            "worker": self._assignment.slot.id if self._assignment else None,
            "attached": self.attached,
        }
        return self.identity.describe() | place | self._ledger.describe(self._context.clock())

    @property
    def stats(self) -> StreamStats:
        return self._ledger.stats

    def segment(self, until: int | None = None) -> Segment:
        """Its snapshot, and the frames since."""
        until = self._log.next_seq if until is None else min(until, self._log.next_seq)
        return Segment.of(self.identity, self._persistence.unsaved.code, self._log, until, self.answered)

    @property
    def quiet_seconds(self) -> float:
        return self._context.clock() - self._active_at

    # Transitions

    def _become(self, state: SessionState) -> None:
        assert state in TRANSITIONS[self.state], f"a session cannot go from {self.state} to {state}"
        self.state = state

    def attach(self, client: AttachedClient, ack: int | None, store_error: str) -> None:
        """Send the client the outcomes from `ack` on. Raises a refusal, having disturbed nothing."""
        first, count, persistence = self._outcomes.first, self._outcomes.count, self._persistence
        ack = first if ack is None else ack
        if ack < first:
            raise errors.SessionLost(f"ack is {ack}, but the outcomes before {first} are no longer kept")
        # After a crash the client is ahead of the snapshot, and sends the frames between them again.
        if ack > max(count, persistence.unsaved.answered_below):
            raise errors.BadMessage(f"ack is {ack}, but there have been only {count} outcomes")
        # With a shared store a client comes back because no other gateway is better off. It may wait here.
        trouble = persistence.error or ("" if persistence.shared else store_error)
        if trouble and self.waits_for_store:
            raise errors.Unavailable(trouble)
        self._attachment.attach(client, ack)
        self.keep_alive()
        if persistence.unsaved.used_below > self._log.next_seq:
            persistence.resumed_at = ack
        if self.state is ASLEEP and not persistence.asleep:
            self._wake()  # it was awake when its server died

    def join(self, client: AttachedClient) -> None:
        """Carry a write-through session on. The store has all that its earlier clients have seen."""
        if self._persistence.error and self._persistence.on:
            raise errors.Unavailable(self._persistence.error)
        # An adoption that is not finished has yet to work out what the stream may lack.
        if self._persistence.unsaved.used_below and not self._before_adoption:
            self._persistence.rule_out_unsaved(0, 0)
        self._attachment.join(client, self._outcomes.visible_count)

    def adopt(self, client: AttachedClient, new: Identity) -> None:
        """Give the stream to a client that has none of its frames. The old token stops working."""
        if self.recoverable:
            self._before_adoption = self._before_adoption or self.identity
        taken = {field: getattr(new, field) for field in ("token", "nonce", "live", "write_through")}
        self.identity = replace(self.identity, adopted=True, **taken)
        if self._assignment is None and new.live:
            self.load = StreamLoad(real_time=True)
        self._note_frames_owed()
        self._outcomes.rewind(self._log.next_seq)
        self._attachment.adopt(client)
        self.sleepy = False
        self.keep_alive()

    def sleep(self) -> None:
        """Go to the store once all its frames are answered, unless another frame comes first."""
        self.sleepy = self.recoverable

    def advance(self) -> None:
        """Take the next step towards sleeping, waking or an adoption, if one is due."""
        state, persistence = self.state, self._persistence
        if state is ASLEEP:
            # No frame can run before the adoption's own commit, so that one may as well mark it as awake.
            if self._before_adoption and self._log.snapshot:
                self._become_awake()
                self.advance()
            elif (
                self.busy or self._before_adoption or (self._attachment.detaching and not persistence.asleep)
            ):
                self._wake()
        elif state is SAVING:
            # A frame waits for the commit, unless the commit protects nothing or may never come.
            if self._before_adoption or (self.busy and (persistence.error or not persistence.on)):
                self._become_awake()
                if persistence.on:
                    self._write_record()
                self.advance()
        elif state in (WAITING, PLACED, LEAVING) and self._wants_a_snapshot:
            if self._log.position < self._log.next_seq:
                return self.leave()
            if self._assignment is not None:
                self._unplace(self._assignment, worker_has_let_go=False)
            self._hand_over() if self._before_adoption else self._fall_asleep()

    @property
    def _wants_a_snapshot(self) -> bool:
        return (self.sleepy or bool(self._before_adoption)) and self.recoverable and not self.busy

    def _fall_asleep(self) -> None:
        self._become(SAVING)
        self._note_frames_owed()
        self._write_record()

    def _note_frames_owed(self) -> None:
        """After a crash, a client may leave before it has sent all its answered frames again."""
        if (answered := self._outcomes.count) > self._log.next_seq:
            self._persistence.note_unsaved(answered, answered)

    def _wake(self) -> None:
        self._become(WAKING)
        if self.code_to_replay is None and (latest := self._pool.deployments.latest):
            self._persistence.note_code(latest.version)
        self._persistence.wake(read=not self._log.snapshot)

    def _hand_over(self) -> None:
        """The snapshot has all the old client's frames. The adopter starts at a `seq` never used."""
        persistence = self._persistence
        start, gap = persistence.adopters_start(self._log.position, self.identity.gap)
        if gap is not None:
            self._context.warn(self.identity.name, f"was adopted, and may lack frames from {gap[0]} on")
        self.identity, self._before_adoption = replace(self.identity, gap=gap), None
        self._ledger.restart_at(start)
        persistence.rule_out_unsaved(0, 0)
        if persistence.on:
            self._write_record()
        self.advance()

    def lose_unsaved_frames(self) -> None:
        """No worker runs the code that answered them. Fall back to the snapshot, for a client to adopt."""
        log, latest = self._log, self._pool.deployments.latest
        reason = (
            f"the frames from {log.position} on were answered by version {self.code_to_replay} "
            f"of the handler, and cannot be replayed through {latest and latest.version}; "
            "the state before them is kept, and can be adopted"
        )
        self._context.warn(self.identity.name, f"has lost frames: {reason}")
        if not self._before_adoption:  # an adopter is told in its greeting
            self.dismiss(wire.error("session_lost", reason))
        answered = self._outcomes.count
        self._persistence.note_unsaved(max(log.next_seq, answered + self.identity.window + 1), answered)
        self._ledger.restart_at(log.position)
        self._closing, self.sleepy = None, not self._before_adoption
        self.advance()

    def evict(self) -> None:
        """Leave this process's memory. Whoever wants it next reads it from the store."""
        self._become(FORGOTTEN)
        self._persistence.release()

    def place(self, slot: Slot, preferred: Slot | None) -> None:
        """If parts of its snapshot are in the store, this only asks for them. Call again after `loaded`."""
        if missing := self._log.missing_parts():
            self.preferred = preferred
            return self._persistence.load(missing)
        self.preferred = None
        if self._has_state and not slot.recoverable:
            reason = wire.error("session_lost", "the handler's new code is not recoverable")
            return self.end(reason, keep_record=True)
        self._become(PLACED)
        self.recoverable = slot.recoverable
        self._persistence.set_recoverable(slot.recoverable)
        self._assignment = Assignment(
            slot,
            slot.enter(self.identity.name, self.load),
            self.identity,
            self._log,
            self._outcomes.count,
            self._opening.crashes,
            self._writes_through,
        )
        self.worker, self.placed_at = slot.id, self._context.clock()
        self.note_code(slot)
        self._log.parts.trim()
        if self._closing is not None:
            self._assignment.close(self._closing)
        if slot.draining or self._wants_a_snapshot:
            self.leave()

    def note_code(self, slot: Slot) -> None:
        """Its frames are answered by this worker's code from now on."""
        if self._persistence.note_code(slot.version) and self._has_state:
            self._write_record()

    def leave(self, to: Slot | None = None) -> None:
        """Move off its worker, if it is on one and can, with all its answered frames in a snapshot."""
        if to is not None or self.state is PLACED:
            self.preferred = to
        if self.state is PLACED and self._assignment is not None and self.recoverable:
            self._become(LEAVING)
            self._assignment.leave(min(self._outcomes.count, self._log.next_seq))

    def _stay(self, assignment: Assignment, cause: link.StreamLost) -> None:
        """Its state cannot be saved. That ends it only if it has to move."""
        message = self._explain(cause)
        is_leaving = self._attachment.detaching or self._before_adoption or not self.attached
        if self._save_failed or is_leaving or assignment.slot.draining:
            return self._end_by_fault(wire.error(cause.code, message), keep_record=True)
        self._context.warn(self.identity.name, f"stays on its worker: {cause.message}")
        self._become(PLACED)
        self.sleepy, self._save_failed = False, True
        assignment.take_snapshot()

    def _unplace(self, assignment: Assignment, worker_has_let_go: bool) -> None:
        """Start over from the snapshot."""
        self._become(WAITING)
        self._assignment = None
        assignment.end(worker_has_let_go)

    def leave_now(self) -> None:
        if self.state is LEAVING and self._assignment is not None:
            self._unplace(self._assignment, worker_has_let_go=False)

    def try_elsewhere(self) -> None:
        """Its step failed through no fault of its own. It waits for `retry`, and then runs that again."""
        assert self._assignment is not None
        self.refused_by = self._assignment.slot
        self._unplace(self._assignment, worker_has_let_go=False)

    def retry(self) -> None:
        self.refused_by = None

    def worker_crashed(self, running: list[link.Step]) -> None:
        assert self._assignment is not None
        consequence = self._blame.crash(self._progress(self._assignment), running, self._context.clock())
        self._unplace(self._assignment, worker_has_let_go=True)
        self._apply(consequence)

    def inspect(self, step: link.Step) -> bool:
        """Give up a step that has run too long. Returns whether anybody was still waiting for it."""
        assert self._assignment is not None
        if (progress := self._progress(self._assignment)).has_given_up(step):
            return False
        self._apply(self._blame.overrun(progress, step, self._context.clock()))
        return True

    def _progress(self, assignment: Assignment) -> blame.Progress:
        return blame.Progress(
            key=assignment.key,
            expected=assignment.expected,
            answered=self._outcomes.count,
            opening=self._opening,
            log=self._log,
            closing=self._closing,
            has_state=self._has_state,
            recoverable=self.recoverable,
        )

    def _apply(self, consequence: blame.Consequence) -> None:
        if isinstance(consequence, Entry):
            self.cancel(consequence.seq, "worker_crashed")
            what = (
                f"gives up a frame (uid {self.identity.uid}, seq {consequence.seq}): it {consequence.fault}"
            )
            self._context.warn(self.identity.name, what)
        elif consequence is not None:
            self._end_by_fault(consequence)

    def _end_by_fault(self, fault: wire.Failure, keep_record: bool = False) -> None:
        if self._last is None:
            self.stats.count_failure(fault, self._context.clock())
            self._fault = fault
        self.end(fault, keep_record)

    def _remember(self, until: int, end: wire.Failure | None = None) -> None:
        """Give the history the frames before `until`, which the log is about to let go."""
        if self.recoverable:
            segment = self.segment(until)
            segment.end, segment.closing = end, end is not None and self._closing is not None
            history, store = self._context.history, self._context.store
            if missing := history.add(segment, self.stats, self._pool.keep_seconds):
                store.read_parts(self.identity.uid, missing, partial(history.add_parts, segment))

    def end(self, last: Last, keep_record: bool = False) -> None:
        """`keep_record` leaves the snapshot in the store, for a later server or for code that can read it."""
        if self._last is None:
            self._stop(last, keep_record)
            # Until the store has the end, another gateway could carry the session on, and end it otherwise.
            if self._persistence.shared and self._attachment.has_token and not keep_record:
                self._write_record()
            self.deliver()

    def _stop(self, last: Last, keep_record: bool) -> None:
        if self.stats.has_failed:
            self._remember(self._log.next_seq if self._fault else self._outcomes.count, self._fault)
        self._become(ENDED)
        self._last = last
        if keep_record:
            self._persistence.keep_record()
        assignment, self._assignment = self._assignment, None
        if assignment is not None:
            assignment.end(worker_has_let_go=False)
        # Failures that wait for a snapshot would hold back the end, since there will be no more snapshots.
        self._outcomes.release_from(self._log.position)
        self._log.cut([], self._log.next_seq, 0)
        self.keep_alive()

    def discard(self, reason: wire.Failure, keep_record: bool = False) -> None:
        """End now, whatever the client has yet to read."""
        self.dismiss(reason)
        if self._last is None and self.state is not FORGOTTEN:
            self._stop(reason, keep_record)
            self.deliver()
        self.forget(reason)

    def forget(self, reason: wire.Failure = _UNREAD) -> None:
        if self.state is FORGOTTEN:
            return
        self._become(FORGOTTEN)
        self.dismiss(reason)
        assert self._last is not None
        self._ledger.viewers.dismiss(reason if self._persistence.ending else self._last)
        self._persistence.delete()

    def give_up_name(self) -> None:
        """A new session takes this ended one's name, and a state folder holds one record for each name."""
        if not self._persistence.shared:
            self._persistence.delete(even_if_kept=True)

    # The client

    def submit(self, frame: wire.Frame, stopping: bool) -> float | None:
        """Returns the frame's deadline, if it has one."""
        if self._attachment.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._attachment.acknowledge(frame.ack)
        if self.identity.write_through:
            self._attachment.forget_sent(_KEPT_BYTES)
        if frame.seq < self._log.next_seq or self._last is not None or stopping:
            return None
        persistence, now = self._persistence, self._context.clock()
        if frame.seq >= persistence.seq_limit and frame.seq == self._log.next_seq:
            raise errors.Unavailable(f"the store has saved none of the last {MAX_UNSAVED_FRAMES} frames")
        entry = self._ledger.accept(frame, self._closing is not None, now)
        if frame.seq >= self._ledger.next_sample or self._context.sampler.trace_ratio is not None:
            sampler = self._context.sampler
            traceparent = sampler.trace(self.identity.name.space, frame.traceparent, now)
            self._ledger.sample(entry, sampler, self._pool.placed, traceparent)
        # An `open` may be a stale one that came late. A frame behind it shows that its `ack` was current.
        if (ack := persistence.resumed_at) is not None:
            persistence.rule_out_unsaved(ack + self.identity.window + 1, ack)
        self.usual_pause = max(now - self._active_at, (self.usual_pause or 0) / 2)
        self._active_at, self.sleepy, self._save_failed = now, False, False
        if self._assignment is not None:
            self._assignment.send_frame(entry, frame.seq < self._outcomes.count)
        self._attachment.pace()
        return entry.deadline

    def cancel(self, seq: int, code: str = "cancelled") -> None:
        entry = self._ledger.give_up(seq, code, self._context.clock()) if self._last is None else None
        if entry is not None and self._assignment is not None:
            self._assignment.cancel(entry)

    def stop(self, seq: int) -> None:
        entry = self._ledger.stop(seq) if self._last is None else None
        if entry is not None and self._assignment is not None:
            self._assignment.stop(entry)

    def close(self) -> None:
        if self._last is not None or self._closing is not None:
            return
        if self._attachment.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._ledger.check_complete("close")
        self._closing = Entry(self._log.next_seq)
        if self._assignment is not None:
            self._assignment.close(self._closing)

    def begin_detach(self, ack: int) -> None:
        """The client is leaving, and is told once the store has the state after all its frames."""
        if self._attachment.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._ledger.check_complete("detach")
        self._attachment.acknowledge(ack)
        self._attachment.detaching, self.sleepy = True, self.recoverable
        self._persistence.rule_out_unsaved(0, 0)

    def give_up_frames(self) -> bool:
        """Cancel the frames that have no outcome. False if that would not leave the session idle."""
        for seq in range(self._outcomes.count, self._log.next_seq):
            self.cancel(seq)
        return self.recoverable and self.adoptable

    def outcome(self, seq: int) -> wire.Outcome | None:
        """None if it is no longer kept, or may not be shown yet."""
        return self._outcomes.find(seq)

    def acknowledge(self, ack: int) -> None:
        self._attachment.acknowledge(ack)

    def keep_alive(self) -> None:
        self._active_at = self._context.clock()

    def detach(self) -> None:
        self._attachment.detach()

    def dismiss(self, reason: wire.Failure) -> None:
        """Send the client away, if there is one. The session stays, for a resume."""
        if self.attached:
            self._attachment.dismiss(reason)
            self.keep_alive()

    def deliver(self) -> None:
        """Send the viewers and the client whatever may go now."""
        if self._persistence.shared and self._persistence.in_doubt(self._context.clock()):
            return
        last = None if self._persistence.ending else self._last
        if self._ledger.viewers.viewers:
            self._ledger.viewers.show(last)
        attachment = self._attachment
        if attachment.client is None:
            return
        if not attachment.greeted:
            if not self._may_greet():
                return self.dismiss(last) if isinstance(last, wire.Failure) else None
            if attachment.adopting and self._assignment is not None and not self.recoverable:
                self._assignment.change_mode(self.identity.live)
            attachment.greet(self.identity, self._assignment.slot.id if self._assignment else None)
        attachment.send_outcomes()
        if last is not None and not attachment.cursor.behind:
            attachment.dismiss(last, finished=True)
            self.keep_alive()
        elif attachment.detaching and not (self.busy or attachment.cursor.behind) and self._is_fully_stored:
            attachment.dismiss(wire.Detached())
            self.keep_alive()

    @property
    def _is_fully_stored(self) -> bool:
        """Whether the store has all that it ever will of the frames so far."""
        return (self.state is ASLEEP and self._persistence.asleep) or not self.recoverable

    def _may_greet(self) -> bool:
        # A token is given out only for a session that a restart would find again.
        if not self._has_state or (self._persistence.on and self._persistence.durable is None):
            return False
        if not self._attachment.adopting:
            return True
        # An adopter could not send the earlier frames again, so they have to be in a committed snapshot.
        committed = not (self._before_adoption or self._persistence.pending or self.busy)
        return committed and self.state in (PLACED, ASLEEP)

    # Viewers

    def watch(self, viewer: Viewer) -> None:
        self._ledger.viewers.add(viewer)

    def unwatch(self, viewer: Viewer) -> None:
        self._ledger.viewers.remove(viewer)

    # The worker

    def hear(self, event: link.StreamEvent, now: float) -> None:
        assignment = self._assignment
        assert assignment is not None
        # By far the most frequent event, so it goes first and by the shortest way.
        if type(event) is link.FrameDone:
            return self._done(assignment, event, now)
        match event:
            case link.FramePartial():
                if event.seq >= self._outcomes.count:
                    self._attachment.send_partial(self._ledger.partial(event))
            case link.FrameFailed():
                self._failed(assignment, event, now)
            case link.FrameTimed():
                timed = TimedFrame(
                    self.identity, assignment.slot.id, event, self._ledger.count_times(event, now)
                )
                for observer in self._context.sampler.observers:
                    observer(timed)
            case link.SnapshotPiece():
                assignment.add_piece(event)
            case link.SnapshotTaken():
                self._saved(assignment, event)
            case link.StreamOpened():
                self._has_state, self._active_at = True, now
                assignment.expect(self._log.position)
                self._opening.clear_suspicion()
                self.deliver()
            case link.Released():
                self._unplace(assignment, worker_has_let_go=True)
            case link.StateInUse():
                self._unplace(assignment, worker_has_let_go=False)
            case link.SaveFailed():
                self._stay(assignment, event.cause)
            case link.StreamClosed():
                self.end(wire.Closed(Raw(event.data)))
            case link.StreamLost(code="overloaded") if self._has_state:
                self.refused_by = assignment.slot
            case link.StreamLost(code="overloaded"):
                self.end(wire.error(event.code, event.message, retry_after=1.0))
            case link.StreamLost(code="bad_options"):
                self.end(wire.error(event.code, event.message))
            case link.StreamLost():
                self._end_by_fault(wire.error(event.code, self._explain(event)), event.code == "session_lost")

    def _done(self, assignment: Assignment, event: link.FrameDone, now: float) -> None:
        assignment.expect(event.seq + 1)
        self._active_at = now
        if not self._ledger.succeed(event, self._persistence.on, self.identity.write_through, now):
            self._unplace(assignment, worker_has_let_go=False)
        self._answered()

    def _failed(self, assignment: Assignment, event: link.FrameFailed, now: float) -> None:
        seq, code = event.seq, event.code
        entry, message, cause = self._log.settle(seq), self._explain(event), event.message or code
        assignment.expect(seq + 1)
        self._active_at = now
        if seq >= self._outcomes.count:
            entry.backlog = event.backlog
            self._ledger.fail(entry, code, message, self._writes_through, now)
        elif not entry.abort:  # it had a result the first time, so the state cannot be rebuilt
            return self._end_by_fault(wire.error("session_lost", f"frame {seq} failed in a replay: {cause}"))
        if event.spoiled and not self.recoverable:
            reason = f"frame {seq} failed, and the handler is not recoverable: {cause}"
            return self.end(wire.error("session_lost", reason))
        if event.spoiled:
            self._unplace(assignment, worker_has_let_go=True)
        elif code == "dropped" != entry.abort:  # the router has answered otherwise, so `skipped` is one off
            self._unplace(assignment, worker_has_let_go=False)
        self._answered()

    def _answered(self) -> None:
        if not self.recoverable:
            self._log.cut([], self._log.settled, 0)
        if self.sleepy or self._before_adoption:
            self.advance()
        self.deliver()
        if self._attachment.has_left_too_much_unread:
            limit = self._context.limits.max_unread_bytes
            self.discard(wire.error("too_large", f"unread results passed the limit of {limit} bytes"))

    def _explain(self, event: link.FrameFailed | link.StreamLost) -> str:
        seq = event.seq if isinstance(event, link.FrameFailed) else self._log.settled
        return self._context.explain(self.identity, seq, self.worker, event)

    # The store, and time

    def _saved(self, assignment: Assignment, event: link.SnapshotTaken) -> None:
        self._remember(event.position)
        pieces, parts = assignment.take_snapshot()
        self._log.cut(pieces or [event.manifest], event.position, event.skipped, parts)
        if self._wants_a_snapshot and event.position == self._log.next_seq:
            return self.advance()  # which writes the record
        if event.waits:
            assignment.wait_at(event.position)
        if self._persistence.on:
            self._write_record()
        else:
            assignment.proceed(event.position)

    def _write_record(self) -> None:
        log, last = self._log, b"" if self._last is None else wire.encode(self._last)
        position = self._outcomes.count if last else log.position
        record = Record(
            identity=self._before_adoption or self.identity,
            position=position,
            skipped=log.skipped,
            outcomes=[] if self._attachment.adopting else self._outcomes.encoded_before(position),
            snapshot=log.snapshot,
            epoch=self.epoch,
            last=last,
            asleep=self.state is SAVING,
            unsaved=self._persistence.unsaved,
            keep_seconds=self._pool.keep_seconds,
            parts=log.parts.unsaved(),
        )
        self._persistence.save(record)

    def committed(self, record: Record) -> None:
        self._persistence.committed(record)
        self._outcomes.release(record.position)
        # A store that ends with the server has only sleeping sessions, so an awake one keeps all its parts.
        if self._persistence.on and self._log.parts.size:
            self._log.parts.note_saved(record.position)
            if self._assignment is not None:
                self._log.parts.trim()
        if self._assignment is not None:
            self._assignment.proceed(record.position)
        if self.state is SAVING and self._persistence.pending is None:
            self._become(ASLEEP)
            if not self.busy:
                self.drop_snapshot()
        self.deliver()

    def drop_snapshot(self) -> None:
        if self.state is ASLEEP:
            self._log.drop_snapshot()

    def woken(self, snapshot: list[bytes]) -> None:
        """`snapshot` is empty if it was not asked for, or if the store has none that can be trusted."""
        if self.state is not WAKING:
            return
        if not (snapshot := snapshot or self._log.snapshot):
            return self.end(_DAMAGED, keep_record=True)
        self._log.snapshot = snapshot
        self._become_awake()

    def _become_awake(self) -> None:
        self._become(WAITING)
        self._leave_temporary_store()

    def loaded(self, parts: dict[bytes, bytes] | None) -> None:
        """The store's answer to `load`: None if a part is gone, or cannot be trusted."""
        self._persistence.loaded()
        if self.state is WAITING and self._log.missing_parts():
            if parts is None:
                return self.end(_DAMAGED, keep_record=True)
            self._log.parts.add(parts)
            self._leave_temporary_store()

    def _leave_temporary_store(self) -> None:
        if not (self._persistence.on or self._log.missing_parts()):
            self._log.parts.note_deleted(self._log.position)
            self._persistence.delete()

    def not_committed(self, message: str) -> None:
        """Its record does not fit in a store that works."""
        self._persistence.not_committed(message)
        if self.waits_for_store:
            self.dismiss(wire.error("unavailable", message))

    def send_away(self, reason: wire.Failure) -> None:
        """Dismiss the client, unless that would lose it the session."""
        if self._attachment.can_be_sent_away:
            self.dismiss(reason)

    def tick(self, now: float) -> None:
        self._ledger.tick(self._pool.placed, now)
        self.load.note_lag(self._ledger.lag(now), now)

    def enforce_deadlines(self, now: float) -> float:
        """Give up the frames that are overdue, answer those that the worker has not, and return when next."""
        following = math.inf
        for entry in self._log.since(self._outcomes.count):
            if entry.deadline is None or self._last is not None:
                continue
            if entry.deadline <= now and not entry.abort:
                self.cancel(entry.seq, "deadline")
            elif entry.deadline <= now and entry.seq == self._outcomes.count and self._may_answer_early:
                self._answer_for_the_worker(entry)
                continue
            following = min(following, entry.deadline if entry.deadline > now else now + GRACE_SECONDS)
        return following

    @property
    def _may_answer_early(self) -> bool:
        """The frame may have run, so a roll-back must be possible. And the store must not say asleep."""
        return self.recoverable and self.state in (WAITING, PLACED, LEAVING)

    def _answer_for_the_worker(self, entry: Entry) -> None:
        self._ledger.fail(entry, entry.abort, "", self._writes_through, self._context.clock())
        if self._assignment is not None:
            self._assignment.cancel(entry, answered=True)
        self.deliver()

    @property
    def can_stop(self) -> bool:
        """Whether a server that is stopping has answered, sent and saved all that it can of this session."""
        unsaved = self._persistence.on and self.state is not ASLEEP and not self._persistence.error
        return not (self.busy or unsaved or (self.attached and self._attachment.cursor.behind))
