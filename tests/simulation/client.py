"""A user of the real `SessionCore`, who checks every answer against the reference."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from streamproc._client.core import SessionCore
from streamproc._client.reply import Reply
from streamproc._protocol import codec
from tests.simulation.ledger import BAD, Reference, mix
from tests.simulation.network import Link

#: What a first open may be refused with, while the server is full, stopping or without a disk or a worker.
REFUSALS = ("overloaded", "shutting_down", "unavailable")
LOSSES = {"session_lost", "idle", "shutting_down"}
BACKOFF_SECONDS = 0.05


@dataclass
class Sent:
    frame: dict
    reply: Reply
    keep: bool
    deadline: float
    #: Frames that the client itself dropped just before it.
    skipped: int = 0
    cancelled: bool = False
    overtaken: bool = False


class Client:
    def __init__(self, world, id, live, reopen, ballast, adopt=False):
        self.world = world
        self.id = id
        self.start = next(world.numbers)
        self.core = SessionCore(codec.encode({"start": self.start, "ballast": ballast}), live, reopen, adopt)
        self.dead = self.wants_to_detach = False
        self.link = None
        #: What the user has yet to submit: each frame's kind, timeout and `keep`.
        self.script = deque()
        self.wants_to_end = False
        self.unanswered = deque()
        #: For each outcome so far, "result" or the error's code.
        self.outcomes = []
        self._reference = self._token = None
        self._seq = self._skipped = 0
        self._dial_at = 0.0

    @property
    def done(self):
        return self.core.done or self.dead

    def moves(self):
        core = self.core
        if self.done:
            return
        if self.link is None and not core.dormant and self.world.now >= self._dial_at:
            yield self._dial
        if self.script and core.has_room(self.world.FRAME_BYTES):
            yield self._submit
        if self.wants_to_end and not self.script and not core.ending:
            yield self._end

    # The user

    def send(self, *kinds, timeout=None):
        self.script += [(kind, timeout, False) for kind in kinds]

    def _submit(self):
        kind, timeout, keep = self.script.popleft()
        frame = {"kind": kind, "number": next(self.world.numbers)}
        self.world.fatal_frames[self.id] += BAD.get(kind) == "worker_crashed"
        deadline = math.inf if timeout is None else self.world.now + timeout
        sent = Sent(frame, self.core.submit(codec.encode(frame), timeout, keep), keep, deadline)
        if self.unanswered:
            last = self.unanswered[-1]
            last.overtaken = True
            if last.reply.seq is None:
                assert self.core.live and not last.keep, "the client dropped a frame that it had to keep"
                self.world.reach("the client dropped a frame")
                sent.skipped = self.unanswered.pop().skipped + 1
        self.unanswered.append(sent)
        self._flush()

    def _end(self):
        if not self.wants_to_detach:
            self.world.closed.add(self.id)
        self.core.detach() if self.wants_to_detach else self.core.end()
        self._flush()

    def cancel(self, sent):
        sent.cancelled = True
        self.core.cancel(sent.reply)
        self._flush()

    def abort(self, reason):
        self.world.excuse(self.id, reason.code)
        self.core.abort(reason)
        self._flush()

    def die(self):
        self.dead = True
        if self.link is not None:
            self.world.cut(self.link, "client")

    # The connector

    def _dial(self):
        self.link = Link(self.world, self, self.world.random.choice([1, 3, math.inf, math.inf]))
        self.world.links.append(self.link)
        self.core.connected()
        self._flush()

    def disconnected(self):
        self.link = None
        self.core.disconnected()

    def receive(self, data):
        self.core.receive(data)
        if self.world.code_lost_recovery and b"new code is not recoverable" in data:
            self.world.excuse(self.id, "session_lost")
        if self.world.code_has_changed and b"cannot be replayed through" in data:
            self.world.reach("a client was told that other code would have replayed its frames")
            self.world.excuse(self.id, "session_lost")
        self._check()
        if self.core.dormant:
            self.world.reach("an idle connection was closed")
        if self.core.refusal is not None:
            self._dial_at = self.world.now + (self.core.refusal.retry_after or BACKOFF_SECONDS)
            self.link.was_cut = True
            self.link.drop_client_end()
        else:
            self._flush()

    def _flush(self):
        messages, self.core.outgoing = self.core.outgoing, []
        if self.link is not None:
            self.link.to_server += messages
            if self.core.done:
                self.link.drop_client_end()

    # The promises

    def _check(self):
        core = self.core
        if core.opened and self._token != core.opened.token:
            if self._reference is not None:
                assert self._excused(*LOSSES), f"{self.id} started afresh for no reason"
                self.world.reach("a lost session was reopened")
            self._begin(core.opened)
        if core.error is not None:
            refused = core.opened is None and core.error.code in REFUSALS
            fatal = core.error.code == "worker_crashed" and self.world.fatal_frames[self.id] >= 3
            if fatal:
                self.world.reach("a stream that kept killing workers was ended")
            assert refused or fatal or self._excused(core.error.code), f"{self.id} ended with {core.error!r}"
            return
        while self.unanswered and self.unanswered[0].reply.done:
            self._check_outcome(self.unanswered.popleft())
        assert not any(sent.reply.done for sent in self.unanswered), "an outcome overtook another"
        if core.done:
            assert not self.unanswered, f"{self.id} closed with frames unanswered"
            if core._detaching:
                self.world.detached[self.id] = core.opened.uid
                return self.world.reach("a session was detached")
            self._inherit(self.world.parents.get(core.final))
            assert core.final == mix(self._reference.total), f"{self.id} has a wrong final result"
            if self.link.server_is_on:
                assert not self.world.holds(core.opened.uid), "closed, but held"
            self.world.reach("a session closed")

    def _begin(self, opened):
        world, seen = self.world, self.world.seen[opened.uid]
        self._token, self._seq, self._skipped = opened.token, opened.next_seq if opened.adopted else 0, 0
        self._reference = Reference(opened.uid, None if opened.adopted else self.start)
        earlier, world.uids[self.id] = world.uids.get(self.id), opened.uid
        was_detached = world.detached.pop(self.id, None) == opened.uid
        if not opened.adopted:
            may_be_gone = (
                self.id in world.closed
                or world.fatal_frames[self.id] >= 3
                or self._excused(*LOSSES)
                or world.code_lost_recovery
            )
            assert not (self.core.adoptable and earlier) or may_be_gone, f"{self.id} found no state"
            return seen.append((-1, self.start))
        world.reach("a session was adopted")
        if opened.missing_from is not None:
            faults = world.a_server_has_died, world.code_has_changed, world.code_lost_recovery
            # A close that its client did not read is undone by a restart, so that it can be sent again.
            assert any(faults) or self.id in world.closed, "frames are missing for no reason"
            assert not was_detached or world.adopters[self.id] > 1, "frames are missing after a detach"
            world.reach("an adopter was told of missing frames")
            seen[:] = [(seq, total) for seq, total in seen if seq < opened.missing_from]
        assert all(seq < opened.next_seq for seq, _ in seen), "a seq was used twice"

    def _inherit(self, total):
        """An adopter's first answer shows the state that it got. That may hold frames never answered."""
        if self._reference.total is None:
            self._reference.total, seen = total, self.world.seen[self._reference.uid]
            while seen and total != seen[-1][1]:
                assert total in self.world.parents, f"{self.id} adopted a state that lacks answered frames"
                total = self.world.parents[total]

    def _check_outcome(self, sent):
        reply, kind = sent.reply, sent.frame["kind"]
        if reply.error is not None and reply.error.seq is None:
            assert self._excused(*LOSSES), f"{self.id} gave a frame up for no reason"
            return
        assert reply.seq == self._seq, f"{self.id} got outcome {reply.seq} where {self._seq} was due"
        self._seq += 1
        self.outcomes.append(reply.error.code if reply.error else "result")
        self._skipped += sent.skipped
        self._check_partials(reply.partials or ())
        if reply.error is None:
            assert kind not in BAD, f"a frame that is {kind} got a result"
            value = reply.value
            if self._reference.total is None:
                self._skipped = value["skipped"]
            self._inherit(value["before"])
            total = self._reference.apply(
                sent.frame,
                reply.seq,
                self._skipped,
                value["backlog"],
                value["draw"],
                value["code"],
                value["stopped"],
            )
            self.world.seen[self._reference.uid].append((reply.seq, total))
            assert value["total"] == total, f"{self.id} has a wrong result for frame {reply.seq}"
            self._skipped = 0
            self.world.reach(f"a result for {kind}")
            return
        code = reply.error.code
        earned = {
            "cancelled": sent.cancelled or self._excused("cancelled"),
            "deadline": self.world.now >= sent.deadline,
            "dropped": self.core.live and sent.overtaken and not sent.keep,
            "worker_crashed": self._excused("worker_crashed"),
        }
        assert code == BAD.get(kind) or earned.get(code), f"a frame that is {kind} got {reply.error!r}"
        self._skipped += code == "dropped"
        self.world.reach(f"{code} for {kind}" if code == BAD.get(kind) else code)

    def _check_partials(self, partials):
        """Each carries the number of the run that made it."""
        for earlier, later in itertools.pairwise(partials):
            assert (earlier.attempt, earlier.index) < (later.attempt, later.index), "partials out of order"
            if earlier.attempt == later.attempt:
                assert earlier.data == later.data, "the partials of two runs were spliced together"
            else:
                self.world.reach("partials were voided by a later attempt")

    def _excused(self, *codes):
        return not self.world.excuses[self.id].isdisjoint(codes)
