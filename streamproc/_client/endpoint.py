"""What the SDK needs of a server, whether that is across the network or in this process."""

from dataclasses import dataclass
from typing import Any, Protocol

from streamproc._websocket import Listener


@dataclass(frozen=True, eq=False)
class Target:
    """What one session, or one viewer, connects to."""

    handler: str
    stream_id: str
    watch: bool = False
    #: Whether a viewer wants the frames too.
    frames: bool = False


class Channel(Protocol):
    """One stream's connection to a server: a websocket of its own, or a part of a shared one."""

    listener: Listener | None
    #: Whether other streams use the same websocket.
    shared: bool

    def start(self, listener: Listener) -> None:
        """Begin to read, and give the messages to `listener`."""

    def signs_of_life(self) -> int:
        """A counter that rises whenever anything arrives from the server."""

    def send(self, data: bytes) -> None: ...
    def send_split(self, head: bytes, rest: memoryview) -> None: ...
    def ping(self) -> None: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...


class Endpoint(Protocol):
    """One gateway, or one address with several behind it."""

    async def start(self) -> None: ...

    async def dial(self, target: Target, share: bool) -> Channel:
        """Raises `Unavailable` where another try may succeed."""

    async def status(self, seconds: float | None = None) -> dict[str, Any]:
        """`/v1/status`. `seconds` replaces the default timeout."""

    async def streams(self, query: dict[str, str], seconds: float | None) -> dict[str, Any]:
        """One page of `/v1/streams`."""

    async def drain(self, worker: str, stop_first: bool) -> dict[str, Any]:
        """Start the drain, and return the status without waiting for it. `scale` does likewise."""

    async def scale(self, handler: str, workers: int) -> dict[str, Any]: ...
    async def close(self) -> None: ...
