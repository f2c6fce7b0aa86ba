"""Links between the router and a worker."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from streamproc._protocol import link


class LinkListener(Protocol):
    """Receives one link's events, on the event loop, and never from inside a call to that link."""

    def on_report(self, report: link.WorkerReport) -> None:
        """Reports come in order."""

    def on_activity(self, activity: link.Activity) -> None:
        """Called a few times a second by a link that has a watchdog."""

    def on_gone(self, reason: str, running: list[link.Step]) -> None:
        """Called once, and last, with what the worker was running at its end."""


class Link(Protocol):
    """The connection to one worker, from its start to its exit. No method blocks."""

    #: The name of the worker's Ray node; None on this machine.
    node: str | None

    def send(self, commands: list[link.Command]) -> None: ...

    def stop(self) -> None:
        """Let the worker release its states and exit."""

    def ask_for_stacks(self) -> None:
        """They come with a later `on_activity`, and the worker goes on."""

    def kill(self) -> None:
        """Kill the worker, and the processes that it has started."""


Launch = Callable[[link.Spec, LinkListener], Link]


class Placement(NamedTuple):
    """Where workers run."""

    #: May raise SetupError or OSError, which counts as a failed start.
    launch: Launch
    devices: list[str]
    #: Shared out among all the workers; None leaves their thread counts alone.
    cores: int | None = None
    #: Allocates memory for a large frame, where workers can read it without a copy.
    allocate: Callable[[int], memoryview] | None = None
