"""Runs frames through a real worker on one thread, so that who shares a batch is never left to chance."""

import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from streamproc._protocol import link
from streamproc._worker import loading
from streamproc._worker.faults import HANDLER_FAULTS, locate
from streamproc.testing._inline import InlineWorker


@dataclass
class Scenario:
    """One run of the stream under test."""

    frames: list[bytes]
    options: bytes
    #: For each other stream, how many frames older than ours it is. One that is as old has its frames in
    #: another order, so that no two streams have the same one.
    neighbours: tuple[int, ...] = ()
    #: Whether their frames share batches with ours, or only take turns with them.
    batched: bool = False
    position: int = 0
    snapshot: list[bytes] = field(default_factory=list)
    save_at: tuple[int, ...] = ()


@dataclass
class Findings:
    #: The encoded results by `seq`. The last one is from `close`.
    results: dict[int, bytes] = field(default_factory=dict)
    snapshots: dict[int, list[bytes]] = field(default_factory=dict)
    failure: str = ""


def run_scenarios(spec: link.Spec, scenarios: list[Scenario]) -> list[Findings]:
    """One after another, on one instance of the handler."""
    try:
        handler = loading.load(spec)
    except HANDLER_FAULTS as error:
        return [Findings(failure=f"the handler cannot start: {locate(error)}") for _ in scenarios]
    worker, findings = InlineWorker(handler, spec), []
    for scenario in scenarios:
        handler.snapshot_frames = 1 if scenario.save_at else sys.maxsize
        findings.append(_run(worker, scenario))
    return findings


def _run(worker: InlineWorker, scenario: Scenario) -> Findings:
    # The stream under test is key 0. It goes second, so that it is neither end of a batch.
    keys = [*range(1, len(scenario.neighbours) + 1)]
    keys.insert(1, 0)
    head_starts = (0, *scenario.neighbours)
    frames, findings = scenario.frames, Findings()
    pieces: list[bytes] = []

    def settle(commands: list[link.Command]) -> None:
        for event in worker.run(*commands):
            if getattr(event, "key", None) == 0:
                _note(event, scenario, findings, pieces)

    start = scenario.position
    for key in keys:
        name, options, snapshot = f"check-{key}", scenario.options, scenario.snapshot if key == 0 else []
        settle([link.OpenStream(key, name, name, options, False, False, snapshot, start, 0, start, 0)])
    for step in range(start - max(head_starts), len(frames)):
        commands = []
        for key in keys:
            if (seq := step + head_starts[key]) >= start:
                shift = 0 if head_starts[key] else key * max(1, len(frames) // len(keys))
                data = memoryview(frames[(seq + shift) % len(frames)])
                commands.append(link.RunFrame(key, seq, data, 0, False, "", None, 0))
        for some in [commands] if scenario.batched else [[command] for command in commands]:
            settle([*some])
    settle([link.CloseStream(key, len(frames) + head_starts[key], 0) for key in keys])
    return findings


def _note(event: link.Event, scenario: Scenario, findings: Findings, pieces: list[bytes]) -> None:
    match event:
        case link.FrameDone():
            findings.results[event.seq] = event.data
        case link.StreamClosed():
            findings.results[len(scenario.frames)] = event.data
        case link.SnapshotPiece():
            pieces.append(event.data)
        case link.SnapshotTaken():
            if event.position in scenario.save_at:
                findings.snapshots[event.position] = pieces.copy()
            pieces.clear()
        case link.FrameFailed() if not findings.failure:
            findings.failure = f"frame {event.seq} failed: {event.message}\n{event.trace}".rstrip()
        case link.StreamLost() if not findings.failure:
            findings.failure = f"{event.message}\n{event.trace}".rstrip()


def main() -> None:
    """In a fresh process: the file holds the request, and gets the answer."""
    path = Path(sys.argv[1])
    spec, scenarios = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(run_scenarios(spec, scenarios)))
