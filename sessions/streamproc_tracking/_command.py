"""`streamproc track`: follow the objects in videos, cameras or files of detections."""

import argparse
import contextlib
import importlib
import itertools
import logging
import math
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from streamproc import SetupError, commands
from streamproc_tracking._runner import sources
from streamproc_tracking._runner.outputs import OutputPaths
from streamproc_tracking._runner.runner import SourceRunner
from streamproc_tracking._site.run import run_site

HELP = "track objects in videos, folders of images, cameras or detection files"

_DETECTIONS_FPS = 30.0
_RECONNECT_SECONDS = 60.0
_OPENED_AT_ONCE = 32
_OPTION_FLAGS = ("min_score", "fps", "detect_rate", "detect_every", "keep_lost", "camera_motion")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="*", metavar="SOURCE", help="a video, a folder of images, a URL or a webcam's number"
    )
    add(
        "--config", type=Path, metavar="FILE", help="run the cameras of a site file, and send their events on"
    )
    add("--detections", action="append", default=[], metavar="FILE", help="track a MOT file's boxes instead")
    add("--out", type=Path, metavar="DIR", help="write a file for each source here, not to standard output")
    add("--format", choices=["jsonl", "mot"], default="jsonl", help="default: jsonl")
    add("--render", action="store_true", help="also write NAME.tracked.mp4, with boxes, IDs and trails")
    add("--classes", metavar="A,B", help="track only these, such as person,car")
    add("--min-score", type=float, metavar="S", help="ignore weaker boxes (default: what suits the detector)")
    add("--detect-rate", type=float, metavar="R", help="detect at most R times in a second of video")
    add("--detect-every", type=int, metavar="N", help="detect on every Nth frame")
    add("--keep-lost", type=float, metavar="SECONDS", help="how long an unseen object keeps its ID")
    add("--camera-motion", action="store_true", default=None, help="allow for a camera that pans or shakes")
    for flag, points in ("--line", "X,Y,X,Y"), ("--zone", "X,Y,X,Y,X,Y..."):
        add(flag, action="append", type=_place, metavar=f"NAME={points}", help=f"count at this {flag[2:]}")
    add(
        "--fps",
        type=float,
        help="the rate of images or raw video (default: 30), or of polling a snapshot URL (5)",
    )
    add("--track", metavar="N|CODE", help="a video track's number from 0, or its language")
    add(
        "--retry-for",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="how long to wait for a camera that is down, or for its server (default: for ever)",
    )
    add("--frames", type=int, metavar="N", help="stop each source after N frames")
    add("--mode", choices=["lossless", "live"], help="default: live for a camera, lossless for a recording")
    commands.add_client_arguments(parser)


def _place(text: str) -> tuple[str, list[list[float]]]:
    name, _, numbers = text.rpartition("=")
    with contextlib.suppress(ValueError):
        values = [float(number) for number in numbers.split(",")]
        if name and len(values) % 2 == 0:
            return name, [values[at : at + 2] for at in range(0, len(values), 2)]
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a name and pairs of numbers, as in door=10,400,600,400"
    )


def run(args: argparse.Namespace) -> int:
    _check(args)
    # The handler logs warnings that its results carry too, and each runner prints those itself.
    warnings = logging.getLogger("streamproc.tracking.streams")
    warnings.disabled = True
    try:
        return run_site(args) if args.config else _run_sources(args)
    finally:
        warnings.disabled = False


def _run_sources(args: argparse.Namespace) -> int:
    with commands.Screen() as screen:
        # Sources are opened first, so that a mistyped name is reported before a model loads.
        names = args.sources + args.detections
        video = partial(sources.video, fps=args.fps, track=args.track, retry_for=args.retry_for)
        boxes = partial(sources.detections, fps=args.fps or _DETECTIONS_FPS)
        openers = [partial(video, name, mode=args.mode) for name in args.sources]
        openers += [partial(boxes, name, mode=args.mode) for name in args.detections]
        # At once, because a camera that is off may take ten seconds to time out.
        with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
            opened = list(pool.map(operator.call, openers))
        paths = [
            OutputPaths(stem, args.out, args.format, args.render) for stem in commands.output_names(names)
        ]
        if args.out:
            commands.prepare_folder(args.out, [path for each in paths for path in each.all()], names)
        settings, options = None if args.sources else {"model": "none"}, _options(args)
        patience = args.retry_for if any(source.is_camera for source in opened) else _RECONNECT_SECONDS
        with commands.open_client(args, "tracking", settings=settings, reconnect_for=patience) as client:
            # A trial session reports a wrong server or option once, before any file is written.
            client.session("tracking", options=options).close()
            jobs = []
            for name, path, first, opener in zip(names, paths, opened, openers, strict=True):
                tries = itertools.chain([first], iter(opener, None))
                limits = {"retry_for": args.retry_for, "max_frames": args.frames}
                jobs.append(
                    SourceRunner(
                        commands.shown(name), client, screen, options, path, tries.__next__, **limits
                    )
                )
            return commands.run_jobs(jobs, screen)


def _check(args: argparse.Namespace) -> None:
    count = len(args.sources) + len(args.detections)
    if args.config and (count or _options(args) or args.track or args.mode):
        raise SetupError("with --config, sources and their options go in that file")
    if args.config and (args.frames or args.retry_for != math.inf):
        raise SetupError("a site runs until it is stopped, so --config takes no --frames or --retry-for")
    if not (count or args.config):
        raise SetupError("give a source to track, --detections FILE or --config FILE")
    for flag, rate in ("--fps", args.fps), ("--detect-rate", args.detect_rate):
        if rate is not None and not 0 < rate < math.inf:
            raise SetupError(f"{flag} must be above 0, not {rate:g}")
    if not args.retry_for >= 0:
        raise SetupError(f"--retry-for must be 0 or more, not {args.retry_for:g}")
    if args.frames is not None and args.frames < 1:
        raise SetupError(f"--frames must be 1 or more, not {args.frames}")
    if args.format == "mot" and count > 1 and not args.out:
        raise SetupError("--format mot with several sources needs --out DIR")
    if args.render and args.detections:
        raise SetupError("--render needs images, and --detections has none")
    if args.render and not args.out:
        raise SetupError("--render needs --out DIR")
    here = not (args.server or args.config)
    with commands.needs_extra("tracking-onnx" if here else "media"):
        for module in ["av", "PIL", "tqdm", "webencodings", *["scipy"] * here]:
            importlib.import_module(module)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTION_FLAGS}
    options["classes"] = [name.strip() for name in (args.classes or "").split(",") if name.strip()] or None
    options["lines"], options["zones"] = args.line and dict(args.line), args.zone and dict(args.zone)
    return {name: value for name, value in options.items() if value is not None}
