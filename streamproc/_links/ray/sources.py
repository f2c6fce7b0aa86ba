"""Carries a handler that is given as a file to nodes that lack it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamproc.errors import SetupError


class Sources(NamedTuple):
    folder: str
    #: By path within the folder. The handler's own file is first.
    files: dict[str, bytes]


def collect(path: Path) -> Sources:
    """The file as it is now, with the modules and packages beside it that it imports, directly or not."""
    if not path.is_file():
        raise SetupError(f"there is no file {path}")
    folder = path.resolve().parent
    files = {path.name: path.read_bytes()}
    unread = [path.name]
    seen: set[str] = set()
    while unread:
        for name in set(_imports(files[unread.pop()])) - seen:
            seen.add(name)
            for module in [folder / f"{name}.py", *(folder / name).rglob("*.py")]:
                if module.is_file() and (key := module.relative_to(folder).as_posix()) not in files:
                    files[key] = module.read_bytes()
                    unread.append(key)
    return Sources(str(folder), files)


def _imports(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # the worker reports it, with the line
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def unpack(sources: Sources, spare: Path) -> Path:
    """The handler's file on this machine: in its own folder if that holds the same code, else in `spare`."""
    folder = Path(sources.folder)
    try:
        same = all((folder / name).read_bytes() == code for name, code in sources.files.items())
    except OSError:
        same = False
    if not same:
        folder = spare
        for name, code in sources.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(code)
    return folder / next(iter(sources.files))
