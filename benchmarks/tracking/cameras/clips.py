"""The clips under $STREAMPROC_DATA, and those made from them, which are kept in .peers/clips."""

import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

MADE = Path(__file__).resolve().parents[3] / ".peers" / "clips"
REAL = "MOT16-09", "KITTI-17", "PETS09-S2L1"


@dataclass(frozen=True)
class Clip:
    name: str
    video: Path
    #: Holds gt/gt.txt and seqinfo.ini.
    truth: Path | None = None

    @property
    def fps(self) -> float:
        with av.open(self.video) as container:
            return float(container.streams.video[0].average_rate)


def data() -> Path:
    if not (folder := os.environ.get("STREAMPROC_DATA")):
        raise SystemExit("set STREAMPROC_DATA to the folder of evaluation data")
    return Path(folder)


def real(name: str) -> Clip:
    if name == "PETS09-S2L1":
        return Clip(name, data() / f"video/{name}.avi", data() / "mot/MOT15-frcnn" / name)
    return Clip(name, data() / f"camera/{name}.mp4", data() / "camera" / name / name)


def still(seconds: int = 20) -> Clip:
    """One picture of MOT16-09, with a sensor's noise."""
    clip = Clip("still", MADE / f"still-{seconds}.mp4")
    if not clip.video.exists():
        with av.open(real("MOT16-09").video) as container:
            picture = next(container.decode(video=0)).to_ndarray(format="yuv420p")
        random = np.random.default_rng(0)
        noisy = [(picture + random.normal(0, 2, picture.shape)).round().clip(0, 255) for _ in range(16)]
        noisy = [each.astype(np.uint8) for each in noisy]
        _encode(clip.video, (noisy[n] for n in random.integers(16, size=30 * seconds)), 30, "yuv420p")
    return clip


def moving(name: str, seed: int = 0) -> Clip:
    """The clip as a camera that pans and shakes would see it: a window that moves over its pictures."""
    source, name = real(name), f"{name}-moving-{seed}"
    clip = Clip(name, MADE / f"{name}.mp4", MADE / name)
    if clip.video.exists():
        return clip
    truth = np.loadtxt(source.truth / "gt/gt.txt", delimiter=",")
    with av.open(source.video) as container:
        stream = container.streams.video[0]
        size, rate = np.array([stream.width, stream.height]), stream.average_rate
        window = (size * (0.7, 0.9)).astype(int) // 2 * 2
        corners = _path(stream.frames, float(rate), size - window, seed)
        truth[:, 2:4] -= corners[truth[:, 0].astype(int) - 1]
        low, high = truth[:, 2:4].clip(0, window), (truth[:, 2:4] + truth[:, 4:6]).clip(0, window)
        in_view = (high - low).prod(axis=1) > truth[:, 4:6].prod(axis=1) / 3
        truth[:, 2:4], truth[:, 4:6] = low, high - low
        (clip.truth / "gt").mkdir(parents=True, exist_ok=True)
        np.savetxt(clip.truth / "gt/gt.txt", truth[in_view], "%g", delimiter=",")
        shutil.copyfile(source.truth / "seqinfo.ini", clip.truth / "seqinfo.ini")
        pictures = (
            frame.to_ndarray(format="rgb24")[y : y + window[1], x : x + window[0]]
            for frame, (x, y) in zip(container.decode(stream), corners, strict=True)
        )
        _encode(clip.video, pictures, rate, "rgb24")
    return clip


def _path(frames: int, rate: float, room: np.ndarray, seed: int) -> np.ndarray:
    """The window's corner in each frame: a sweep every 4 s, and a hand's tremor of 1 to 4 Hz."""
    random, times = np.random.default_rng(seed), np.arange(frames)[:, None] / rate
    sweep = np.sin(2 * np.pi * (times / (4, 7) + random.random(2))) * (0.42, 0.2)
    shake = sum(np.sin(2 * np.pi * (times * hertz + random.random(2))) for hertz in (1.1, 2.3, 3.7))
    return ((0.5 + sweep + shake * (0.025, 0.08)) * room).astype(int)


def _encode(path: Path, pictures, rate, layout: str) -> None:
    """As an IP camera does: no B-frames, a keyframe every 2 s, and at most 4 Mbit/s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = (av.VideoFrame.from_ndarray(np.ascontiguousarray(each), layout) for each in pictures)
    first, unfinished = next(frames), path.with_suffix(".part")
    options = {"preset": "superfast", "profile": "main", "crf": "21", "maxrate": "4M", "bufsize": "8M"}
    with av.open(unfinished, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options | {"bf": "0", "g": str(round(2 * rate))})
        stream.width, stream.height, stream.thread_count = first.width, first.height, 1
        for frame in itertools.chain([first], frames, [None]):
            container.mux(stream.encode(frame))
    unfinished.rename(path)
