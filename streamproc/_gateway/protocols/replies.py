"""Wire messages as JSON text. A large one is converted by another process, so that the loop never stalls."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable

import msgspec
from aiohttp import web
from msgspec import Raw

from streamproc import _children
from streamproc._engine.coalesced import Coalesced
from streamproc._gateway.websocket import ClientSocket
from streamproc._protocol import json_text, wire
from streamproc.errors import HandlerError

#: Within these limits a conversion takes a few milliseconds at most.
_SMALL_BYTES, _FEW_LISTS = 2**16, 2**13
#: The time that one space's small conversions may take in one pass of the event loop.
_BUDGET_SECONDS = 0.025

Message = wire.ServerMessage | wire.ViewerMessage


class _Converted(msgspec.Struct):
    """A result in JSON, or the error that stands for it."""

    data: Raw = Raw()
    message: str = ""


_read_converted = msgspec.json.Decoder(_Converted).decode


class JsonConverter:
    """Large messages go to one process, started when it is first needed. A thread would hold the GIL."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._process_lock = asyncio.Lock()
        #: These let only one message of each space wait for the process, however many sockets it has.
        self._space_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._spent_seconds: dict[str, float] = defaultdict(float)
        self._reset_budgets = Coalesced(self._spent_seconds.clear)

    def has_time(self, space: str) -> bool:
        return self._spent_seconds[space] < _BUDGET_SECONDS

    def convert_if_small(self, message: Message, space: str) -> bytes | None:
        if isinstance(message, wire.WithData) and len(message.data) > _SMALL_BYTES:
            return None
        started = time.perf_counter()
        try:
            return json_text.message(message, _FEW_LISTS)
        except json_text.TooManyLists:
            return None
        finally:
            self._spent_seconds[space] += time.perf_counter() - started
            self._reset_budgets()

    async def convert_data(self, data: bytes | Raw, space: str) -> Raw:
        """An encoded value as JSON. Raises `HandlerError` if it has no such form."""
        while not self.has_time(space):
            await asyncio.sleep(0)
        message = wire.Result(0, Raw(data))
        converted = _read_converted(
            self.convert_if_small(message, space) or await self.convert(message, space)
        )
        if converted.message:
            raise HandlerError(converted.message)
        return converted.data

    async def convert(self, message: wire.WithData, space: str) -> bytes:
        async with self._space_locks[space], self._process_lock:
            try:
                return await self._ask(message)
            except (OSError, RuntimeError, asyncio.IncompleteReadError) as error:
                await self.close()
                return json_text.failed(message, f"its conversion failed: {error}")
            except asyncio.CancelledError:
                # Its caller has hung up. The next caller would be given the answer that is on its way.
                await self.close()
                raise

    async def _ask(self, message: wire.WithData) -> bytes:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                *_children.command(json_text.__name__),
                env=_children.minimal_environment(),
                stdin=pipe,
                stdout=pipe,
                start_new_session=True,
            )
        ask, answer = self._process.stdin, self._process.stdout
        assert ask is not None and answer is not None
        data = wire.encode(message)
        ask.writelines([json_text.LENGTH.pack(len(data)), data])
        await ask.drain()
        return await answer.readexactly(
            *json_text.LENGTH.unpack(await answer.readexactly(json_text.LENGTH.size))
        )

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


CONVERTER = web.AppKey("converter", JsonConverter)


class JsonReplies:
    """Sends messages in order. It is not writable during a conversion, and calls `on_writable` after."""

    def __init__(
        self, socket: ClientSocket, converter: JsonConverter, space: str, on_writable: Callable[[], None]
    ) -> None:
        self._socket, self._converter, self._space, self._on_writable = socket, converter, space, on_writable
        #: The messages to send. A text stands for closing the socket with that reason.
        self._waiting: deque[Message | str] = deque()
        self._task: asyncio.Task[None] | None = None

    @property
    def writable(self) -> bool:
        return self._task is None and self._socket.writable

    def send(self, message: Message) -> None:
        at_once = self._task is None and self._converter.has_time(self._space)
        if at_once and (text := self._converter.convert_if_small(message, self._space)):
            return self._socket.send(text, text=True)
        self._waiting.append(message)
        self._task = self._task or asyncio.get_running_loop().create_task(self._send_waiting())

    def close(self, reason: str = "") -> None:
        if self._task is None:
            self._socket.close(reason=reason)
        else:
            self._waiting.append(reason)

    async def _send_waiting(self) -> None:
        while self._waiting and not self._socket.transport.is_closing():
            if not self._converter.has_time(self._space):
                await asyncio.sleep(0)
            elif isinstance(message := self._waiting.popleft(), str):
                self._socket.close(reason=message)
            elif text := self._converter.convert_if_small(message, self._space):
                self._socket.send(text, text=True)
            else:
                assert isinstance(message, wire.WithData)
                self._socket.send(await self._converter.convert(message, self._space), text=True)
        self._waiting.clear()
        self._task = None
        self._on_writable()
