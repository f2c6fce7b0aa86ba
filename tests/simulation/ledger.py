"""The simulated handler, and the one-stream-at-a-time reference that it is held to.

Its state is a running hash of all that each frame saw, so one frame lost, doubled, reordered, replayed
differently or not rolled back changes every later result.
"""

import zlib
from dataclasses import dataclass

import streamproc

#: Frames that are answered with a result.
GOOD = ("batch", "plain", "map", "thread", "emit", "checkpoint")
#: Frames that fail, and the code of each.
BAD = {
    "refused": "bad_frame",
    "undecodable": "bad_frame",
    "refused in a batch": "bad_frame",
    "raising": "handler_error",
    "raising in a thread": "handler_error",
    "poisoned": "handler_error",
    "killer in decode": "worker_crashed",
    "killer in process": "worker_crashed",
    "killer in a batch": "worker_crashed",
    "killer in a thread": "worker_crashed",
    "hanging in decode": "worker_crashed",
    "hanging in a thread": "worker_crashed",
    "unsendable": "handler_error",
}


def mix(*values):
    return zlib.crc32(repr(values).encode())


class Reference:
    """What a stream gives alone, with no server. Tell it only of the frames that got a result."""

    def __init__(self, uid, start):
        self.uid = uid
        self.total = start

    def apply(self, frame, seq, skipped, backlog, draw, code, stopped=None):
        """The last four cannot be foreseen, so they are taken from the result."""
        stream = streamproc.Stream("", self.uid, print)
        stream.seq = seq
        total = mix(self.total, frame["number"], seq, stream.seed, skipped, backlog, draw, *code)
        if frame["kind"] == "map":
            total = mix(*[mix(total + index) for index in range(frame["number"] % 7)], total)
        elif frame["kind"] != "plain":
            total = mix(total)
        self.total = total if stopped is None else mix(total, stopped)
        return self.total


@dataclass(eq=False)
class State:
    total: int
    ballast: bytes
    uid: str | None = None


def _pages(state):
    """Parts for a large state's snapshot. Each has so few values that it often stays, or goes and returns."""
    return [bytes([index, state.total >> index & 1]) * 20 for index in range(4)] if state.ballast else []


class Ledger(streamproc.Handler):
    """`witness` is the simulated process, which checks each step and may die at any of them."""

    def __init__(self, witness):
        self.witness = witness

    def open(self, start: int, ballast: int):
        return self.witness.born(State(start, bytes(ballast)))

    def snapshot(self, state):
        self.witness.uses(state, "snapshot")
        return state.total, state.ballast, state.uid, _pages(state)

    def restore(self, snapshot):
        *fields, pages = snapshot
        assert pages == _pages(State(*fields)), "a snapshot has the wrong parts"
        return self.witness.born(State(*fields))

    def release(self, state):
        self.witness.released(state)

    def decode_frame(self, frame):
        if frame["kind"] == "undecodable":
            raise streamproc.BadFrame("undecodable")
        self._maybe_kill(frame, "killer in decode")
        if frame["kind"] == "hanging in decode":
            self.witness.hangs(frame)
        return frame

    async def process(self, stream, frame):
        state, kind, before = stream.state, frame["kind"], stream.state.total
        self.witness.processes(stream, frame)
        if type(self).decode is streamproc.Handler.decode:
            self.decode_frame(frame)
        if kind == "refused":
            raise streamproc.BadFrame("refused")
        if kind == "unsendable" and not self.recoverable:
            return object()  # with no roll-back, it must leave the state alone
        if kind == "refused in a batch" and not self.recoverable:
            await self.step((state, frame, 0))  # with no roll-back, a refusal must come first
        # Different in every run of the frame, like a sampled token.
        run = self.witness.draw()
        draw = run if kind == "checkpoint" else 0
        state.total = mix(
            state.total,
            frame["number"],
            stream.seq,
            stream.seed,
            stream.skipped,
            stream.backlog,
            draw,
            *self.witness.code,
        )
        self._maybe_kill(frame, "killer in process")
        try:
            await self._work(stream, frame, run)
        except RuntimeError:
            self.witness.raised(stream)
            raise
        if kind == "unsendable":
            return object()
        # What a stopped frame has done cannot be foreseen, as with a sampled token.
        if stream.stopping:
            state.total = mix(state.total, run)
        if draw:
            stream.checkpoint()
        self.witness.world.parents[state.total] = before
        seen = {"before": before, "skipped": stream.skipped, "backlog": stream.backlog}
        return seen | {
            "total": state.total,
            "stopped": run if stream.stopping else None,
            "draw": draw,
            "code": self.witness.code,
        }

    async def _work(self, stream, frame, run):
        state, kind = stream.state, frame["kind"]
        if kind == "map":
            items = [(state, frame, state.total + index) for index in range(frame["number"] % 7)]
            state.total = mix(*await self.keyed.map(items), state.total)
        elif kind.endswith("thread"):
            state.total = await stream.run_in_thread(self._in_thread, stream, frame, run)
        elif kind == "emit":
            for _ in range(3):
                stream.emit(run)
                output = await self.step((state, frame, state.total))
            state.total = output
        elif kind != "plain":
            state.total = await self.step((state, frame, state.total))
        if kind == "raising":
            raise RuntimeError("raising")

    async def close(self, stream):
        self.witness.processes(stream)
        self.witness.world.parents[mix(stream.state.total)] = stream.state.total
        return await self.step((stream.state, {"kind": "close"}, stream.state.total))

    @streamproc.batched(max_size=3, max_wait=0.004)
    def step(self, items):
        return self._model(items)

    @streamproc.batched(max_size=4, max_wait=0.02, key=lambda item: item[2] % 2)
    def keyed(self, items):
        return self._model(items)

    def _model(self, items):
        for state, frame, _ in items:
            self.witness.uses(state, "batch")
            self._maybe_kill(frame, "killer in a batch")
            if frame["kind"] == "poisoned":
                self.witness.poisoned(len(items))
                raise RuntimeError("poisoned")
            if frame["kind"] == "refused in a batch":
                raise streamproc.BadFrame("refused in a batch")
        return [mix(value) for _, _, value in items]

    def _in_thread(self, stream, frame, run):
        self.witness.uses(stream.state, "thread")
        stream.emit(run)
        self._maybe_kill(frame, "killer in a thread")
        if frame["kind"] == "hanging in a thread":
            self.witness.raised(stream)
            self.witness.hangs(frame)
        if frame["kind"] == "raising in a thread":
            raise RuntimeError("raising in a thread")
        return mix(stream.state.total)

    def _maybe_kill(self, frame, kind):
        if frame["kind"] == kind:
            self.witness.killed_by(frame)


class DecodingLedger(Ledger):
    """With a `decode` of its own, frames are decoded ahead on threads."""

    def decode(self, data):
        return self.decode_frame(data)
