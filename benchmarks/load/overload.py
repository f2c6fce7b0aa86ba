"""Offers a server with default settings more real-time streams than it can serve, and kills its workers.

    python -m benchmarks.load.overload --cameras 3 --talkers 12 [--files 1] [--seconds 60]

The cameras are MOT16-09 in 1080p, from ffmpeg through mediamtx, on loopback. The talkers play LibriSpeech in
real time. All come at once, and one that is refused tries again when it is told to. Each handler's worker is
killed halfway. Lag runs from when a frame was captured or spoken to its result. `--files` adds so many
recordings for each handler, sent as fast as they go.
"""

import argparse
import contextlib
import functools
import itertools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import streamproc
from benchmarks.load import rtsp
from benchmarks.speech import corpus
from benchmarks.speech.delays import BYTES_PER_SECOND, Speaker
from benchmarks.tracking.cameras import clips
from benchmarks.tracking.cameras.tables import heading, row
from streamproc._cli.own_server import launched
from streamproc.media import packets

CHUNK = BYTES_PER_SECOND // 10
#: After a kill, streams have recovered once their lag has stayed under a second for this long.
CALM_SECONDS = 2.0


@dataclass
class Offered:
    """One client. Times are Unix seconds."""

    admitted: float | None = None
    refusal: str = ""
    #: For each result: when it came, its lag, and whether the detector ran.
    results: list[tuple[float, float, bool]] = field(default_factory=list)
    dropped: int = 0
    #: For a talker: each recording that it played, and when that began.
    played: list[tuple[Speaker, float]] = field(default_factory=list)


class Run:
    def __init__(self, client: streamproc.Client, seconds: float) -> None:
        self.client, self.began = client, time.time()
        self.end = self.began + seconds

    def until_end(self, frames: Iterator) -> Iterator:
        return itertools.takewhile(lambda _: time.time() < self.end, frames)

    def insist(self, offered: Offered, handler: str, **arguments) -> streamproc.Session | None:
        while time.time() < self.end - 10:
            try:
                session = self.client.session(handler, **arguments)
                offered.admitted = time.time()
                return session
            except streamproc.Overloaded as error:
                offered.refusal = str(error)
                time.sleep(error.retry_after)
        return None

    def camera(self, offered: Offered, address: str) -> None:
        if session := self.insist(offered, "tracking", mode="live", options={"classes": ["person"]}):
            with session, contextlib.closing(packets(address)) as source:
                for outcome in session.outcomes(self.until_end(iter(source))):
                    offered.dropped += outcome.dropped
                    if outcome.error and not outcome.dropped:
                        raise outcome.error
                    if result := outcome.result:
                        now = time.time()
                        offered.results.append((now, now - result["wall_time"], result["detected"]))

    def talker(self, offered: Offered, speaker: Speaker) -> None:
        if not (session := self.insist(offered, "speech", options={"language": "en"})):
            return
        start, final = time.time(), ""
        offered.played.append((speaker, start))

        def microphone() -> Iterator[bytes]:
            for first in range(0, len(speaker.pcm), CHUNK):
                time.sleep(max(0.0, start + (first + CHUNK) / BYTES_PER_SECOND - time.time()))
                yield speaker.pcm[first : first + CHUNK]

        with session:
            for count, result in enumerate(session.map(self.until_end(microphone())), 1):
                now, final = time.time(), final + "".join(f" {each['text']}" for each in result["final"])
                offered.results.append((now, now - start - count * CHUNK / BYTES_PER_SECOND, False))
                speaker.show(now - start, final, "")

    def file(self, offered: Offered, handler: str, frames: list, options: dict) -> None:
        time.sleep(5)
        # An exception aborts the session, where closing would finish its frames.
        with contextlib.suppress(TimeoutError):
            while True:
                with self.client.session(handler, options=options) as session:
                    for _ in session.map(frames):
                        if time.time() > self.end:
                            raise TimeoutError
                        offered.results.append((time.time(), 0.0, False))


def recovered_at(offered: list[Offered], killed: float) -> float:
    """When the lag of all had fallen under a second, to stay there for a while."""
    late = sorted(at for each in offered for at, lag, _ in each.results if at > killed and lag > 1)
    calm = (at for at, after in itertools.pairwise([*late, np.inf]) if after - at > CALM_SECONDS)
    return next(calm, killed)


