"""Whether a transcript leaves anybody out: second speakers, meetings, calls, and the times of words.

    python -m benchmarks.speech.speakers --model openai/whisper-base

Nothing is timed. No side is told the language, and faster-whisper has its default settings.
"""

import difflib
import itertools
import sys
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.speech import corpus
from benchmarks.speech.corpus import Run
from streamproc.media import audio

RATE = 16000
LEVEL = 2300
PAIR_S, BETWEEN_S, QUIETER_DB = 6.0, 0.25, 12
#: A speaker is lost if less than this share comes out of the words that the other does not say too.
LOST_BELOW = 0.3
MISTIMED_S = 0.3
CALL_S, BLEED = 40.0, 0.1

Word = tuple[float, float, str]
Side = Callable[[list[Path]], Run]


class Reader:
    """A recording of one speaker, and its words."""

    def __init__(self, path: Path) -> None:
        self.samples = np.frombuffer(b"".join(audio(path)), "<i2").astype(float)
        rows = [line.split("\t") for line in path.with_suffix(".words.tsv").read_text().splitlines()]
        self.words: list[Word] = [(float(start), float(end), text) for start, end, text in rows]

    def part(self, start: float, end: float) -> tuple[np.ndarray, list[Word]]:
        words = [(a - start, b - start, text) for a, b, text in self.words if start <= (a + b) / 2 < end]
        return self.samples[int(start * RATE) : int(end * RATE)], words

    def phrases(self) -> list[tuple[np.ndarray, list[Word]]]:
        cuts = [(a[1] + b[0]) / 2 for a, b in itertools.pairwise(self.words) if b[0] - a[1] > 0.45]
        return [self.part(*span) for span in itertools.pairwise([0, *cuts])]


def save(folder: Path, *channels: np.ndarray) -> Path:
    path = folder / f"{len(list(folder.iterdir()))}.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        file.writeframes(np.stack(channels, axis=1).clip(-32768, 32767).astype("<i2").tobytes())
    return path


def said(words: list[Word]) -> str:
    return " ".join(text for *_, text in words)


def timed(segments: list[dict]) -> list[Word]:
    return [(word["start"], word["end"], word["text"]) for each in segments for word in each["words"]]


def time_errors(wanted: list[Word], got: list[Word]) -> list[float]:
    """How far the middle is off, for each word in a run of words that came out right."""
    plain = [["".join(filter(str.isalnum, text.lower())) for *_, text in each] for each in (wanted, got)]
    runs = difflib.SequenceMatcher(None, *plain, False).get_matching_blocks()
    places = [(a + n, b + n) for a, b, size in runs if size > 1 for n in range(size)]
    return [abs(sum(wanted[a][:2]) - sum(got[b][:2])) / 2 for a, b in places]


def pairs(readers: list[Reader], at: float, folder: Path, sides: dict[str, Side]) -> None:
    """Each speaker followed by each other one."""
    paths, scripts = [], []
    for gain in 1, 10 ** (-QUIETER_DB / 20):
        for (one, first), (two, second) in itertools.permutations(
            [r.part(at, at + PAIR_S) for r in readers], 2
        ):
            sound = [one / one.std(), np.zeros(int(BETWEEN_S * RATE)), gain * two / two.std()]
            paths.append(save(folder, LEVEL * np.concatenate(sound)))
            scripts.append(
                (first, [(a + PAIR_S + BETWEEN_S, b + PAIR_S + BETWEEN_S, w) for a, b, w in second])
            )
    half = len(paths) // 2
    print(f"| Of {half} pairs | Lose a speaker | Second {QUIETER_DB} dB down | WER % | Mistimed words % |")
    print("|---|--:|--:|--:|--:|")
    for name, side in sides.items():
        run, lost, errors = side(paths), [], []
        for (first, second), segments, text in zip(scripts, run.segments, run.texts, strict=True):
            one, two, got = (set(corpus.words(each)) for each in (said(first), said(second), text))
            lost.append(any(len(own & got) < LOST_BELOW * len(own) for own in (one - two, two - one)))
            errors += time_errors(first + second, timed(segments))
        wer = corpus.word_error_rate([said(first + second) for first, second in scripts], run.texts)
        mistimed = 100 * np.mean(np.array(errors) > MISTIMED_S)
        print(
            f"| {name} | {sum(lost[:half])} | {sum(lost[half:])} | {wer:.1f} | {mistimed:.1f} |", flush=True
        )


