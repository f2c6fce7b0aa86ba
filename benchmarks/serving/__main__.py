"""Measure streamproc and its peers in turns, and write the table and plot of docs/performance.md.

Each server is started afresh in every round. Streams run in a closed loop with one frame in flight each,
through the same load generator and the same model code, and every reply is checked. Needs Linux and torch.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from typing import Any

from benchmarks.serving import peers, report, venvs

CASES = ("gru-1", "gru-64", "frames-8")
ATTEMPTS = 4


class TurnFailed(Exception):
    pass


def take_turn(name: str, workload: str, counts: list[int], seconds: float) -> list[dict[str, Any]]:
    """Start one server, and measure it with each number of streams."""
    python = venvs.python(name, peers.load(name).REQUIREMENTS)
    arguments = [name, workload, ",".join(map(str, counts)), str(seconds)]
    # Files, because a crashed server's children would hold pipes open.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
        turn = subprocess.Popen(
            [python, "-m", "benchmarks.serving.turn", *arguments],
            cwd=venvs.ROOT,
            env=os.environ | peers.CLIENT_ENVIRONMENT,
            stdout=output,
            stderr=log,
            start_new_session=True,
        )
        try:
            turn.wait(timeout=70 + seconds * len(counts))
        except subprocess.TimeoutExpired:
            raise TurnFailed("it hung") from None
        finally:
            # The whole group, since a server that crashed leaves its children behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(turn.pid, signal.SIGKILL)
            turn.wait()
        log.seek(0)
        if turn.returncode:
            raise TurnFailed("".join(log.readlines()[-12:]))
        output.seek(0)
        measurements = [json.loads(line) for line in output]
    for measured in measurements:
        # Unlike a crash, this is never retried.
        if measured["wrong"] or measured["errors"] or measured["dropped"] or not measured["results"]:
            sys.exit(f"{name} gave wrong replies or none on {workload}: {measured}")
    return measurements


def measure(names: list[str], cases: list[str], seconds: float, rounds: int) -> report.Results:
    counts = defaultdict(list)
    for case in cases:
        workload, count = case.split("-")
        counts[workload].append(int(count))
    measured: dict[str, dict[str, list[dict[str, Any]]]] = {case: defaultdict(list) for case in cases}
    failures: Counter[str] = Counter()
    for round in range(rounds):
        # No server always goes first.
        order = names[round % len(names) :] + names[: round % len(names)]
        for workload, name in ((workload, name) for workload in counts for name in order):
            for _ in range(ATTEMPTS):
                try:
                    turn = take_turn(name, workload, counts[workload], seconds)
                    break
                except TurnFailed as error:
                    print(f"{name} failed on {workload}:\n{error}", file=sys.stderr)
                    failures[name] += 1
            else:
                sys.exit(f"{name} failed {ATTEMPTS} times running; leave it out with --peers")
            for one in turn:
                case = f"{workload}-{one['streams']}"
                measured[case][name].append(one)
                print(
                    f"round {round + 1}  {case:9} {name:11} {one['frames_per_second']:8,.0f} frames/s",
                    file=sys.stderr,
                )
    return report.Results(names, measured, failures, seconds, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=peers.NAMES, default=peers.NAMES)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="WORKLOAD-STREAMS")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives medians (default: 3)")
    parser.add_argument("--no-write", action="store_true", help="leave docs/ alone, as a subset always does")
    args = parser.parse_args()
    if args.seconds <= 0 or args.rounds < 1:
        parser.error("--seconds and --rounds must be above 0")
    # So that being stopped also stops the server of the current turn.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    names = [name for name in peers.NAMES if name in args.peers]
    cases = [case for case in CASES if case in args.cases]
    results = measure(names, cases, args.seconds, args.rounds)
    print(report.markdown(results))
    if not args.no_write and (len(names), len(cases)) == (len(peers.NAMES), len(CASES)):
        report.write(results, venvs.ROOT / "docs")


if __name__ == "__main__":
    main()
