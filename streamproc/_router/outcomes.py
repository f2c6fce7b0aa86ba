"""A stream's outcomes, which never change once made, and a reader's place among them."""

from collections import deque

from streamproc._protocol import wire


class Outcomes:
    """Those from `first` up to `count`, by `seq`."""

    def __init__(self, count: int, kept: list[wire.Outcome]) -> None:
        #: Frames below this have their outcome.
        self.count = count
        self.first = count - len(kept)
        self._kept = deque(kept)
        #: The bytes of the results among them.
        self.size = sum(len(each.data) for each in kept if type(each) is wire.Result)
        #: Outcomes that wait for their snapshot's commit, and hold back those behind them.
        self._held: deque[int] = deque()

    @property
    def holds_back(self) -> bool:
        return bool(self._held)

    @property
    def visible_count(self) -> int:
        return self._held[0] if self._held else self.count

    def visible(self, seq: int) -> wire.Outcome | None:
        """The frame's outcome, if it has one that may be shown."""
        return self._kept[seq - self.count] if seq < (self._held[0] if self._held else self.count) else None

    def find(self, seq: int) -> wire.Outcome | None:
        """As `visible`, for a frame that may be too old to be kept."""
        return self.visible(seq) if seq >= self.first else None

    def add(self, outcome: wire.Outcome, hold: bool = False) -> None:
        if hold:
            self._held.append(self.count)
        if type(outcome) is wire.Result:
            self.size += len(outcome.data)
        self._kept.append(outcome)
        self.count += 1

    def release(self, durable: int) -> None:
        while self._held and self._held[0] < durable:
            self._held.popleft()

    def release_from(self, seq: int) -> None:
        while self._held and self._held[-1] >= seq:
            self._held.pop()

    def forget_before(self, seq: int) -> None:
        """After a restart `seq` may lie ahead: the client has those outcomes, so they count as made."""
        if seq > self.count:
            self._start_at(seq)
        while self.first < seq:
            if type(outcome := self._kept.popleft()) is wire.Result:
                self.size -= len(outcome.data)
            self.first += 1

    def rewind(self, seq: int) -> None:
        """Count again from `seq`: the client that had later ones is gone, and will not send their frames."""
        if seq < self.count:
            self._held.clear()
            self._start_at(seq)

    def _start_at(self, seq: int) -> None:
        self._kept.clear()
        self.first, self.count, self.size = seq, seq, 0

    def bytes_from(self, seq: int) -> int:
        outcomes = (self._kept[-back] for back in range(1, self.count - seq + 1))
        return sum(len(outcome.data) for outcome in outcomes if isinstance(outcome, wire.Result))

    def encoded_before(self, position: int) -> list[bytes]:
        return [wire.encode(outcome) for outcome in list(self._kept)[: max(0, position - self.first)]]


class Cursor:
    """Reading moves only the cursor, so any number can read the same outcomes."""

    def __init__(self, outcomes: Outcomes, position: int) -> None:
        #: The `seq` of the next outcome to read.
        self.position = position
        self._outcomes = outcomes

    @property
    def behind(self) -> int:
        return self._outcomes.count - self.position

    @property
    def bytes_behind(self) -> int:
        return self._outcomes.bytes_from(self.position)

    def skip_forgotten(self) -> int:
        """Move to an outcome that is kept, or to the next one, and return how many that passed."""
        before = self.position
        self.position = min(max(before, self._outcomes.first), self._outcomes.count)
        return max(0, self.position - before)

    def take(self) -> wire.Outcome | None:
        if (outcome := self._outcomes.visible(self.position)) is not None:
            self.position += 1
        return outcome