def meetings(paths: list[Path], sides: dict[str, Side]) -> None:
    """A turn gets words if the middle of one lies in it. NAME.rttm marks the turns."""
    rows = [[line.split() for line in path.with_suffix(".rttm").read_text().splitlines()] for path in paths]
    turns = [[(float(row[3]), float(row[4])) for row in each] for each in rows]
    count, long = sum(map(len, turns)), sum(length >= 1 for each in turns for _, length in each)
    print(
        f"\n| {len(paths)} meetings | Of {count} turns, with words | Of the {long} of 1 s or more | Words |"
    )
    print("|---|--:|--:|--:|")
    for name, side in sides.items():
        words = list(map(timed, side(paths).segments))
        heard = [
            length
            for marked, got in zip(turns, words, strict=True)
            for start, length in marked
            if any(start <= (a + b) / 2 <= start + length for a, b, _ in got)
        ]
        cells = f"{len(heard)} ({len(heard) / count:.0%}) | {sum(length >= 1 for length in heard)}"
        print(f"| {name} | {cells} | {sum(map(len, words))} |", flush=True)


def call(one: Reader, two: Reader) -> tuple[np.ndarray, list[str]]:
    """They take turns, and every third turn starts in the middle of the one before."""
    sound, words = np.random.default_rng(0).normal(0, 8, (2, int(2 * CALL_S * RATE))), [[], []]
    at, free = 0, [0, 0]
    for turn, (samples, spoken) in enumerate(
        itertools.chain(*zip(one.phrases(), two.phrases(), strict=False))
    ):
        if (at := max(at, free[side := turn % 2])) > CALL_S * RATE:
            break
        sound[side, at : at + len(samples)] += samples * LEVEL / (one, two)[side].samples.std()
        words[side] += spoken
        free[side], at = at + len(samples), at + len(samples) // (2 if turn % 3 == 2 else 1)
    return sound[:, : max(free)], list(map(said, words))


def calls(readers: list[Reader], folder: Path, pythons: dict[str, Path], model: str) -> None:
    made = [call(*pair) for pair in zip(readers, readers[1:] + readers[:1], strict=True)]
    alone = [save(folder, channel) for sound, _ in made for channel in sound]
    stereo = [save(folder, *(sound + bleed * sound[::-1])) for bleed in (0, BLEED) for sound, _ in made]
    wanted = [text for _, texts in made for text in texts]
    print(f"\n| WER % of {len(made)} calls | Channels alone | Stereo | With {BLEED} of each on the other |")
    print("|---|--:|--:|--:|")
    for name, python in pythons.items():
        texts = corpus.run_streamproc(python, model, alone, {}).texts
        for segments in corpus.run_streamproc(
            python, model, stereo, {"split_channels": True, "channels": 2}
        ).segments:
            texts += [
                " ".join(each["text"] for each in segments if each["channel"] == side) for side in (0, 1)
            ]
        rates = [corpus.word_error_rate(wanted, texts[n * len(wanted) :][: len(wanted)]) for n in range(3)]
        print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in rates)} |", flush=True)


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := ["pairs", "meetings", "calls"]), default=parts
    )
    parser.add_argument(
        "--at", type=float, default=0, metavar="S", help="where a pair's speech is taken from"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave out faster-whisper")
    args = parser.parse_args()
    paths = corpus.recordings(args.data, args.skip)
    readers, pythons = list(map(Reader, paths)), corpus.pythons(args.baseline)
    sides: dict[str, Side] = {
        name: lambda paths, python=python: corpus.run_streamproc(python, args.model, paths, {"words": True})
        for name, python in pythons.items()
    }
    if not args.no_peer:
        sides["faster-whisper"] = lambda paths: corpus.run_faster_whisper(
            args.model, paths, {"word_timestamps": True}
        )
    with tempfile.TemporaryDirectory() as folder:
        if "pairs" in args.parts:
            pairs(readers, args.at, Path(folder), sides)
        if "meetings" in args.parts:
            meetings(corpus.recordings(paths[0].parents[1] / "meetings", args.skip), sides)
        if "calls" in args.parts:
            calls(readers, Path(folder), pythons, args.model)


if __name__ == "__main__":
    main()
