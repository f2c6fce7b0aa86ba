"""Clients that send numbered requests and keep nothing, through faults, on one server and on two gateways."""

import os
from collections import Counter

import pytest

from streamproc._engine.frame_request import FrameRequest
from streamproc._protocol import codec, wire
from streamproc._router.outcomes import Outcomes
from streamproc._router.record import Caller, StreamName
from tests.simulation.cluster import ClusterWorld
from tests.simulation.ledger import BAD, GOOD, Reference, mix
from tests.simulation.process import POINTS
from tests.simulation.world import Setup, World

SEEDS = 1000 if os.environ.get("STREAMPROC_SIMULATION") == "long" else 12
AHEAD, RETRY_SECONDS = 3, 0.3
#: Those that kill are left out, since three of them end a stream.
KINDS = [*GOOD * 3, *(kind for kind, code in BAD.items() if code != "worker_crashed")]


class Attempt:
    """One request. To the engine it is a `Requester`."""

    def __init__(self, seq, server, is_next):
        self.seq, self.server, self.got = seq, server, None
        #: Whether all the frames before it had been answered when it was sent.
        self.is_next = is_next

    def partial(self, partial):
        assert partial.seq == self.seq and self.got is None

    def reply(self, reply):
        assert self.got is None, "a request has two replies"
        self.got = reply


class RequestClient:
    """Sends a few frames ahead, to any server, and each again until it has an answer. Some it sends twice."""

    def __init__(self, world, id):
        self.world, self.id = world, id
        world.opened_at[id] = world.now
        self.frames, self.answers, self.attempts, self.retry_at = [], {}, [], {}
        self.checked = 0
        self.reference = None
        self.wants_to_end = self.is_closed = self.has_tried_to_close = False

    @property
    def done(self):
        return self.is_closed and not self.attempts

    def moves(self):
        for attempt in self.attempts:
            if attempt.got is not None or attempt.server not in self.world.servers():
                yield lambda attempt=attempt: self._end(attempt)
        count = len(self.frames)
        if (
            not self.wants_to_end
            and count < self.checked + AHEAD
            and self.world.now >= self.retry_at.get(None, 0)
        ):
            yield self._add_frame
        closing = [count] * (self.wants_to_end and self.checked == count and not self.is_closed)
        for seq in [*range(self.checked, count), *closing]:
            is_due = seq not in self.answers and self.world.now >= self.retry_at.get(seq, 0)
            if is_due and not any(each.seq == seq for each in self.attempts):
                yield lambda seq=seq: self._send(seq)

    def _add_frame(self):
        random = self.world.random
        if self.frames and random.random() < 0.15:
            self._send(len(self.frames) - 1)
        self.retry_at[None] = self.world.now + random.choice([0, 0, 0, 0.05, 0.05, 3])
        self.frames.append(
            {"kind": random.choice(KINDS) if self.frames else "plain", "number": next(self.world.numbers)}
        )

    def _send(self, seq):
        closes = seq == len(self.frames)
        self.attempts.append(
            attempt := Attempt(seq, self.world.random.choice(self.world.servers()), seq == self.checked)
        )
        request = FrameRequest(
            Caller(),
            StreamName("", "ledger", self.id),
            None if closes else codec.encode(self.frames[seq]),
            start="always" if seq == 0 and not closes else "never",
            options=codec.encode({"start": 7, "ballast": 300 * (len(self.id) % 2)}),
            end=closes,
            seq=seq,
            partials=True,
            repeatable=True,
        )
        if not attempt.server.frozen:
            attempt.server.requests.submit(request, attempt)
        else:
            self.attempts.remove(attempt)
            self.retry_at[seq] = self.world.now + RETRY_SECONDS

    def _end(self, attempt):
        self.attempts.remove(attempt)
        seq, outcome = attempt.seq, attempt.got and attempt.got.outcome
        if isinstance(outcome, wire.Closed):
            assert codec.decode(outcome.data) == mix(self.reference.total), (
                "a stream has a wrong final result"
            )
            self.is_closed = True
        elif outcome is not None and outcome.seq is not None:
            answer = (
                attempt.got.uid,
                codec.decode(outcome.data) if isinstance(outcome, wire.Result) else outcome.code,
            )
            self.world.reach("a repeat was answered" if seq in self.answers else "a frame was answered")
            assert self.answers.setdefault(seq, answer) == answer, "a repeat got another answer"
            self._check_in_order()
        else:
            self._not_answered(attempt, outcome.code if outcome else "no reply")

    def _not_answered(self, attempt, code):
        seq = attempt.seq
        self.world.reach(code)
        self.retry_at[seq] = self.world.now + RETRY_SECONDS
        if seq == len(self.frames):
            self.is_closed = code == "unknown_stream" and (self.has_tried_to_close or not seq)
            self.has_tried_to_close = True
        elif seq in self.answers:
            return  # a repeat that came late
        # The frame before it may have been refused, or be on its way.
        if code in ("out_of_order", "unknown_stream"):
            assert self.is_closed or not attempt.is_next, "an answered frame was forgotten"
        else:
            assert code in ("no reply", "unavailable", "shutting_down", "overloaded", "superseded"), code

    def _check_in_order(self):
        while (seq := self.checked) in self.answers:
            (uid, answer), frame = self.answers[seq], self.frames[seq]
            self.reference = self.reference or Reference(uid, 7)
            assert uid == self.reference.uid, "a stream started afresh"
            if isinstance(answer, dict):
                seen = answer["skipped"], answer["backlog"], answer["draw"], answer["code"]
                assert answer["total"] == self.reference.apply(frame, seq, *seen), (
                    "a frame has a wrong result"
                )
            else:
                assert answer == BAD.get(frame["kind"]) or answer in self.world.excuses[self.id], answer
            self.checked += 1


