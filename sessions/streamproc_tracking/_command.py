"""`streamproc track`: follow the objects in videos, cameras or files of detections."""

import argparse
import contextlib
import importlib
import itertools
import logging
import math
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from streamproc import SetupError, commands
from streamproc_tracking._runner import sources
from streamproc_tracking._runner.outputs import OutputPaths
from streamproc_tracking._runner.runner import RunContext, SourceRunner
from streamproc_tracking._runner.store import CountStore
from streamproc_tracking._runner.totals import DEFAULT_INTERVAL, read_interval
from streamproc_tracking._runner.totals_file import totals_file
from streamproc_tracking._site.run import run_site

HELP = "track objects in videos, folders of images, cameras or detection files"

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
    add("--resend", action="store_true", help="with --config, offer receivers the events that they refused")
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
        "--totals", type=Path, metavar="FILE", help="write each interval's counts, occupancy and dwell as CSV"
    )
    add("--interval", metavar="15m|1h|1d", help=f"of --totals (default: {DEFAULT_INTERVAL})")
    when = "when a recording began, as 2027-01-15T08:00; once, or for each source (default: its metadata)"
    add("--start-time", action="append", default=[], metavar="TIME", help=when)
    rate = "the rate of images or raw video (default: 30), or of polling a snapshot URL (5)"
    add("--fps", type=float, help=rate)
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
    names = args.sources + args.detections
    stems, openers = commands.output_names(names), _openers(args)
    paths = [OutputPaths(stem, args.out, args.format, args.render) for stem in stems]
    with commands.Screen() as screen, contextlib.ExitStack() as stack:
        # Sources are opened first, so that a mistyped name is reported before a model loads. They are opened
        # at once, because a camera that is off may take ten seconds to time out.
        with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
            opened = list(pool.map(operator.call, openers))
        if args.out:
            commands.prepare_folder(args.out, [path for each in paths for path in each.all()], names)
        if args.totals:
            commands.prepare_folder(args.totals.parent, [args.totals], names)
            for name, source in zip(names, opened, strict=True):
                source.check_start_time(commands.shown(name))
        has_camera = any(source.is_camera for source in opened)
        store = stack.enter_context(contextlib.closing(_store(args, has_camera)))
        settings: dict[str, Any] = {} if args.sources else {"model": "none"}
        if not has_camera and args.mode != "live":
            settings["int8"] = False  # No stream is live, so no time goes into fitting the model to the CPU.
        options = _options(args)
        patience = args.retry_for if has_camera else _RECONNECT_SECONDS
        client = commands.open_client(args, "tracking", settings=settings, reconnect_for=patience)
        # A trial session reports a wrong server or option once, before any file is written.
        stack.enter_context(client).session("tracking", options=options).close()
        if args.totals:
            stack.enter_context(totals_file(args.totals, store, screen.say))
        context, jobs = RunContext(client, screen, store, args.retry_for, args.frames), []
        for name, path, first, opener in zip(names, paths, opened, openers, strict=True):
            tries = itertools.chain([first], iter(opener, None))
            jobs.append(SourceRunner(commands.shown(name), context, options, path, tries.__next__))
        return commands.run_jobs(jobs, screen)


def _openers(args: argparse.Namespace) -> list[Callable[[], sources.TrackSource]]:
    """A function that opens each source."""
    readers = [(sources.video, name) for name in args.sources]
    readers += [(sources.detections, name) for name in args.detections]
    starts: list[float | None] = [sources.read_start_time(text) for text in args.start_time]
    starts = starts or [None]
    if len(starts) not in (1, len(readers)):
        raise SetupError(f"give --start-time once, or once for each of the {len(readers)} sources")
    return [
        partial(read, name, sources.SourceOptions(args.fps, args.track, args.mode, args.retry_for, start))
        for (read, name), start in zip(readers, itertools.cycle(starts))
    ]


def _store(args: argparse.Namespace, has_camera: bool) -> CountStore:
    """A camera's footage cannot be read again, so its totals are kept in a file beside the CSV."""
    if not args.totals:
        return CountStore()
    path = Path(f"{args.totals}.sqlite")
    return CountStore(
        path if has_camera or path.exists() else None, read_interval(args.interval or DEFAULT_INTERVAL)
    )


def _check(args: argparse.Namespace) -> None:
    count = len(args.sources) + len(args.detections)
    if args.config and (count or _options(args) or args.track or args.mode or args.start_time):
        raise SetupError("with --config, sources and their options go in that file")
    if args.config and (args.totals or args.interval):
        raise SetupError("with --config, totals and interval go in that file")
    if args.resend and not args.config:
        raise SetupError("--resend needs --config FILE")
    if args.interval and not args.totals:
        raise SetupError("--interval needs --totals FILE")
    if args.totals and not (args.line or args.zone):
        raise SetupError("--totals needs a --line or a --zone to count at")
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
        for module in ["av", "PIL", "tqdm", "webencodings", *["numba", "scipy"] * here]:
            importlib.import_module(module)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTION_FLAGS}
    options["classes"] = [name.strip() for name in (args.classes or "").split(",") if name.strip()] or None
    for kind, given in ("line", args.line), ("zone", args.zone):
        options[f"{kind}s"] = given and dict(given)
        if given and len(dict(given)) < len(given):
            raise SetupError(f"each --{kind} needs a name of its own")
    return {name: value for name, value in options.items() if value is not None}
