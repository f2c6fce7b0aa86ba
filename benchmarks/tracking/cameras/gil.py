"""How many cameras one worker's GIL allows, however fast the device: live cameras, and a free detector."""

import asyncio
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import processes
from benchmarks.serving import venvs
from benchmarks.tracking.cameras import clips, live
from benchmarks.tracking.cameras.tables import RATE, heading, row
from streamproc._cli.own_server import launched
from streamproc_tracking import Tracking

_SAMPLES_A_SECOND = 400
_BOXES = np.array([(20 + 68 * n, 100 + 9 * n, 70 + 68 * n, 250 + 9 * n, 0.95, 0) for n in range(12)])


class FreeDetector(Tracking):
    labels = ("person",)
    longest_side = 853

    def find_objects(self, images):
        return [_BOXES] * len(images)


@contextlib.contextmanager
def _server(checkout: Path | None):
    """A server inherits this process's module path, so that can point it at another checkout."""
    before = list(sys.path)
    sys.path[:0] = [str(checkout), str(checkout / "sessions")] if checkout else []
    with launched(f"tracking={__name__}:FreeDetector", "--device=cpu", "--workers=1") as (url, process):
        sys.path[:] = before
        yield url, max(processes.tree(process.pid)[1:], key=lambda pid: processes.cpu_seconds([pid]))


async def _measure(url: str, worker: int, cameras: int, rate: int | None, seconds: int, stacks: Path):
    """The worker's milliseconds with the GIL and of CPU for each frame, and the share of frames detected."""
    spy = venvs.python("py-spy", ["py-spy"]).with_name("py-spy")
    flags = f"--gil --nonblocking --format=raw --rate={_SAMPLES_A_SECOND} --duration={seconds} --pid={worker}"
    playing = asyncio.create_task(live.play(url, cameras, seconds + 1, rate))
    await asyncio.sleep(live.SETTLING)
    before = processes.cpu_seconds([worker])
    command = [spy, "record", *flags.split(), f"--output={stacks}"]
    said = await asyncio.to_thread(subprocess.check_output, command, text=True, stderr=subprocess.DEVNULL)
    cpu = (processes.cpu_seconds([worker]) - before) / seconds
    # A sample fails when the stack changes while it is read, so the GIL was held then too.
    samples = sum(map(int, re.search(r"Samples: (\d+) Errors: (\d+)", said).groups()))
    seen = await playing
    frames = sum(len(each.lags) for each in seen)
    to_ms = 1000 * (seconds + 1) / frames
    held = samples / _SAMPLES_A_SECOND / seconds
    return held * to_ms, cpu * to_ms, sum(each.detections for each in seen) / frames


def ceiling(against: Path | None, cameras: int, rounds: int, seconds: int, out: Path | None) -> None:
    checkouts = {"this": None} | ({against.name: against.resolve()} if against else {})
    fps = clips.real("MOT16-09").fps
    heading("", "GIL ms a frame", "Each round", "CPU ms a frame", "Share detected", "Cameras")
    with contextlib.ExitStack() as stack:
        out = out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {name: stack.enter_context(_server(folder)) for name, folder in checkouts.items()}
        for rate in None, RATE:
            turns = {name: [] for name in servers}
            for name, server in [*servers.items()] * rounds:
                stacks = out / f"{name}-{rate or 'all'}.txt"
                turns[name].append(asyncio.run(_measure(*server, cameras, rate, seconds, stacks)))
            for name, each in turns.items():
                gil, cpu, detected = map(statistics.median, zip(*each, strict=True))
                rounds_text = ", ".join(f"{turn[0]:.2f}" for turn in each)
                title = f"{name}, " + (f"`detect_rate={rate}`" if rate else "every frame")
                row(title, gil, rounds_text, cpu, detected, round(1000 / fps / gil))
