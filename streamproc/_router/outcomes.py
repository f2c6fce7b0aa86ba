"""A stream's outcomes on their way to the client, and kept for a resume."""

from collections import deque

from streamproc._protocol import wire


class Outcomes:
    def __init__(self, count: int, kept: list[wire.Outcome]) -> None:
        #: Frames below this have their outcome, and those below `sent` are on the current connection.
        self.count = count
        self.sent = count
        self._kept = deque(kept)
        #: Results that wait for their snapshot's commit, and hold back those behind them.
        self.held: deque[int] = deque()

    @property
    def first(self) -> int:
        return self.count - len(self._kept)

    def add(self, outcome: wire.Outcome, hold: bool) -> None:
        if hold:
            self.held.append(self.count)
        self._kept.append(outcome)
        self.count += 1

    def take(self, window: int) -> wire.Outcome | None:
        """The next one to send, if it may go."""
        if self.sent == self.count or (self.held and self.held[0] == self.sent):
            return None
        outcome = self._kept[self.sent - self.count]
        self.sent += 1
        if len(self._kept) > window:
            self.acknowledge(self.sent - window)
        return outcome

    def acknowledge(self, ack: int) -> None:
        keep = self.count - min(ack, self.sent)
        while len(self._kept) > keep:
            self._kept.popleft()

    def resume(self, ack: int) -> None:
        """Send again from `ack`. After a restart it may lie ahead: the frames up to it replay in silence."""
        self.count = max(self.count, ack)
        self.sent = ack
        self.acknowledge(ack)

    def release(self, durable: int) -> None:
        while self.held and self.held[0] < durable:
            self.held.popleft()

    def unsent_bytes(self) -> int:
        unsent = (self._kept[-back] for back in range(1, self.count - self.sent + 1))
        return sum(len(outcome.data) for outcome in unsent if isinstance(outcome, wire.Result))

    def encoded_before(self, position: int) -> list[bytes]:
        return [wire.encode(outcome) for outcome in list(self._kept)[: max(0, position - self.first)]]
