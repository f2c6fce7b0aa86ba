"""Finds the class that a target names, or a chain's classes, and has it built."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamproc import _chain
from streamproc._extras import needs_extra
from streamproc._protocol.link import Spec
from streamproc._worker import chain, gradients
from streamproc._worker.arguments import by_stage, unknown
from streamproc._worker.building import TRAITS, Builder, batched_methods, check
from streamproc._worker.pinning import WorkerCode
from streamproc.errors import SetupError
from streamproc.handler import Handler


def split_target(text: str) -> tuple[str, str]:
    """The name and the target in `tracking`, `name=package.module:Class` or `name=path/file.py:Class`."""
    name, named, target = text.partition("=")
    if not named or ("+" in name and _chain.stages_of(text)):
        # A chain takes its first stage's name, so that this stage's clients and routes find it.
        own = text.rpartition(":")[2].lower() if ":" in text else text
        name, target = next(iter(_chain.stages_of(text)), own), text
    for each in _chain.stages_of(target).values() or [target]:
        if isinstance(each, str) and ":" not in each:
            _registered(each)
    if not re.fullmatch(r"[\w-]+", name):
        raise SetupError(f"a handler's name has only letters, digits, _ and -, unlike {name!r}")
    return name, target


def target_of(given: Any) -> str:
    """How another process, with the same `sys.path`, can find this class."""
    if stages := _chain.stages_of(given):
        return _chain.written(
            {name: each if isinstance(each, str) else target_of(each) for name, each in stages.items()}
        )
    cls = check(given)
    module = sys.modules.get(cls.__module__)
    name, file = getattr(getattr(module, "__spec__", None), "name", ""), getattr(module, "__file__", None)
    if getattr(module, cls.__name__, None) is cls:
        # The finders are asked, because `sys.modules` also has modules that were loaded from a path.
        if name and any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path):
            return f"{name}:{cls.__name__}"
        if file and file.endswith(".py"):
            return f"{Path(file).resolve()}:{cls.__name__}"
    raise SetupError(
        f"workers are processes, and cannot import {cls.__qualname__}: define it at the top level of a file, "
        "or run it in this process with streamproc.local"
    )


def _registered(name: str) -> importlib.metadata.EntryPoint:
    points = importlib.metadata.entry_points(group="streamproc.handlers")
    if name not in points.names:
        raise SetupError(
            f"{unknown('handler', name, points.names)} (your own is written name=path/file.py:Class)"
        )
    return points[name]


def load(spec: Spec, code: WorkerCode | None = None) -> Handler:
    with gradients.mode(False):
        handler = _load(spec, code or WorkerCode(spec))
        gradients.note_wanted(handler)
    return handler


def _load(spec: Spec, code: WorkerCode) -> Handler:
    files: dict[Path, Any] = {}
    if not (stages := _chain.stages_of(spec.target)):
        with _install_hint(spec.target):
            cls = _find(spec.target, files, code)
            if not (stages := _chain.stages_of(cls)):
                code.note_imported([check(cls)])
                handler = (builder := Builder(cls)).build(spec.settings, spec.device)
                code.note_built([builder.arguments])
                return handler
    return _load_chain(stages, spec, files, code)


def _load_chain(
    stages: Mapping[str, _chain.Stage], spec: Spec, files: dict[Path, Any], code: WorkerCode
) -> Handler:
    classes = {}
    for name, target in stages.items():
        with _install_hint(target):
            if _chain.stages_of(cls := _find(target, files, code)):
                raise SetupError(f"the stage {name!r} is a chain itself: list its stages instead")
            classes[name] = check(cls)
    code.note_imported(classes.values())
    builders = {name: Builder(cls) for name, cls in classes.items()}
    known = {name: builder.settings for name, builder in builders.items()}
    catch_all = next((name for name, builder in builders.items() if builder.takes_any), None)
    try:
        settings = by_stage(spec.settings, known, catch_all, "setting")
    except ValueError as error:
        raise SetupError(str(error)) from None
    # The strictest stage decides a trait, so raising it for one stage would change nothing.
    for trait in spec.settings.keys() & TRAITS.keys():
        if all(trait in builder.standard_settings for builder in builders.values()):
            for own in settings.values():
                own.setdefault(trait, spec.settings[trait])
    built = {}
    for name, builder in builders.items():
        with _install_hint(stages[name]):
            built[name] = builder.build(settings[name], spec.device)
        for method in batched_methods(type(built[name])):
            # For metrics, where two stages' methods of one name must stay apart.
            getattr(built[name], method).name = f"{name}.{method}"
    code.note_built([builder.arguments for builder in builders.values()])
    return chain.make_chain(built)


def _install_hint(target: Any) -> contextlib.AbstractContextManager[None]:
    """Names the extra that a built-in handler needs."""
    dist = _registered(target).dist if isinstance(target, str) and ":" not in target else None
    return needs_extra(target) if dist is not None and dist.name == "streamproc" else contextlib.nullcontext()


def _find(target: Any, files: dict[Path, Any], code: WorkerCode) -> Any:
    """`files` caches imported files, since importing one again would break the pickling of its classes."""
    if not isinstance(target, str):
        return target
    source, _, name = (target if ":" in target else _registered(target).value).rpartition(":")
    if source.endswith(".py"):
        if (path := Path(source).resolve()) not in files:
            if any(path.stem == other.stem for other in files):
                raise SetupError(f"two stages are in different files named {path.name}: rename one")
            files[path] = _import_file(Path(source), code)
        module = files[path]
    else:
        module = importlib.import_module(source)
    try:
        return getattr(module, name)
    except AttributeError:
        if name in dir(module):
            raise  # the module loads the class lazily, and that failed
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise SetupError(f"{source}: {unknown('class', name, classes)}") from None


def _import_file(path: Path, code: WorkerCode) -> Any:
    # Snapshots name the module, so the name must not depend on the folder, nor shadow a library.
    name = f"_streamproc_file_{path.stem.replace('.', '_')}"
    try:
        source = code.source(name, str(path.absolute()))
    except (FileNotFoundError, IsADirectoryError):
        raise SetupError(f"there is no file {path}") from None
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path.absolute(), "exec"), vars(module))
    return module


def has_background_calls(handler: Handler) -> bool:
    stages = handler.stages.values() if isinstance(handler, chain.Chain) else [handler]
    return any(getattr(stage, name).background for stage in stages for name in batched_methods(type(stage)))
