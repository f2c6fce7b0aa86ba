"""A chain of handlers as one handler, so that the worker's promises cover it as they do any other."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from streamproc._worker import snapshots
from streamproc._worker.arguments import by_stage
from streamproc._worker.opening import Opener
from streamproc.errors import BadFrame, BadOptions
from streamproc.handler import Handler, Stream

_SNAPSHOT_VERSION = 1

#: Each stage's state, in order.
States = list[Any]


def opener(handler: Handler) -> Callable[[Mapping[Any, Any], bool], Any]:
    """The function that opens a stream, given its options and whether they came as text."""
    return handler.open_stages if isinstance(handler, Chain) else Opener(handler)


def make_chain(stages: Mapping[str, Handler]) -> "Chain":
    return (_DecodingChain if _decodes(next(iter(stages.values()))) else Chain)(stages)


def _decodes(handler: Handler) -> bool:
    return type(handler).decode is not Handler.decode


class _StageStream(Stream):
    """A stream as one stage sees it. A stop can come while the stage is running."""

    __slots__ = ("_whole",)

    def __init__(self, whole: Stream, index: int) -> None:
        self._whole = whole
        super().__init__(whole.id, whole.uid, whole.emit, whole.live)
        self.seq, self.skipped, self.backlog = whole.seq, whole.skipped, whole.backlog
        self.state = whole.state[index]

    @property
    def stopping(self) -> bool:
        return self._whole.stopping

    def optional(self) -> Any:
        return self._whole.optional()


class Chain(Handler):
    def __init__(self, stages: Mapping[str, Handler]) -> None:
        self.stages = dict(stages)
        self._handlers = handlers = list(stages.values())
        self._openers = {name: Opener(stage) for name, stage in stages.items()}
        # The strictest stage decides.
        for trait in ("window", "snapshot_frames", "snapshot_bytes", "snapshot_seconds", "sleep_seconds"):
            setattr(self, trait, min(getattr(each, trait) for each in handlers))
        self.max_streams = min((each.max_streams for each in handlers if each.max_streams), default=None)
        self.expected_load = sum(each.expected_load for each in handlers)
        keeps = [each.keep_seconds for each in handlers if each.keep_seconds is not None]
        self.keep_seconds = min(keeps, default=None)
        self.kserve_inputs, self.kserve_outputs = handlers[0].kserve_inputs, handlers[-1].kserve_outputs
        self.lossless = any(each.lossless for each in handlers)
        self.recoverable = all(each.recoverable for each in handlers)

    def open_stages(self, options: Mapping[Any, Any], text: bool) -> States:
        known = {name: each.parameters.defaults for name, each in self._openers.items()}
        catch_all = next((name for name, each in self._openers.items() if each.parameters.takes_any), None)
        try:
            shares = by_stage(options, known, catch_all, "option")
        except ValueError as error:
            raise BadOptions(str(error)) from None

        def open_one(name: str, stage: Handler) -> Any:
            try:
                return self._openers[name](shares[name], text)
            except BadOptions as error:
                raise BadOptions(f"{name}: {error}") from None

        return self._make_states(open_one)

    async def process(self, stream: Stream, frame: Any) -> Any:
        result = await self._run(0, stream, frame, self._handlers[0].process, frame)
        try:
            for index in range(1, len(self._handlers)):
                result = await self._feed(index, stream, frame, result)
        except BadFrame as error:
            if not self.recoverable:
                raise RuntimeError(f"a later stage refused the frame: {error}") from None
            # Earlier stages have changed their states. The worker rolls a `BadFrame` back only if the frame
            # has awaited something, so this await forces the roll-back.
            await stream.run_in_thread(lambda: None)
            raise
        return result

    async def close(self, stream: Stream) -> Any:
        """A stage's final result is one last frame for the next."""
        outputs: list[Any] = []
        for index, stage in enumerate(self._handlers):
            outputs = [await self._feed(index, stream, None, output) for output in outputs]
            outputs.append(await self._run(index, stream, None, stage.close))
            outputs = [output for output in outputs if output is not None]
        return outputs if len(outputs) > 1 else next(iter(outputs), None)

    def is_real_time(self, stream: Stream) -> bool:
        return any(each.is_real_time(_StageStream(stream, at)) for at, each in enumerate(self._handlers))

    def release(self, state: States) -> None:
        # Every stage is released, even if one raises.
        with contextlib.ExitStack() as releases:
            for stage, own in zip(self._handlers, state, strict=False):
                releases.callback(stage.release, own)

    def snapshot(self, state: States) -> dict[str, Any]:
        saved: dict[str, list[bytes]] = {name: [] for name in self.stages}
        for (name, stage), own in zip(self.stages.items(), state, strict=True):
            snapshots.save(stage, own, saved[name].append)
        return {"chain": _SNAPSHOT_VERSION, "stages": saved}

    def restore(self, snapshot: Any) -> States:
        if not isinstance(snapshot, dict) or snapshot.get("chain") != _SNAPSHOT_VERSION:
            raise ValueError("it was not saved by a chain of this release")
        if (saved := snapshot["stages"]).keys() != self.stages.keys():
            raise ValueError(f"it has the stages {', '.join(saved)}, not {', '.join(self.stages)}")
        return self._make_states(lambda name, stage: snapshots.restore(stage, saved[name]))

    def _make_states(self, make: Callable[[str, Handler], Any]) -> States:
        states: States = []
        try:
            for name, stage in self.stages.items():
                states.append(make(name, stage))
        except BaseException:
            self.release(states)
            raise
        return states

    async def _feed(self, index: int, stream: Stream, input: Any, data: Any) -> Any:
        stage = self._handlers[index]
        frame = await stream.run_in_thread(stage.decode, data) if _decodes(stage) else data
        return await self._run(index, stream, input, stage.process, frame)

    async def _run(
        self, index: int, stream: Stream, input: Any, method: Callable[..., Any], *frame: Any
    ) -> Any:
        """Call a stage's `process` or `close` with a view of the stream that has that stage's state."""
        view = _StageStream(stream, index)
        view.input = input
        try:
            return await method(view, *frame)
        finally:
            stream.state[index] = view.state
            if view._checkpoint:
                stream.checkpoint()


class _DecodingChain(Chain):
    """A class of its own, because the worker decodes ahead only for a class that overrides `decode`."""

    def decode(self, data: Any) -> Any:
        return self._handlers[0].decode(data)
