"""An uploaded file as the speech handler's frames. FFmpeg runs in a child process, never in the caller's."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator
from typing import IO, Any

from streamproc import BadFrame, TooLarge, _children

_CHUNK_S = 4
_BYTES_PER_SECOND = 32000
# How long the child may take over any one chunk.
_PATIENCE_S = 120


@contextlib.asynccontextmanager
async def decode(
    file: IO[bytes], max_seconds: float, split_channels: bool, language: str | None, warnings: list[str]
) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
    """The number of channels of a file on disk, and its chunks as 16 kHz s16le. Leaving ends the child.

    Entering, or reading the chunks, raises `BadFrame` with the cause for a file that is empty, damaged or not
    accepted, and `TooLarge` for one that lasts over `max_seconds`. `language` prefers a track. After the last
    chunk, `warnings` gets a sentence for each thing that was left out.
    """
    choices = json.dumps({"split_channels": split_channels, "language": language and language[:40]})
    child = await asyncio.create_subprocess_exec(
        *_children.command("streamproc_speech._api.uploads.child", choices),
        stdin=file.fileno(),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=_children.minimal_environment(),
        start_new_session=True,
    )
    assert child.stdout is not None and child.stderr is not None
    try:
        async with _patience():
            line = await child.stdout.readline()
            if not line:
                await _check(child)
        facts: dict[str, Any] = json.loads(line)
        _limit(facts["seconds"] or 0, max_seconds)
        yield facts["channels"], _chunks(child, facts["channels"], max_seconds, warnings)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        # The pipes have to be emptied before asyncio counts the child as ended.
        await child.communicate()


async def _chunks(
    child: asyncio.subprocess.Process, channels: int, max_seconds: float, warnings: list[str]
) -> AsyncIterator[bytes]:
    assert child.stdout is not None
    size, seconds = _CHUNK_S * _BYTES_PER_SECOND * channels, 0.0
    while True:
        async with _patience():
            try:
                chunk = await child.stdout.readexactly(size)
            except asyncio.IncompleteReadError as last:
                chunk = last.partial
            if not chunk:
                warnings += json.loads(await _check(child))
                return
        seconds += len(chunk) / _BYTES_PER_SECOND / channels
        _limit(seconds, max_seconds)
        yield chunk


async def _check(child: asyncio.subprocess.Process) -> str:
    """Waits for the child to end, and returns its last line on standard error. Raises if it failed."""
    _, errors = await child.communicate()
    last = errors.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == os.EX_DATAERR:
        raise BadFrame(last)
    if child.returncode == 1:
        raise RuntimeError(f"the upload's decoder failed: {errors.decode(errors='replace')[-2000:]}")
    if child.returncode:
        raise BadFrame("the file is damaged, or takes too much memory to decode")
    return last


@contextlib.asynccontextmanager
async def _patience() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            yield
    except TimeoutError:
        raise BadFrame(f"the file gave no sound in {_PATIENCE_S} s of decoding") from None


def _limit(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise TooLarge(f"the audio lasts over the limit of {max_seconds:g} s")
