"""What timing frames costs: gru's rate, over that of the same server with no frame timed, in turns.

python -m benchmarks.serving.timing_cost [--rounds 40]
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.scale import heading, measure, row
from streamproc._bench.scripts import WORKLOADS, GruScript
from streamproc._bench.target import BenchTarget
from streamproc._children import server_environment

SERVE = """
import sys
from streamproc import _cli
from streamproc._router import ledger, timing

if sys.argv.pop() == "untimed":
    timing.Sampler.frames_until_next = ledger.longest_gap = lambda *_: 2**40
_cli.main()
"""


@contextlib.contextmanager
def server(kind: str) -> Iterator[str]:
    arguments = "serve", WORKLOADS["gru"][0], "--port=0", "--device=cpu", "--log-level=warning", kind
    with subprocess.Popen(
        [sys.executable, "-c", SERVE, *arguments], env=server_environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    args = parser.parse_args()
    heading("gru with timing, over gru without", "Streams", "Median", "Quartiles")
    with server("timed") as timed, server("untimed") as untimed:
        for streams in args.streams:
            ratios = []
            for turn in range(args.rounds):
                rates = {
                    url: measure(BenchTarget(url, "gru", GruScript), streams, args.seconds).frames_per_second
                    for url in ((timed, untimed) if turn % 2 else (untimed, timed))
                }
                ratios.append(rates[timed] / rates[untimed])
            low, middle, high = statistics.quantiles(ratios)
            row(streams, f"{middle:.3f}", f"{low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
