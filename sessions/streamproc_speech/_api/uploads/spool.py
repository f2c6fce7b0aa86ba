"""Keeps uploads on disk, since FFmpeg has to seek in some, such as an M4A with its index at the end."""

import asyncio
import contextlib
import hashlib
import tempfile
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import IO

from aiohttp import web

from streamproc.protocols import Refused, shared

#: The limits on one API key's uploads together. A single upload has only the server's limit on a body.
MAX_UPLOADS, MAX_BYTES = 256, 4 * 2**30
#: All keys together get this many times what one does, so that no one of them can shut the others out.
SHARES = 2


class SpooledUpload:
    """One upload, in a file without a name, which not even a killed server leaves behind."""

    def __init__(self, file: IO[bytes], check_room: Callable[[], None]) -> None:
        self.file = file
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._check_room = check_room

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._check_room()
        try:
            await asyncio.to_thread(self._write, data)
        except OSError as error:
            raise _no_room(error) from None

    def _write(self, data: bytes) -> None:
        self.sha256.update(data)
        self.file.write(data)
        self.file.flush()


class UploadSpool:
    """A server's uploads."""

    def __init__(self) -> None:
        #: Each upload, and an object that stands for its API key.
        self._uploads: dict[SpooledUpload, object] = {}

    @contextlib.asynccontextmanager
    async def hold(self, owner: object) -> AsyncIterator[SpooledUpload]:
        for who, shares, uploads in self._crowds(owner):
            if len(uploads) >= shares * MAX_UPLOADS:
                raise _busy(who, f"{shares * MAX_UPLOADS} uploads")
        try:
            upload = SpooledUpload(tempfile.TemporaryFile(), lambda: self._check_room(owner))  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None
        self._uploads[upload] = owner
        try:
            yield upload
        finally:
            del self._uploads[upload]
            # Freeing a large file's blocks takes a while.
            asyncio.get_running_loop().run_in_executor(None, _discard, upload.file)

    def _check_room(self, owner: object) -> None:
        for who, shares, uploads in self._crowds(owner):
            if len(uploads) > 1 and sum(upload.size for upload in uploads) > shares * MAX_BYTES:
                raise _busy(who, f"{shares * MAX_BYTES} bytes of uploads")

    def _crowds(self, owner: object) -> list[tuple[str, int, list[SpooledUpload]]]:
        own = [upload for upload, whose in self._uploads.items() if whose is owner]
        return [("this key", 1, own), ("the server", SHARES, list(self._uploads))]


def hold(request: web.Request) -> contextlib.AbstractAsyncContextManager[SpooledUpload]:
    """A place for the request's upload. Raises `Refused` where there is none."""
    return shared(request, UploadSpool).hold(owner=shared(request, object, per_key=True))


def _discard(file: IO[bytes]) -> None:
    # Closing flushes the buffer, and so fails again after a failed write.
    with contextlib.suppress(OSError):
        file.close()


def _busy(who: str, limit: str) -> Refused:
    return Refused(HTTPStatus.TOO_MANY_REQUESTS, f"{who} is at its limit of {limit}; try again later")


def _no_room(error: OSError) -> Refused:
    return Refused(HTTPStatus.INSUFFICIENT_STORAGE, f"the upload cannot be stored: {error.strerror}")
