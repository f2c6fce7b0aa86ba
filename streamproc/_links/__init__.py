"""Links between the router and a worker."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from streamproc._protocol import link


class LinkListener(Protocol):
    """Hears from one link, on the event loop, and never from inside a call to that link."""

    def on_report(self, report: link.WorkerReport) -> None:
        """Reports come in order."""

    def on_activity(self, activity: link.Activity) -> None:
        """A few times a second, from a link that can watch its worker."""

    def on_gone(self, reason: str, running: list[link.Step]) -> None:
        """Called once, and last, with what the worker was running at its end."""


class Link(Protocol):
    """One life of one worker. No method blocks."""

    #: The machine that it runs on, where that can be another.
    node: str | None

    def send(self, commands: list[link.Command]) -> None: ...

    def stop(self) -> None:
        """Let it release its states and exit."""

    def kill(self) -> None:
        """With the processes that it has started."""


Launch = Callable[[link.Spec, LinkListener], Link]


class Placement(NamedTuple):
    """Where workers run."""

    #: May raise SetupError or OSError, which counts as a failed start.
    launch: Launch
    devices: list[str]
    #: Shared out among all the workers; None leaves their thread counts alone.
    cores: int | None = None
    #: Memory for a large frame, from which workers can read it in place.
    allocate: Callable[[int], memoryview] | None = None
