"""`streamproc track`: follow the objects in videos, cameras or files of detections."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import sys
from pathlib import Path
from typing import Any

from streamproc._cli import connection, outputs
from streamproc._cli.track_jobs import Job, Source, run_jobs
from streamproc._extras import needs_extra
from streamproc.errors import SetupError
from streamproc.media import video
from streamproc.media._mot import read_detections

HELP = "track objects in videos, folders of images, cameras or detection files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="*", metavar="SOURCE", help="a video, a folder of images, a URL or a webcam's number"
    )
    add("--detections", action="append", default=[], metavar="FILE", help="track a MOT file's boxes instead")
    add("--out", type=Path, metavar="DIR", help="write a file for each source here, not to standard output")
    add("--format", choices=["jsonl", "mot"], default="jsonl", help="default: jsonl")
    add("--render", action="store_true", help="also write NAME.tracked.mp4, with boxes, IDs and trails")
    add("--classes", metavar="A,B", help="track only these, such as person,car")
    add("--min-score", type=float, metavar="S", help="ignore weaker boxes (default: what suits the detector)")
    add("--detect-every", type=int, metavar="N", help="detect on every Nth frame, and predict between")
    add("--keep-lost", type=float, metavar="SECONDS", help="how long an unseen object keeps its ID")
    add("--camera-motion", action="store_true", default=None, help="allow for a camera that pans or shakes")
    add("--fps", type=float, default=30.0, help="the rate of images and detections (default: 30)")
    add("--frames", type=int, metavar="N", help="stop each source after N frames")
    add("--mode", choices=["lossless", "live"], help="default: live for a camera, lossless for a recording")
    connection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    # Sources come first: a mistyped name should not wait for a model to load.
    sources = [_video(name, args.fps) for name in args.sources]
    sources += [_detections(name, args.fps) for name in args.detections]
    stems = outputs.stems(args.sources + args.detections)
    jobs = [_job(source, stem, args) for source, stem in zip(sources, stems, strict=True)]
    _prepare_folder(args, jobs)
    settings = None if args.sources else {"model": "none"}
    with connection.open_client(args, "tracking", settings) as client:
        run_jobs(client, jobs, _options(args))
    for job in jobs:
        if not job.problem:
            print(job.summary(), file=sys.stderr)
    if problems := [job.problem for job in jobs if job.problem]:
        raise SetupError("; ".join(problems))
    return 0


def _check(args: argparse.Namespace) -> None:
    count = len(args.sources) + len(args.detections)
    if not count:
        raise SetupError("give a source to track, or --detections FILE")
    if not (math.isfinite(args.fps) and args.fps > 0):
        raise SetupError(f"--fps must be above 0, not {args.fps:g}")
    if args.frames is not None and args.frames < 1:
        raise SetupError(f"--frames must be 1 or more, not {args.frames}")
    if args.format == "mot" and count > 1 and not args.out:
        raise SetupError("--format mot with several sources needs --out DIR")
    if args.render and args.detections:
        raise SetupError("--render needs images, and --detections has none")
    if args.render and not args.out:
        raise SetupError("--render needs --out DIR")
    with needs_extra("media"):
        import tqdm  # noqa: F401

        if args.render:
            import streamproc.media._rendering  # noqa: F401


def _video(name: str, fps: float) -> Source:
    frames = video(name, fps=fps)
    return Source(frames.name, frames, frames.fps, frames.length, frames.mode, frames.close)


def _detections(name: str, fps: float) -> Source:
    boxes = read_detections(name)
    return Source(name, ({"detections": rows, "time": n / fps} for n, rows in enumerate(boxes)), fps)


def _job(source: Source, stem: str, args: argparse.Namespace) -> Job:
    source = dataclasses.replace(source, mode=args.mode or source.mode)
    if args.frames:
        source.frames = itertools.islice(source.frames, args.frames)
        source.length = min(args.frames, source.length or args.frames)
    job = Job(source, stem, mot=args.format == "mot")
    if args.out:
        job.text_path = args.out / f"{stem}.{'txt' if job.mot else 'jsonl'}"
        job.video_path = args.out / f"{stem}.tracked.mp4" if args.render else None
    return job


def _prepare_folder(args: argparse.Namespace, jobs: list[Job]) -> None:
    if not args.out:
        return
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {args.out}: {error.strerror}") from None
    written = [path for job in jobs for path in (job.text_path, job.video_path) if path]
    for path, name in itertools.product(written, args.sources + args.detections):
        with contextlib.suppress(OSError):
            if os.path.samefile(path, name):
                raise SetupError(f"the output would overwrite {name}; choose another --out")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {
        "classes": [name.strip() for name in (args.classes or "").split(",") if name.strip()] or None,
        "min_score": args.min_score,
        "detect_every": args.detect_every,
        "keep_lost": args.keep_lost,
        "camera_motion": args.camera_motion,
    }
    return {name: value for name, value in options.items() if value is not None}
