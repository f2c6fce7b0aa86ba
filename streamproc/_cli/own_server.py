"""Starts a private `streamproc serve` on loopback, for a command or a benchmark."""

import contextlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from streamproc import _children
from streamproc.errors import SetupError

_STOP_SECONDS = 10


@contextlib.contextmanager
def own_server(*arguments: str) -> Iterator[str]:
    """Start `streamproc serve` with these arguments, give its URL once it is ready, and stop it after.

    The variables that configure the user's real server, such as its keys and state folder, are left out.
    """
    with launched(*arguments) as (url, _):
        yield url


@contextlib.contextmanager
def launched(*arguments: str, log: Path | None = None) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """`own_server`, for a caller that measures or kills the process. Its log is added to `log`."""
    command = _children.command("streamproc", "serve", "--host=127.0.0.1", "--port=0", *arguments)
    with log.open("a+b") if log else tempfile.TemporaryFile() as errors:
        server = subprocess.Popen(
            command,
            env=_children.server_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        assert server.stdout is not None
        try:
            # A handler may print too.
            ready = (line for line in server.stdout if line.startswith(b"serving ") and b" at ws://" in line)
            if (line := next(ready, None)) is None:
                silent = f"the server ended with status {server.wait()}"
                errors.seek(0)
                lines = errors.read().decode(errors="replace").splitlines() or [silent]
                raise SetupError(lines[-1].removeprefix("streamproc: "))
            # Keep reading its output, or a handler that prints would block on the full pipe.
            threading.Thread(target=_discard, args=(os.dup(server.stdout.fileno()),), daemon=True).start()
            yield line.split()[-1].decode(), server
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()
            server.wait()
            server.stdout.close()


def _discard(descriptor: int) -> None:
    while os.read(descriptor, 2**16):
        pass
    os.close(descriptor)
