"""Word error rate and speed on files, in turns with faster-whisper's batched pipeline.

    python -m benchmarks.speech.files

Each side is timed from the first byte read to the last word, with its model loaded and warm.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.speech import corpus
from streamproc.media import audio

OPTIONS = {"language": "en"}
# The peer at its fastest.
PEER_OPTIONS = OPTIONS | {"beam_size": 1, "batch_size": 8}
MOST_ERRORS, LEAST_RATIO = 17.3, 1.3


def main() -> int:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = corpus.recordings(args.data, args.skip)
    references = [path.with_suffix(".txt").read_text() for path in paths]
    audio_s = sum(len(chunk) for path in paths for chunk in audio(path)) / 32000

    sides = {"faster-whisper, batched": partial(corpus.run_faster_whisper, args.model, paths, PEER_OPTIONS)}
    for name, python in corpus.pythons(args.baseline).items():
        sides[name] = partial(corpus.run_streamproc, python, args.model, paths, OPTIONS)
        sides[f"{name}, one file at a time"] = partial(sides[name], jobs=1)
    rounds = [{name: side() for name, side in sides.items()} for _ in range(args.rounds)]

    print(f"{len(paths)} files, {audio_s:.0f} s, {args.model}, median of {args.rounds}\n")
    print("| | WER % | audio seconds per second (range) | against the peer |\n|---|---|---|---|")
    errors, ratios = {}, {}
    for name in sides:
        speeds = [audio_s / turn[name].seconds for turn in rounds]
        errors[name] = statistics.median(corpus.word_error_rate(references, t[name].texts) for t in rounds)
        ratios[name] = statistics.median(
            turn["faster-whisper, batched"].seconds / turn[name].seconds for turn in rounds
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
