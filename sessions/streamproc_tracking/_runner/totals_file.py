"""Keeps a CSV file of a store's totals up to date."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from streamproc import SetupError
from streamproc_tracking._runner.store import CountStore
from streamproc_tracking._runner.totals import write_csv

#: The file is written whole, every few seconds. A large one is written less often, to spare the disk.
_LEAST_PAUSE_SECONDS, _BYTES_A_SECOND = 5.0, 10_000


@contextlib.contextmanager
def totals_file(path: Path, store: CountStore, say: Callable[[str], None]) -> Iterator[None]:
    """Writes the file now, while the block runs, and after it."""
    stopped = threading.Event()

    def keep_writing() -> None:
        size, told = 0, ""
        while not stopped.wait(max(_LEAST_PAUSE_SECONDS, size / _BYTES_A_SECOND)):
            try:
                size, told = _write(path, store), ""
            except SetupError as error:
                if told != (told := str(error)):
                    say(f"streamproc: {error}; the totals are kept, and it is tried again")

    if store.path and path.is_file() and not store.has_totals() and path.read_bytes().count(b"\n") > 1:
        # The store has been deleted or replaced, so this file is the only record of the earlier totals.
        kept = path.with_stem(path.stem + time.strftime(".%Y%m%dT%H%M%SZ", time.gmtime()))
        say(f"keeping the earlier {path} as {path.rename(kept)}")
    _write(path, store)
    (thread := threading.Thread(target=keep_writing, daemon=True)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        _write(path, store)


def _write(path: Path, store: CountStore) -> int:
    """Replace the file in one step, so that a reader never sees half of it. Gives its size."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    if target.exists() and not target.is_file():
        raise SetupError(f"cannot write totals to {path}: it is not an ordinary file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Without the byte-order mark, Excel does not read the names as UTF-8.
        with partial.open("w", encoding="utf-8-sig", newline="") as file:
            write_csv(file, store.totals())
        size = partial.stat().st_size
        os.replace(partial, target)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    return size
