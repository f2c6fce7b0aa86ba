"""Finds the files that a module's `import` statements name, those in functions too, without running them."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

#: By module name, a file's path and its source.
Sources = dict[str, tuple[str, bytes]]
#: Is given a module's name and path.
Filter = Callable[[str, str], bool]


def with_all_imports(known: Sources, is_wanted: Filter) -> Sources:
    """Nothing is looked for inside a package that is not wanted."""
    found, unread = dict(known), list(known)
    for name in unread:
        path, source = found[name]
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError, OSError):  # only an import of it would fail
            targets = [each for node in ast.walk(ast.parse(source)) for each in _targets(node, package)]
            for module, file in (each for target in targets for each in _files(target, is_wanted)):
                if module not in found:
                    found[module] = file, Path(file).read_bytes()
                    unread.append(module)
    return found


def _targets(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return [f"{base}.{alias.name}" for alias in node.names]
    return []


def _files(target: str, is_wanted: Filter) -> Iterator[tuple[str, str]]:
    name, folders = "", sys.path
    for part in target.split("."):
        name = f"{name}.{part}".lstrip(".")
        if issubclass(type(module := sys.modules.get(name)), ModuleType):
            # Reading an attribute in the usual way would make a lazy module load.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
        else:
            spec = PathFinder.find_spec(part, folders)
        if spec is None or (spec.origin and not is_wanted(name, spec.origin)):
            return
        if spec.origin:
            yield name, spec.origin
        folders = list(spec.submodule_search_locations or ())
