"""`streamproc transcribe`: speech in files, URLs or standard input, to text or subtitles."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from streamproc import SetupError, commands
from streamproc.media.sound import AudioSource
from streamproc_speech._command.job import AudioProgress, TranscribeJob, TranscribePlan
from streamproc_speech._subtitles.formats import FORMATS, SUBTITLES

HELP = "turn speech in audio or video into text or subtitles"

_FILE_LATENCY_S = 28.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an audio or video file, a URL, or - for standard input")
    add("--out", type=Path, metavar="DIR", help="write a file for each source here, not to standard output")
    add("--format", choices=FORMATS, default="txt", help="default: txt")
    add("--language", metavar="CODE", help="the spoken language, such as en (default: detect it)")
    add("--track", metavar="N|CODE", help="an audio track's number from 0, or its language")
    add("--task", choices=["transcribe", "translate"], help="translate gives English")
    add("--prompt", default="", metavar="TEXT", help="names and terms, spelled as they should come out")
    add("--split-channels", action="store_true", help="hear each channel by itself, and label it")
    add(
        "--vad-threshold", type=float, metavar="P", help="lower finds fainter speech; 0 is off (default: 0.5)"
    )
    add("--words", action="store_true", help="add each word's times to jsonl")
    add("--live", action="store_true", help="play the sources in real time, with updating captions")
    add("--latency", type=float, metavar="S", help="the longest window (default: 28, or 6 with --live)")
    add("--jobs", type=int, default=8, metavar="N", help="sources at once (default: 8; --live plays all)")
    commands.add_client_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    with commands.Screen() as screen:
        # Files are looked at first: a mistyped name should not wait for a model to load.
        sources, lengths = {}, []
        open_source = functools.partial(
            AudioSource, track=args.track, language=args.language, split_channels=args.split_channels
        )
        for source, stem in zip(args.sources, commands.output_names(args.sources), strict=True):
            try:
                lengths.append(_seconds(source, open_source))
                sources[stem] = source
            except SetupError as error:
                screen.say(f"streamproc: {error}")
        if not sources:
            return 1
        paths = {stem: args.out / f"{stem}.{args.format}" for stem in sources if args.out}
        if args.out:
            commands.prepare_folder(args.out, paths.values(), args.sources)
        progress = AudioProgress(screen, None if None in lengths else sum(filter(None, lengths)))
        with commands.open_client(args, "speech") as client:
            labelled = len(args.sources) > 1
            plan = TranscribePlan(
                client, screen, progress, open_source, _options(args), args.format, args.live, labelled
            )
            jobs = [TranscribeJob(plan, source, stem, paths.get(stem)) for stem, source in sources.items()]
            status = commands.run_jobs(jobs, screen, at_once=None if args.live else args.jobs)
    return status if len(sources) == len(args.sources) else 1


def _check(args: argparse.Namespace) -> None:
    if args.sources.count("-") > 1:
        raise SetupError("standard input can be read only once")
    if args.jobs < 1:
        raise SetupError(f"--jobs must be 1 or more, not {args.jobs}")
    if args.format in SUBTITLES and len(args.sources) > 1 and not args.out:
        raise SetupError(f"--format {args.format} with several sources needs --out DIR")
    if args.words and args.format != "jsonl":
        raise SetupError("--words needs --format jsonl")
    with commands.needs_extra("media"):
        import av  # noqa: F401


def _seconds(source: str, open_source: Callable[[str], AudioSource]) -> float | None:
    """A file's length. Pipes and URLs are left alone, since they may not give their start twice."""
    if source == "-" or "://" in source or (os.path.exists(source) and not os.path.isfile(source)):
        return None
    with open_source(source) as opened:
        return opened.seconds


def _options(args: argparse.Namespace) -> dict[str, Any]:
    # An option that the user did not give is None, and is left to the handler.
    names = ("task", "prompt", "words", "split_channels", "vad_threshold", "language", "latency")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    options["interim"] = args.live
    if args.format in SUBTITLES:
        # The details tell how far the text is settled, so that a cue need not wait for the next word.
        options |= {"words": True, "details": True}
    return options if args.live else {"latency": _FILE_LATENCY_S} | options
