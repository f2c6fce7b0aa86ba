"""Word error rates of several checkpoints, beside transformers' own decoding of the same audio.

    python -m benchmarks.speech.models --models openai/whisper-tiny openai/whisper-small

Only the start of each recording is used, so that transformers hears it whole, in one window. "Added" counts
the longest run of words that were not said: a misheard word gives 1 or 2, an invented clause many more.
"""

import argparse
import difflib
import sys
from pathlib import Path

import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import streamproc
from benchmarks.speech import corpus
from benchmarks.speech.delays import Speaker

COLUMNS = ("transformers, greedy", "files, full padding", "files", "live")


def theirs(model: str, clips: list[bytes]) -> list[str]:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(model)
    network = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    texts = []
    for clip in clips:
        heard = processor(np.frombuffer(clip, "<i2") / 32768, sampling_rate=16000, return_tensors="pt")
        tokens = network.generate(heard.input_features, language="en", task="transcribe")
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return texts


def ours(model: str, clips: list[bytes], reuse_padding: bool, latencies: list[int]) -> list[list[str]]:
    def transcribe(clip: bytes, latency: int) -> str:
        with client.session("speech", options={"language": "en", "latency": latency, "interim": False}) as s:
            segments = s.submit(clip).result()["final"]
        return " ".join(segment["text"] for segment in segments + s.final["final"])

    settings = {"model": model, "reuse_padding": reuse_padding}
    with streamproc.local("speech", settings=settings, device="cpu") as client:
        return [[transcribe(clip, latency) for clip in clips] for latency in latencies]


def longest_addition(reference: str, text: str) -> int:
    matcher = difflib.SequenceMatcher(None, corpus.words(reference), corpus.words(text), False)
    return max(0, *((d - c) - (b - a) for _, a, b, c, d in matcher.get_opcodes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    parser.add_argument("--models", nargs="+", default=[corpus.MODEL])
    parser.add_argument("--seconds", type=float, default=27, help="of each recording, up to 30 (default: 27)")
    parser.add_argument("--last", type=int, default=0, metavar="N", help="use only the last N recordings")
    parser.add_argument("--texts", action="store_true", help="print the transcripts too")
    args = parser.parse_args()
    speakers = [Speaker.load(path, args.seconds) for path in corpus.recordings(args.data)[-args.last :]]
    clips, references = [each.pcm for each in speakers], [" ".join(each.words) for each in speakers]

    print(f"{len(clips)} clips, {len(' '.join(references).split())} words. WER % (added)\n")
    print("| | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for model in args.models:
        columns = [theirs(model, clips), *ours(model, clips, False, [28]), *ours(model, clips, True, [28, 6])]
        cells = [
            f"{corpus.word_error_rate(references, texts):.1f} "
            f"({max(map(longest_addition, references, texts))})"
            for texts in columns
        ]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)
        for texts in zip(references, *columns, strict=True) if args.texts else []:
            print(*texts, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
