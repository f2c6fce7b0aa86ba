"""How many live cameras one machine holds. Each replays MOT16-09 in real time, from a keyframe of its own."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import numpy as np

import streamproc
from benchmarks.tracking.cameras import clips, runs
from benchmarks.tracking.cameras.tables import RATE, heading, row
from streamproc.media import packets

#: Seconds at the start that are not counted.
SETTLING = 3


@dataclass
class Seen:
    lags: list[float] = field(default_factory=list)
    detections: int = 0
    dropped: int = 0
    warned: bool = False


async def _replay(frames: list[dict], fps: float, seconds: float):
    began = time.time()
    for index, frame in zip(range(round(seconds * fps)), itertools.cycle(frames)):
        await asyncio.sleep(began + index / fps - time.time())
        yield frame | {"index": index, "time": index / fps, "wall_time": began + index / fps}


async def _camera(client, frames: list[dict], fps: float, delay: float, seconds: float, rate) -> Seen:
    await asyncio.sleep(delay)
    seen, options = Seen(), {"classes": ["person"], "detect_rate": rate}
    async with client.session("tracking", mode="live", options=options) as session:
        async for outcome in session.outcomes(_replay(frames, fps, SETTLING + seconds)):
            if outcome.error and not outcome.dropped:
                raise outcome.error
            if outcome.frame["time"] < SETTLING:
                continue
            seen.dropped += outcome.dropped
            if not outcome.dropped:
                seen.lags.append(time.time() - outcome.frame["wall_time"])
                seen.detections += outcome.result["detected"]
                seen.warned |= "warning" in outcome.result
    return seen


async def play(url: str, count: int, seconds: float, rate: float | None = RATE) -> list[Seen]:
    clip = clips.real("MOT16-09")
    frames = list(packets(clip.video))
    starts = itertools.cycle([index for index, frame in enumerate(frames) if frame["keyframe"]])
    async with streamproc.connect_async(url) as client:
        return await asyncio.gather(
            *(
                _camera(client, frames[start:] + frames[:start], clip.fps, number / count, seconds, rate)
                for number, start in zip(range(count), starts, strict=False)
            )
        )


def capacity(detector: str, first: int, workers: int, seconds: float) -> None:
    """Adds cameras until they no longer hold: no frame dropped, lag under a second, and no warning."""
    heading(f"Cameras, {detector}", "Detections/s, least to most", "Lag p99, s", "Frames dropped", "Holds")
    with runs.server(
        runs.light_model() if detector == "yolox" else None, f"--workers={workers}", "--max-load=inf"
    ) as server:
        for count in itertools.count(first):
            cameras = asyncio.run(play(server.url, count, seconds))
            rates = [each.detections / seconds for each in cameras]
            lag = float(np.percentile([lag for each in cameras for lag in each.lags] or [np.inf], 99))
            dropped = sum(each.dropped for each in cameras)
            warned = any(each.warned for each in cameras)
            verdict = "no" if dropped or lag >= 1 else "too few detections" if warned else "yes"
            row(count, f"{min(rates):.1f} to {max(rates):.1f}", lag, dropped, verdict)
            if verdict == "no":
                return
