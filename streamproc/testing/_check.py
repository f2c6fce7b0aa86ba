"""`check_handler`: runs one stream several ways, and says what a difference points to."""

import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamproc import _chain, _children
from streamproc._protocol import codec, link
from streamproc._worker.loading import split_target
from streamproc.handler import Handler
from streamproc.testing._compare import difference
from streamproc.testing._scenarios import Findings, Scenario, run_scenarios

_SAME_AGE = (0, 0, 0)

_RANDOM = (
    "it uses randomness that is not seeded: seed a frame's from `stream.seed`, "
    "and load or seed the weights that `__init__` makes"
)
_SHARED = "it keeps state outside `stream.state`, such as on the class, the handler or a module"
_BATCH = "its results depend on what else is in the batch, such as by padding, normalising or ordering"
_RAGGED = (
    "its results depend on the other streams' ages, such as by padding their histories without a mask, "
    "or by using one stream's length or position for all"
)
_SNAPSHOT = "its snapshot leaves something out, or it keeps state outside `stream.state`"


class CheckFailed(AssertionError):
    """The handler would break a promise. The message says where, and the likely cause."""


def check_handler(
    handler: type[Handler] | str,
    frames: Iterable[Any],
    *,
    options: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
    tolerance: float = 1e-4,
) -> None:
    """Raise `CheckFailed` unless the results are the same alone, batched, and restored in a fresh process.

    `frames` should be a few ordinary ones that differ from each other. Floats may differ by `tolerance`,
    relative plus absolute.
    """
    alone = Scenario([codec.encode(frame) for frame in frames], codec.encode(dict(options or {})))
    if len(alone.frames) < 2:
        raise ValueError("check_handler needs at least two frames")
    spec = link.Spec("check", _target(handler), dict(settings or {}), device)
    count = len(alone.frames)
    baseline, again, in_turns, batched, ragged = _in_fresh_process(
        spec,
        replace(alone, save_at=(1, count // 2, count - 1)),
        alone,
        replace(alone, neighbours=_SAME_AGE),
        replace(alone, neighbours=_SAME_AGE, batched=True),
        replace(alone, neighbours=(max(2, count // 2), 1, -1), batched=True),
    )
    if baseline.failure:
        raise CheckFailed(baseline.failure)

    def require_same(findings: Findings, how: str, cause: str) -> None:
        if found := _first_difference(baseline, findings, tolerance):
            (fresh,) = _in_fresh_process(spec, alone)
            cause = _RANDOM if _first_difference(baseline, fresh, tolerance) else cause
            raise CheckFailed(f"{how}, {found}\nLikely cause: {cause}.")

    require_same(again, "run a second time", _SHARED)
    require_same(in_turns, "taking turns with other streams", _SHARED)
    require_same(batched, "batched with other streams", _BATCH)
    require_same(ragged, "batched with older and younger streams", _RAGGED)
    restores = [replace(alone, position=at, snapshot=pieces) for at, pieces in baseline.snapshots.items()]
    for scenario, findings in zip(restores, _in_fresh_process(spec, *restores), strict=True):
        require_same(findings, f"restored in a fresh process before frame {scenario.position}", _SNAPSHOT)


def _first_difference(baseline: Findings, findings: Findings, tolerance: float) -> str | None:
    for seq, data in findings.results.items():
        if found := difference(codec.decode(baseline.results[seq]), codec.decode(data), tolerance):
            whose = "close" if seq == max(baseline.results) else f"frame {seq}"
            return f"{whose}'s {found}"
    return findings.failure or None


def _target(handler: type[Handler] | str) -> Any:
    """The text by which a fresh process can load the handler, or the class itself if there is none."""
    if isinstance(handler, str):
        return split_target(handler)[1]
    if stages := {name: _target(stage) for name, stage in _chain.stages_of(handler).items()}:
        return _chain.written(stages) if all(isinstance(each, str) for each in stages.values()) else handler
    file = getattr(sys.modules.get(handler.__module__), "__file__", None)
    if file is None or "." in handler.__qualname__:
        warnings.warn(
            f"{handler.__name__} is not at the top level of a file, so it is checked in this process, "
            "where state kept on its class or module can go unnoticed",
            stacklevel=3,
        )
        return handler
    # A module of a package may use relative imports; any other is found most surely by its file.
    in_package = Path(file).with_name("__init__.py").exists() and handler.__module__ != "__main__"
    return f"{handler.__module__ if in_package else file}:{handler.__name__}"


def _in_fresh_process(spec: link.Spec, *scenarios: Scenario) -> list[Findings]:
    if not scenarios or not isinstance(spec.target, str):
        return run_scenarios(spec, [*scenarios]) if scenarios else []
    if "_streamproc_checking" in sys._xoptions:
        raise CheckFailed(
            'check_handler runs when its file is imported: put it under `if __name__ == "__main__"`'
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scenarios")
        path.write_bytes(pickle.dumps((spec, [*scenarios])))
        program = "from streamproc.testing._scenarios import main; main()"
        status = subprocess.run(
            [sys.executable, "-X", "_streamproc_checking", "-P", "-c", program, path],
            env=_children.environment(),
        ).returncode
        if status:
            raise CheckFailed(f"the handler ended its process, with status {status}")
        findings: list[Findings] = pickle.loads(path.read_bytes())
    return findings
