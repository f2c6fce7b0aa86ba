"""`streamproc transcribe`: speech in files, URLs or standard input, to text or subtitles."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from streamproc._cli import connection, outputs
from streamproc._cli.transcribe_jobs import Job, Transcriber
from streamproc._extras import needs_extra
from streamproc.errors import SetupError
from streamproc.media._audio import AudioSource, shown
from streamproc.media._subtitles import FORMATS

HELP = "turn speech in audio or video into text or subtitles"

_FILE_LATENCY_S = 28.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an audio or video file, a URL, or - for standard input")
    add("--out", type=Path, metavar="DIR", help="write a file for each source here, not to standard output")
    add("--format", choices=FORMATS, default="txt", help="default: txt")
    add("--language", metavar="CODE", help="the spoken language, such as en (default: detect it)")
    add("--task", choices=["transcribe", "translate"], default="transcribe", help="translate gives English")
    add("--prompt", default="", metavar="TEXT", help="names and terms, spelled as they should come out")
    add("--words", action="store_true", help="add each word's times to jsonl")
    add("--live", action="store_true", help="play the sources in real time, with updating captions")
    add("--latency", type=float, metavar="S", help="the longest window (default: 28, or 6 with --live)")
    add("--jobs", type=int, default=8, metavar="N", help="sources at once (default: 8; --live plays all)")
    connection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    stems = outputs.stems(args.sources)
    jobs = [Job(source, stem) for source, stem in zip(args.sources, stems, strict=True)]
    # Files are looked at first: a mistyped name should not wait for a model to load.
    usable = [job for job in jobs if _probe(job)]
    if usable:
        if args.out:
            _place(usable, args)
        with connection.open_client(args, "speech") as client:
            transcriber = Transcriber(client, _options(args), args.format, args.live, labelled=len(jobs) > 1)
            transcriber.run(usable, len(usable) if args.live else args.jobs)
    return 1 if any(job.failed for job in jobs) else 0


def _check(args: argparse.Namespace) -> None:
    if args.sources.count("-") > 1:
        raise SetupError("standard input can be read only once")
    if args.jobs < 1:
        raise SetupError(f"--jobs must be 1 or more, not {args.jobs}")
    if args.format in ("srt", "vtt") and len(args.sources) > 1 and not args.out:
        raise SetupError(f"--format {args.format} with several sources needs --out DIR")
    if args.words and args.format != "jsonl":
        raise SetupError("--words needs --format jsonl")
    with needs_extra("media"):
        import av  # noqa: F401
        import tqdm  # noqa: F401


def _probe(job: Job) -> bool:
    """Pipes and URLs are left alone, since they may not give their start twice."""
    once = job.source == "-" or "://" in job.source
    if once or (os.path.exists(job.source) and not os.path.isfile(job.source)):
        return True
    try:
        with AudioSource(job.source) as opened:
            job.seconds = opened.seconds
    except SetupError as error:
        print(f"streamproc: {error}", file=sys.stderr)
        job.failed = True
    return not job.failed


def _place(jobs: list[Job], args: argparse.Namespace) -> None:
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {args.out}: {error.strerror}") from None
    sources = {os.path.realpath(source) for source in args.sources}
    for job in jobs:
        job.path = args.out / f"{job.stem}.{args.format}"
        if os.path.realpath(job.path) in sources:
            raise SetupError(f"the output would overwrite {shown(str(job.path))}; choose another --out")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"task": args.task, "prompt": args.prompt, "words": args.words, "interim": args.live}
    if args.language:
        options["language"] = args.language
    if args.latency is not None or not args.live:
        options["latency"] = _FILE_LATENCY_S if args.latency is None else args.latency
    return options
