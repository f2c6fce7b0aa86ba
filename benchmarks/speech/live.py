"""Live streams in real time: how soon words appear and become final, beside whisper-live.

    python -m benchmarks.speech.live --streams 1 8 16 --peer-streams 4

Server and clients share this machine's cores. A word's delay runs from its end in the recording to the first
reply that has it right. Each stream plays one recording and then silence, as a microphone would.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np
from websockets.asyncio.client import connect

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import streamproc
from benchmarks import processes
from benchmarks.speech import corpus
from benchmarks.speech.delays import BYTES_PER_SECOND, Speaker
from streamproc._children import server_environment

CHUNK_S = 0.1
# whisper-live has no way to end a stream in order, so it is given time to finish.
SILENCE_S, PEER_SILENCE_S = 1.0, 10.0
# Starts are spread over this long, so that two streams of one recording never pause together.
STAGGER_S = 4.0
MOST_ERRORS, FIRST_S, ALONE_FIRST_S, FINAL_S, GROWTH_S = 20.0, 2.5, 1.0, 4.0, 0.5


async def microphone(speaker: Speaker, start: float, silence_s: float) -> AsyncIterator[bytes]:
    pcm = speaker.pcm + bytes(int(silence_s * BYTES_PER_SECOND))
    size = int(CHUNK_S * BYTES_PER_SECOND)
    for first in range(0, len(pcm), size):
        await asyncio.sleep(start + (first + size) / BYTES_PER_SECOND - time.monotonic())
        yield pcm[first : first + size]


async def speak_to_streamproc(url: str, name: str, speaker: Speaker) -> None:
    async with (
        streamproc.connect_async(url) as client,
        client.session("speech", name, options={"language": "en"}) as session,
    ):
        start, final = time.monotonic(), ""

        async def send() -> None:
            async for chunk in microphone(speaker, start, SILENCE_S):
                await session.send(chunk)
            await session.end()

        sender = asyncio.create_task(send())
        async for result in session.results():
            final += "".join(f" {segment['text']}" for segment in result["final"])
            speaker.show(time.monotonic() - start, final, result["interim"])
        await sender


async def speak_to_whisper_live(url: str, name: str, speaker: Speaker) -> None:
    async with connect(url, proxy=None, ping_interval=None, close_timeout=1) as connection:
        options = {"uid": name, "language": "en", "task": "transcribe", "model": "tiny", "use_vad": True}
        await connection.send(json.dumps(options | {"audio_format": "int16"}))
        if (reply := json.loads(await connection.recv())).get("message") != "SERVER_READY":
            sys.exit(f"whisper-live refused a stream: {reply}")
        start, completed = time.monotonic(), {}

        async def read() -> None:
            async for message in connection:
                if segments := json.loads(message).get("segments"):
                    completed.update({(s["start"], s["end"]): s["text"] for s in segments if s["completed"]})
                    interim = " ".join(s["text"] for s in segments if not s["completed"])
                    speaker.show(time.monotonic() - start, " ".join(completed.values()), interim)

        reader = asyncio.create_task(read())
        async for chunk in microphone(speaker, start, PEER_SILENCE_S):
            await connection.send(chunk)
        reader.cancel()


@contextlib.contextmanager
def server(command: list, environment: dict[str, str]) -> Iterator[tuple[str, int]]:
    """Run the command with a free port added, and give its URL and process ID."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([*command, str(port)], env=environment, **quiet)
    try:
        deadline = time.monotonic() + 120
        while not processes.listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"this did not start: {' '.join(map(str, process.args))}")
            time.sleep(0.1)
        yield f"ws://127.0.0.1:{port}", process.pid
    finally:
        processes.stop(process)


async def play(speak, url: str, speakers: list[Speaker]) -> None:
    async def one(number: int, speaker: Speaker) -> None:
        await asyncio.sleep(STAGGER_S * number / len(speakers))
        await speak(url, f"speaker-{len(speakers)}-{number}", speaker)

    await asyncio.gather(*(one(number, speaker) for number, speaker in enumerate(speakers)))


def measure(name: str, speak, url: str, pid: int, speakers: list[Speaker]) -> bool:
    """Print one row, and return whether it is within the limits."""
    start, cpu_s = time.monotonic(), processes.cpu_seconds(processes.tree(pid))
    asyncio.run(play(speak, url, speakers))
    cores = (processes.cpu_seconds(processes.tree(pid)) - cpu_s) / (time.monotonic() - start)

    errors = corpus.word_error_rate([" ".join(s.words) for s in speakers], [s.transcript for s in speakers])
    nothing = [(0.0, np.inf)]
    first = np.array([delay for speaker in speakers for delay in speaker.delays(final=False)] or nothing)
    final = np.array([delay for speaker in speakers for delay in speaker.delays(final=True)] or nothing)
    # Only while every stream is still talking, since the load falls after that.
    span_s = min(speaker.ends[-1] for speaker in speakers)
    thirds = [np.median(final[final[:, 0] // (span_s / 3) == third, 1]) for third in (0, 2)]
    growth_s = thirds[1] - thirds[0]
    (first_s, first_p95), (final_s, final_p95) = (np.percentile(d[:, 1], [50, 95]) for d in (first, final))
    limit_s = ALONE_FIRST_S if len(speakers) == 1 else FIRST_S
    holds = errors <= MOST_ERRORS and first_s <= limit_s and final_s <= FINAL_S and growth_s <= GROWTH_S
    print(
        f"| {name} | {len(speakers)} | {errors:.1f} | {first_s:.1f} / {first_p95:.1f} "
        f"| {final_s:.1f} / {final_p95:.1f} | {growth_s:+.1f} | {cores:.1f} | {'yes' if holds else 'no'} |",
        flush=True,
    )
    return bool(holds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 8, 12, 16, 24])
    parser.add_argument("--peer-streams", type=int, nargs="*", default=[4])
    parser.add_argument("--seconds", type=float, help="play only the start of each recording")
    parser.add_argument("--workers", default="1", help="streamproc's; they share out the cores (default: 1)")
    args = parser.parse_args()
    paths = corpus.recordings(args.data)

    def speakers(count: int, seconds: float | None = args.seconds) -> list[Speaker]:
        return [Speaker.load(paths[number % len(paths)], seconds) for number in range(count)]

    sides = []
    if args.streams:
        command = [sys.executable, "-m", "streamproc", "serve", "speech", "--device", "cpu", "--no-state"]
        command += [
            "--workers",
            args.workers,
            "--max-load=inf",
            "--set",
            f"speech.model={corpus.MODEL}",
            "--port",
        ]
        sides.append(("streamproc", speak_to_streamproc, command, server_environment(), args.streams))
    if args.peer_streams:
        python, model = corpus.peer()
        command = [python, corpus.PEERS / "whisper_live_server.py", model]
        environment = corpus.PEER_ENVIRONMENT
        sides.append(("whisper-live", speak_to_whisper_live, command, environment, args.peer_streams))

    print("| server | streams | WER % | first shown, p50 / p95 s | final, p50 / p95 s ", end="")
    print("| growth of final p50, s | server cores | holds |\n" + "|---" * 8 + "|")
    for name, speak, command, environment, counts in sides:
        with server(command, environment) as (url, pid):
            asyncio.run(speak(url, "warm-up", speakers(1, seconds=2)[0]))
            for count in counts:
                measure(name, speak, url, pid, speakers(count))


if __name__ == "__main__":
    main()
