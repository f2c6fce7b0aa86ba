"""Records the code that a worker runs, and makes a replacement run the same whatever is on disk by then.

The source of the user's own modules goes to the server, which hands it to the next worker to import. An
installed library cannot be held still, so only a digest of each of its modules goes, to show that it changed.
"""

import contextlib
import functools
import hashlib
import importlib.abc
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from streamproc._protocol import link
from streamproc._worker.imports import with_all_imports

#: Reading the largest compiled modules would slow every start, so their size has to do.
_MAX_DIGESTED_BYTES = 2**23
#: Found now, because `sysconfig` imports a module, which fails inside the hook that another import calls.
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _library_digest(path: str) -> str:
    size = os.path.getsize(path)
    return str(size) if size > _MAX_DIGESTED_BYTES else _digest(Path(path).read_bytes())


def _is_own(name: str, path: str) -> bool:
    """Whether it is a Python file that is neither Python's, nor ours, nor installed by a package manager."""
    package = name.partition(".")[0]
    if package == "streamproc" or package in sys.stdlib_module_names or not path.endswith(".py"):
        return False
    depth = name.count(".") + (os.path.basename(path) == "__init__.py")
    folders = Path(path).parents
    return not _holds_installed_packages(folders[min(depth, len(folders) - 1)])


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    known = folder.name in ("site-packages", "dist-packages") or folder == _STANDARD_LIBRARY
    return known or any(folder.glob("*.dist-info"))


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: "WorkerCode") -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType | None:
        source = self._code.source(self.name, self.path)
        # Python trusts cached bytecode even after an edit within the same second, and a roll must not.
        with contextlib.suppress(OSError):
            file, cached = Path(self.path), Path(importlib.util.cache_from_source(self.path))
            is_current = not cached.exists() or cached.stat().st_mtime_ns > file.stat().st_mtime_ns
            if is_current and file.read_bytes() == source:
                return super().get_code(fullname)
        return self.source_to_code(source, self.path)


class WorkerCode(importlib.abc.MetaPathFinder):
    """Until `install` is called it knows only the handler's own file, as suits a worker on a thread."""

    def __init__(self, spec: link.Spec) -> None:
        self.digests = link.CodeDigests()
        self._spec, self._installed = spec, False
        self._modules: dict[str, link.Module] = {}
        self._reported: set[str] = set()
        #: The length of `sys.modules` at the last report.
        self.module_count = 0

    def install(self) -> None:
        self._installed = True
        sys.meta_path.insert(0, self)

    def _pinned(self, name: str) -> link.Module | None:
        module = self._spec.modules.get(name) if self._spec.pinned else None
        return module if module is not None and module.source is not None else None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Only the finders behind this one, since one that a library puts in front may have called it.
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None and (pinned := self._pinned(name)):
            spec = importlib.util.spec_from_file_location(name, pinned.path)
        elif spec is None and any(
            self._pinned(each) for each in self._spec.modules if each.startswith(f"{name}.")
        ):
            spec = ModuleSpec(name, None, is_package=True)  # a folder without `__init__.py`, which is gone
        if spec and type(spec.loader) is SourceFileLoader and _is_own(name, spec.loader.path):
            spec.loader = _PinnedLoader(name, spec.loader.path, self)
        return spec

    def source(self, name: str, path: str) -> bytes:
        """What to run as this module of the user's."""
        known = self._modules.get(name) or self._pinned(name)
        source = Path(path).read_bytes() if known is None or known.source is None else known.source
        self._modules[name] = link.Module(path, _digest(source), source)
        if known is not None:  # so that tracebacks show the lines that run
            lines = source.decode(errors="replace").splitlines(keepends=True)
            linecache.cache[path] = len(source), None, lines, path
        return source

    def note_imported(self, classes: Iterable[type]) -> None:
        """Call before the handler is built, since what `__init__` imports may depend on the device."""
        self._add_libraries(_imported_files())
        packages = {base.__module__.partition(".")[0] for each in classes for base in each.__mro__}
        packages.discard("streamproc")
        counted = sorted(
            (name, module.digest)
            for name, module in self._modules.items()
            if self._spec.version_libraries or module.source is not None or name.partition(".")[0] in packages
        )
        self.digests = link.CodeDigests(_digest(repr(counted).encode()))

    def note_built(self, settings: list[dict[str, Any]]) -> None:
        own = {name: (each.path, each.source) for name, each in self._modules.copy().items() if each.source}
        # Parsing takes time, and a replacement has its version already.
        if self._installed and not self._spec.pinned:
            own = with_all_imports(own, _is_own)
        sources = sorted((name, _digest(source)) for name, (_, source) in own.items())
        # An object's address is no part of a setting.
        text = re.sub(r" at 0x\w+", "", repr((self.digests.imported, sources, settings)))
        self.digests = link.CodeDigests(self.digests.imported, _digest(text.encode()))

    def note_deployed(self) -> None:
        """Add the modules that earlier workers had and this one has yet to import, as it would find them."""
        self._add_libraries(_imported_files())
        for name, module in self._spec.modules.items():
            if module.source is not None and name not in self._modules:
                with contextlib.suppress(OSError):
                    self.source(name, module.path)
        self._add_libraries((name, module.path) for name, module in self._spec.modules.items())

    def unreported(self) -> dict[str, link.Module]:
        self.module_count = len(sys.modules)
        self._add_libraries(_imported_files())
        new = {name: module for name, module in self._modules.copy().items() if name not in self._reported}
        self._reported.update(new)
        return new

    def _add_libraries(self, files: Iterable[tuple[str, str]]) -> None:
        for name, path in files if self._installed else ():
            if name not in self._modules:
                with contextlib.suppress(OSError):
                    self._modules[name] = link.Module(path, _library_digest(path))


def _imported_files() -> Iterator[tuple[str, str]]:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in sys.stdlib_module_names and issubclass(type(module), ModuleType):
            # Reading an attribute in the usual way would make a lazy module load.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            # A module of the user's is in `sys.modules` a moment before its source is read.
            is_library = isinstance(spec, ModuleSpec) and not isinstance(spec.loader, _PinnedLoader)
            if is_library and spec.has_location and spec.name == name:
                yield name, spec.origin
