"""Word error rate and speed on files, in turns with faster-whisper's batched pipeline.

    python -m benchmarks.speech.files

Each side is timed from the first byte read to the last word, with its model loaded and warm.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import streamproc
from benchmarks.speech import corpus
from streamproc.media import audio

# What `streamproc transcribe --language en` sends.
OPTIONS = {"language": "en", "latency": 28, "interim": False}
CHUNK_S = 4
MOST_ERRORS, LEAST_RATIO = 17.3, 1.3


def ours(client, paths: list[Path], jobs: int) -> tuple[float, list[str]]:
    def transcribe(path: Path, chunks: int | None = None) -> str:
        with client.session("speech", path.stem, options=OPTIONS) as session:
            results = list(session.map(itertools.islice(audio(path, chunk=CHUNK_S), chunks)))
        return " ".join(
            segment["text"] for result in [*results, session.final] for segment in result["final"]
        )

    transcribe(paths[0], chunks=1)
    start = time.perf_counter()
    with ThreadPoolExecutor(jobs) as pool:
        texts = list(pool.map(transcribe, paths))
    return time.perf_counter() - start, texts


def theirs(python: Path, model: Path, paths: list[Path]) -> tuple[float, list[str]]:
    command = [python, corpus.PEERS / "faster_whisper_files.py", model, *paths]
    report = json.loads(subprocess.check_output(command, env=corpus.PEER_ENVIRONMENT))
    return report["seconds"], report["texts"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = corpus.recordings(args.data)
    references = [path.with_suffix(".txt").read_text() for path in paths]
    audio_s = sum(len(chunk) for path in paths for chunk in audio(path)) / 32000
    python, model = corpus.peer()

    with streamproc.local("speech", settings={"model": corpus.MODEL}, device="cpu") as client:
        sides = {
            "faster-whisper, batched": lambda: theirs(python, model, paths),
            "streamproc": lambda: ours(client, paths, jobs=8),
            "streamproc, one file at a time": lambda: ours(client, paths, jobs=1),
        }
        rounds = [{name: side() for name, side in sides.items()} for _ in range(args.rounds)]

    print(f"{len(paths)} files, {audio_s:.0f} s, {corpus.MODEL}, median of {args.rounds}\n")
    print("| | WER % | audio seconds per second (range) | against the peer |\n|---|---|---|---|")
    errors, ratios = {}, {}
    for name in sides:
        speeds = [audio_s / turn[name][0] for turn in rounds]
        errors[name] = statistics.median(corpus.word_error_rate(references, t[name][1]) for t in rounds)
        ratios[name] = statistics.median(
            turn["faster-whisper, batched"][0] / turn[name][0] for turn in rounds
        )
        speed = f"{statistics.median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
        print(f"| {name} | {errors[name]:.1f} | {speed} | {ratios[name]:.2f} |")
    met = errors["streamproc"] <= MOST_ERRORS and ratios["streamproc"] >= LEAST_RATIO
    print(
        f"\nWER {MOST_ERRORS} or lower at {LEAST_RATIO} times the peer's speed: {'met' if met else 'missed'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