class OneServer(World):
    def servers(self):
        return [self.server]

    def _excuse_a_restart(self):
        pass

    def active(self):
        return []

    def fault(self):
        random = self.random
        match random.choice(["kill", "stop", "full disk", "slow disk"]):
            case "kill":
                self.restart(lands=random.random() < 0.5)
            case "stop":
                self.terminate(random.choice([5, 500]))
            case "full disk":
                self.store.full = True
                self.run(100)
                self.store.full = False
            case "slow disk":
                self.store.stalled = True
                self.run(100)
                self.store.stalled = False
                self.restart(lands=False)


class TwoGateways(ClusterWorld):
    def servers(self):
        return self.gateways

    def _check(self):
        super()._check()
        for gateway in self.gateways:  # a stream that has been on the other gateway comes back to any worker
            gateway.may_move.update(each.identity.uid for each in gateway.sessions)

    def fault(self):
        gateway = self.random.choice(self.gateways)
        match self.random.choice(["kill", "stop", "freeze", "flaky", "cut_off"]):
            case "kill":
                self.kill(gateway)
            case "stop":
                for _ in range(300):  # until it has a request to answer
                    if gateway.requests and gateway.sessions:
                        break
                    self.run(1)
                self.stop(gateway, self.random.choice([5, 500]))
            case "freeze":
                gateway.frozen = True
                self.wait(self.random.choice([0.3, 4]))
                self.thaw(gateway)
            case trouble:
                setattr(gateway.store, trouble, True)
                self.wait(self.random.choice([0.3, 4]))
                setattr(gateway.store, trouble, False)
                self.land_late_calls()


def simulate(kind, seeds):
    reached = Counter()
    for seed in seeds:
        setup = Setup(
            seed,
            decodes=seed % 2 == 0,
            window=8,
            max_streams=2 + seed % 3,
            sleep_seconds=[60, 0.01][seed % 4 // 2],
        )
        with kind(setup, reached) as world:
            world.clients += [RequestClient(world, "s" * length) for length in (1, 2, 3)]
            for _ in range(6):
                world.run(world.random.choice([20, 100, 600]))
                if world.random.random() < 0.7:
                    world.fault()
                for process in world.random.choice(world.servers()).living()[: world.random.randrange(2)]:
                    process.dies = world.random.choice(POINTS)
            for server in world.servers():
                for process in server.living():
                    process.dies = None
            world.finish()
    return reached


@pytest.mark.parametrize("kind", [OneServer, TwoGateways])
def test_each_frame_is_applied_once_in_order_and_no_answer_is_taken_back(kind):
    reached = simulate(kind, range(SEEDS))
    paths = ["a frame was answered", "a repeat was answered", "no reply", "unavailable", "shutting_down"]
    assert [path for path in paths if not reached[path]] == []


def test_an_answer_that_does_not_wait_for_its_commit_is_caught(monkeypatch):
    add = Outcomes.add
    monkeypatch.setattr(Outcomes, "add", lambda self, outcome, hold=False: add(self, outcome))
    with pytest.raises(AssertionError, match=r"was forgotten|another answer|wrong"):
        simulate(OneServer, range(200))
