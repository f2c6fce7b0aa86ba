"""Exponential back-off, for everything that retries."""


class Backoff:
    """The pauses between tries: each is twice the one before, from `first` up to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._next = first

    def next(self, at_most: float = float("inf")) -> float:
        """The pause to make now. `at_most` lowers this one, and the doubling goes on from there."""
        pause = min(self._next, self._longest, at_most)
        self._next = 2 * pause
        return pause

    def reset(self) -> None:
        """Call after a success."""
        self._next = self._first
