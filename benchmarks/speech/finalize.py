"""The time from the end of speech to its final text, as a voice agent waits for it.

    python -m benchmarks.speech.finalize --talkers 1 4 8

Each talker says about 4 s in real time, with interims on, and sends a flush (Deepgram's `Finalize`) with the
last chunk. The time runs from there to the flush's result. Then the talker listens for a while.
"""

import argparse
import asyncio
import bisect
import random
import sys
import time
from pathlib import Path

import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import streamproc
from benchmarks.speech import corpus, live
from benchmarks.speech.delays import BYTES_PER_SECOND, Speaker
from streamproc._children import server_environment

TURN_S = 4.0
LISTENING_S = (0.3, 1.7)


def turns(speaker: Speaker) -> list[Speaker]:
    """The recording in pieces, each ending with the first word that ends after TURN_S."""
    pieces, first, start_s = [], 0, 0.0
    while (last := bisect.bisect(speaker.ends, start_s + TURN_S)) < len(speaker.ends):
        end_s = speaker.ends[last] + 0.06
        pcm = speaker.pcm[2 * round(start_s * BYTES_PER_SECOND / 2) : 2 * round(end_s * BYTES_PER_SECOND / 2)]
        pieces.append(Speaker(pcm, speaker.words[first : last + 1], []))
        first, start_s = last + 1, end_s
    return pieces


async def talk(url: str, number: int, pieces: list[Speaker]) -> tuple[list[float], str]:
    """Each turn's wait, and all the text."""
    chance, waits, texts = random.Random(number), [], []
    async with (
        streamproc.connect_async(url) as client,
        client.session("speech", options={"language": "en"}) as session,
    ):
        await asyncio.sleep(chance.uniform(0, TURN_S) if number else 0)
        for piece in pieces:
            chunks = live.microphone(piece, time.monotonic(), silence_s=0)
            sent = [await session.submit(chunk) async for chunk in chunks]
            start = time.monotonic()
            sent.append(await session.submit({"flush": True}))
            results = [await each.result() for each in sent]
            waits.append(time.monotonic() - start)
            texts += [segment["text"] for result in results for segment in result["final"]]
            await asyncio.sleep(chance.uniform(*LISTENING_S))
    return waits, " ".join(texts)


async def measure(url: str, scripts: list[list[Speaker]]) -> str:
    talks = await asyncio.gather(*(talk(url, *each) for each in enumerate(scripts)))
    waits = [wait for some, _ in talks for wait in some]
    said = [" ".join(word for piece in script for word in piece.words) for script in scripts]
    errors = corpus.word_error_rate(said, [text for _, text in talks])
    p50, p99 = np.percentile(waits, [50, 99])
    return f"| {len(scripts)} | {len(waits)} | {p50:.2f} | {p99:.2f} | {errors:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--talkers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--turns", type=int, default=12, help="for each talker (default: 12)")
    args = parser.parse_args()
    recordings = [turns(Speaker.load(path, None)) for path in corpus.recordings(args.data)]

    def script(number: int) -> list[Speaker]:
        """Three turns from each recording, and then on to the next."""
        picks = [(recordings[(number + turn // 3) % len(recordings)], turn) for turn in range(args.turns)]
        return [pieces[(turn + number // len(recordings) * 5) % len(pieces)] for pieces, turn in picks]

    command = [
        sys.executable,
        "-m",
        "streamproc",
        "serve",
        "speech",
        "--device",
        "cpu",
        "--no-state",
        "--max-load=inf",
    ]
    command += ["--set", f"speech.model={args.model}", "--port"]
    print("| talkers | turns | p50 s | p99 s | WER % |\n" + "|---" * 5 + "|")
    with live.server(command, server_environment()) as (url, _):
        asyncio.run(talk(url, 0, recordings[-1][-1:]))
        for count in args.talkers:
            print(asyncio.run(measure(url, [script(number) for number in range(count)])), flush=True)


if __name__ == "__main__":
    main()
