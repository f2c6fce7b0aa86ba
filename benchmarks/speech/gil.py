"""How long a worker holds the GIL for each second that it hears, outside Whisper. Linux only.

    python -m benchmarks.speech.gil [--free --talkers 40] [--baseline PYTHON] [--profile]

Talkers speak in real time with the default options, while py-spy samples the worker. However fast its device,
a worker serves no more talkers than fit into a second of the GIL. py-spy needs the right to trace a process.
"""

import asyncio
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import streamproc
from benchmarks import processes
from benchmarks.serving import venvs
from benchmarks.speech import corpus, live
from benchmarks.speech.delays import BYTES_PER_SECOND, Speaker
from streamproc._children import server_environment

SAMPLES_PER_SECOND = 500
# Sampling starts once every talker has text that is final, and so a left context.
SETTLE_S = live.STAGGER_S + 3
# py-spy cuts some stacks short. Only Whisper uses these files of torch's.
IN_WHISPER = ("_whisper/model.py", "free_whisper.py", "torch/_ops.py", "torch/nn/attention")


class GilSample(NamedTuple):
    """Amounts for each second that passes."""

    #: Seconds of the GIL, by the innermost file of streamproc's.
    held: Counter[str]
    cpu_s: float
    heard_s: float
    interims: float


async def sample(url: str, speakers: list[Speaker], seconds: int, options: dict) -> GilSample:
    counts: Counter[str] = Counter()

    async def talk(url: str, name: str, speaker: Speaker) -> None:
        async with (
            streamproc.connect_async(url) as client,
            client.session("speech", name, options=options) as session,
        ):
            interim = ""
            async for result in session.map(live.microphone(speaker, time.monotonic(), 0)):
                counts.update(frames=1, interims=result["interim"] not in ("", interim))
                interim = result["interim"]

    spy = venvs.python("py-spy", ["py-spy==0.4.*"]).with_name("py-spy")
    async with streamproc.connect_async(url) as client:
        await client.call("speech", b"")  # This waits for the worker.
        worker = (await client.status())["workers"][0]["pid"]
    playing = asyncio.create_task(live.play(talk, url, speakers))
    await asyncio.sleep(SETTLE_S)
    with tempfile.NamedTemporaryFile("r") as stacks:
        flags = (
            f"--gil --nonblocking --full-filenames -f raw -r {SAMPLES_PER_SECOND} -d {seconds} -p {worker}"
        )
        command, cpu_s = [spy, "record", *flags.split(), "-o", stacks.name], processes.cpu_seconds([worker])
        counts.clear()
        started = time.monotonic()
        await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        cpu_s, lines = processes.cpu_seconds([worker]) - cpu_s, stacks.read().splitlines()
    took_s = time.monotonic() - started
    rates = cpu_s / took_s, counts["frames"] * live.CHUNK_S / took_s, counts["interims"] / took_s
    playing.cancel()
    await asyncio.wait([playing])
    held: Counter[str] = Counter()
    for stack, _, count in (line.rpartition(" ") for line in lines):
        if not any(name in stack for name in IN_WHISPER):
            ours = [frame for frame in stack.split(";") if "/streamproc" in frame] or ["other:"]
            held[ours[-1].rpartition("/streamproc")[2].partition(":")[0]] += (
                int(count) / SAMPLES_PER_SECOND / seconds
            )
    return GilSample(held, *rates)


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--talkers", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=25, help="to sample for (default: 25)")
    parser.add_argument("--free", action="store_true", help="use a Whisper that costs nothing")
    parser.add_argument("--no-interim", dest="interim", action="store_false")
    parser.add_argument("--profile", action="store_true", help="print each file's milliseconds too")
    args = parser.parse_args()
    size = int((SETTLE_S + args.seconds + 2) * BYTES_PER_SECOND)
    sounds = [Speaker.load(path, None).pcm for path in corpus.recordings(args.data, args.skip)]
    speakers = [Speaker((2 * sounds[n % len(sounds)])[:size], [], []) for n in range(args.talkers)]
    free = [f"speech={Path(__file__).with_name('free_whisper.py')}:FreeWhisper"]
    handler = free if args.free else ["speech", f"--set=speech.model={args.model}"]
    # Without PYTHONPATH and with -P, the baseline cannot import this checkout.
    environment = {name: value for name, value in server_environment().items() if name != "PYTHONPATH"}

    print("| | GIL, ms a second heard | Talkers that it allows | The worker's CPU, ms ", end="")
    print("| Interims a second | Heard of what was said |\n|---" + "|--:" * 5 + "|")
    for name, python in corpus.pythons(args.baseline).items():
        command = [python, "-P", "-m", "streamproc", "serve", *handler, "--device=cpu", "--no-state"]
        if "--max-load" in subprocess.check_output([*command[:5], "--help"], env=environment, text=True):
            command.append("--max-load=inf")  # A baseline may be too old to refuse talkers.
        with live.server([*command, "--workers=1", "--port"], environment) as (url, _):
            held, cpu_s, heard_s, interims = asyncio.run(
                sample(url, speakers, args.seconds, {"interim": args.interim})
            )
        to_ms = 1000 / heard_s
        gil_ms = held.total() * to_ms
        print(f"| {name} | {gil_ms:.1f} | {1000 / gil_ms:.0f} | {cpu_s * to_ms:.1f} ", end="")
        print(f"| {interims / heard_s:.1f} | {heard_s / args.talkers:.0%} |", flush=True)
        for file, seconds in held.most_common(25 if args.profile else 0):
            print(f"|   streamproc{file} | {seconds * to_ms:.2f} |")


if __name__ == "__main__":
    main()