def report(kind: str, offered: list[Offered], killed: float) -> None:
    served = [each for each in offered if each.results]
    recovered = recovered_at(served, killed)
    pause = max(min((at for at, *_ in each.results if at > killed + 0.3), default=np.inf) for each in served)

    def usual(at: float) -> bool:
        return not killed <= at <= recovered

    lags = [lag for each in served for at, lag, _ in each.results if usual(at)]
    rates, delays = [], []
    for each in served:
        times = np.array([at for at, *_ in each.results])
        seconds = np.diff(times)[[usual(at) for at in times[1:]]].sum()
        rates.append(sum(detected for at, _, detected in each.results if usual(at)) / seconds)
        for speaker, start in each.played:
            delays += [delay for end, delay in speaker.delays(final=True) if usual(start + end + delay)]
    own = f"{min(rates):.1f} detections/s, {sum(each.dropped for each in served)} frames dropped"
    if delays:
        own = "final words after {:.1f} / {:.1f} s, p50 / p95".format(*np.percentile(delays, [50, 95]))
    row(
        kind,
        len(offered),
        len(served),
        *np.percentile(lags, [50, 95, 100]),
        pause - killed,
        recovered - killed,
        own,
    )


def play(run: Run, jobs: list[Callable[[], None]], verbose: bool) -> float:
    """Returns when the workers were killed."""
    threads, killed = [threading.Thread(target=job, daemon=True) for job in jobs], 0.0
    for thread in threads:
        thread.start()
    while (now := time.time()) < run.end:
        workers = run.client.status()["workers"]
        if verbose:
            loads = [(each["id"], each["streams"], each["load"], each["real_time_load"]) for each in workers]
            print(f"{now - run.began:3.0f} s", *loads, flush=True)
        if not killed and now > (run.began + run.end) / 2:
            killed = time.time()
            for pid in {each["handler"]: each["pid"] for each in workers}.values():
                os.kill(pid, signal.SIGKILL)
        time.sleep(2)
    for thread in threads:
        thread.join()
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cameras", type=int, default=0)
    parser.add_argument("--talkers", type=int, default=0)
    parser.add_argument("--files", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--verbose", action="store_true", help="print the workers' loads as it goes")
    parser.add_argument("serve", nargs="*", help="after --, flags for the server")
    args = parser.parse_args()
    handlers = ["tracking"] * bool(args.cameras) + ["speech"] * bool(args.talkers)
    recordings = corpus.recordings(None) if args.talkers else []
    speakers = [Speaker.load(path, None) for path, _ in zip(itertools.cycle(recordings), range(args.talkers))]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = *handlers, f"--state-dir={folder / 'state'}", *args.serve
        url, _ = stack.enter_context(launched(*flags, log=folder / "server.log"))
        cameras, talkers = [Offered() for _ in range(args.cameras)], [Offered() for _ in speakers]
        files = {handler: Offered() for handler in handlers if args.files}
        contents = {}
        if cameras:
            video = clips.real("MOT16-09").video
            address = stack.enter_context(rtsp.camera(video, folder))
            contents["tracking"] = list(packets(video)), {}
        if talkers:
            pcm = speakers[0].pcm
            chunks = [pcm[at : at + 10 * CHUNK] for at in range(0, len(pcm), 10 * CHUNK)]
            contents["speech"] = chunks, {"latency": 28, "interim": False}
        run = Run(stack.enter_context(streamproc.connect(url)), args.seconds)
        jobs = [functools.partial(run.camera, each, address) for each in cameras]
        jobs += [functools.partial(run.talker, *pair) for pair in zip(talkers, speakers, strict=True)]
        jobs += [
            functools.partial(run.file, each, name, *contents[name]) for name, each in files.items()
        ] * args.files
        killed = play(run, jobs, args.verbose)
        if args.verbose:
            print((folder / "server.log").read_text()[-3000:])
    heading(
        "",
        "Offered",
        "Admitted",
        "Lag p50, s",
        "p95",
        "Most",
        "Pause at the kill, s",
        "Caught up after, s",
        "",
    )
    for kind, offered in ("Cameras", cameras), ("Talkers", talkers):
        if offered:
            report(kind, offered, killed)
    for name, each in files.items():
        print(f"\nFiles for {name}: {len(each.results) / (args.seconds - 5):.1f} frames/s")
    for offered in cameras, talkers:
        print(*[f"\n{each.refusal}" for each in offered if each.refusal][-1:])


if __name__ == "__main__":
    main()
