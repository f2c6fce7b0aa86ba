"""Which node gets the next worker. Ray would queue an actor that fits nowhere for ever, in silence."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from streamproc.errors import SetupError

#: Ray takes a moment to see that an actor has ended, and to offer its share again.
_RELEASE_SECONDS = 3.0
#: The wait is longer after one of our own actors has ended, since its share will certainly be free.
_OWN_RELEASE_SECONDS = 15.0
_POLL_SECONDS = 0.05
#: Ray can take a minute to give up on a node, so one that lost an actor is a last resort for longer.
_SUSPECT_SECONDS = 90.0
#: Ray counts in ten-thousandths.
_ROUNDING = 1e-4

#: Amounts by Ray's names for them, "CPU" and "GPU".
Resources = dict[str, float]


class Node(NamedTuple):
    id: str
    name: str
    total: Resources
    free: Resources


class Reservation:
    """One worker's share of a node."""

    def __init__(self, node: Node, handler: str) -> None:
        self.node = node
        self.handler = handler


class Nodes:
    """Safe for any thread. Only `reserve` blocks."""

    def __init__(self, share: Resources, survey: Callable[[], list[Node]]) -> None:
        self.share = share
        self._survey = survey
        self._lock = threading.Lock()
        self._reservations: set[Reservation] = set()
        self._suspect_until: dict[str, float] = {}
        self._released_by = 0.0

    def reserve(self, handler: str) -> Reservation:
        """Reserve room on the node with the fewest of this handler's workers."""
        deadline = max(time.monotonic() + _RELEASE_SECONDS, self._released_by)
        while True:
            nodes = self._survey()
            with self._lock:
                # What Ray calls free lags behind our own reservations.
                possible = [node for node in nodes if self._holds(node.total, len(self._on(node)) + 1)]
                if able := [node for node in possible if self._holds(node.free, 1)]:
                    reservation = Reservation(
                        min(able, key=lambda node: self._crowding(node, handler)), handler
                    )
                    self._reservations.add(reservation)
                    return reservation
                if not possible or time.monotonic() > deadline:
                    raise SetupError(self._explain(nodes))
            time.sleep(_POLL_SECONDS)

    def release(self, reservation: Reservation, suspect: bool) -> None:
        with self._lock:
            self._reservations.discard(reservation)
            if suspect:
                self._suspect_until[reservation.node.id] = time.monotonic() + _SUSPECT_SECONDS
            else:
                self._released_by = time.monotonic() + _OWN_RELEASE_SECONDS

    def _on(self, node: Node) -> list[Reservation]:
        return [reservation for reservation in self._reservations if reservation.node.id == node.id]

    def _holds(self, resources: Resources, workers: int) -> bool:
        return all(
            resources.get(name, 0) + _ROUNDING > workers * amount for name, amount in self.share.items()
        )

    def _crowding(self, node: Node, handler: str) -> tuple[bool, int, int]:
        reservations = self._on(node)
        suspect = self._suspect_until.get(node.id, 0) > time.monotonic()
        return suspect, sum(reservation.handler == handler for reservation in reservations), len(reservations)

    def _explain(self, nodes: list[Node]) -> str:
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in self.share.items() if amount)
        totals = " and ".join(
            f"{sum(node.total.get(name, 0) for node in nodes):g} {name}" for name in self.share
        )
        return (
            f"no node of the Ray cluster has {wanted} free for a worker: its {len(nodes)} node(s) have "
            f"{totals} in all, and this server has {len(self._reservations)} other worker(s) "
            "(add nodes, or lower --workers, --cpus-per-worker or --gpus-per-worker)"
        )
