"""The measurements as Markdown tables and a plot."""

import json
import os
import re
import statistics
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.serving import peers, venvs

BEGIN, END = "<!-- serving:begin -->", "<!-- serving:end -->"
PLOT = "serving.png"
_COMPARED = ("streamproc", "yardstick"), ("connection_each", "yardstick"), ("streamproc", "triton")


@dataclass
class Results:
    names: list[str]
    #: By case, then by server: each round's measurement.
    measured: Mapping[str, Mapping[str, list[dict[str, Any]]]]
    #: Turns that crashed or hung, and were taken again.
    failures: Mapping[str, int]
    seconds: float
    rounds: int

    def values(self, case: str, name: str, figure: str) -> list[float]:
        return [measurement[figure] for measurement in self.measured[case][name]]

    def median(self, case: str, name: str, figure: str) -> float:
        return statistics.median(self.values(case, name, figure))


def markdown(results: Results) -> str:
    return "\n\n".join(part for part in (_figures(results), _ratios(results), _method(results)) if part)


def write(results: Results, docs: Path) -> None:
    """Replace what is between the markers in performance.md, or add it at the end."""
    docs.mkdir(exist_ok=True)
    _plot(results, docs / PLOT)
    page = docs / "performance.md"
    before, _, rest = (page.read_text() if page.exists() else "# Performance\n\n").partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    picture = f"![Frames per second and CPU per frame of each server]({PLOT})"
    page.write_text(f"{before}{BEGIN}\n{picture}\n\n{markdown(results)}\n{END}{after}")


def _figures(results: Results) -> str:
    rows = []
    for case in results.measured:
        for name in results.names:
            rates = results.values(case, name, "frames_per_second")
            rows.append([
                _label(case) if name == results.names[0] else "",
                peers.load(name).TITLE,
                f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
                *(f"{results.median(case, name, key):.2f}" for key in ("p50_ms", "p99_ms")),
                *(f"{results.median(case, name, key):,.0f}" for key in ("server_cpu_us", "client_cpu_us")),
            ])  # fmt: skip
    figures = ["Frames/s (range)", "p50 ms", "p99 ms", "Server CPU µs/frame", "Client CPU µs/frame"]
    return _table(["Workload", "Server"], figures, rows)


def _ratios(results: Results) -> str:
    pairs = [pair for pair in _COMPARED if set(pair) <= set(results.names)]
    keys = ("frames_per_second", "p50_ms", "server_cpu_us")
    rows = [
        [_label(case) if (ours, name) == pairs[0] else "", peers.load(ours).TITLE, peers.load(name).TITLE]
        + [f"{results.median(case, ours, key) / results.median(case, name, key):.2f}" for key in keys]
        for case in results.measured
        for ours, name in pairs
    ]
    words = ["Workload", "Server", "Divided by"]
    return _table(words, ["Frames/s", "p50", "Server CPU/frame"], rows) if rows else ""


def _method(results: Results) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores" + (f" ({found[1]})" if found else "")
    failures = [
        f"{peers.load(name).TITLE} crashed or hung in {count} of its turns, which were taken again."
        for name, count in results.failures.items()
    ]
    return " ".join([
        f"Medians of {results.rounds} rounds of {results.seconds:g} s, client and server sharing {cores}.",
        *(failures or ["No server crashed."]),
    ])  # fmt: skip


def _plot(results: Results, path: Path) -> None:
    panels = {
        figure: {
            _label(case): {peers.load(name).TITLE: results.values(case, name, key) for name in results.names}
            for case in results.measured
        }
        for figure, key in (
            ("Frames/s (more is better)", "frames_per_second"),
            ("Server CPU µs per frame (less is better)", "server_cpu_us"),
        )
    }
    command = [venvs.python("plot", ["matplotlib>=3.9"]), "-m", "benchmarks.serving.plot", path]
    subprocess.run(command, input=json.dumps(panels), text=True, cwd=venvs.ROOT, check=True)


def _label(case: str) -> str:
    workload, count = case.split("-")
    return f"{workload}, {count} stream{'s' * (count != '1')}"


def _table(words: list[str], figures: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * len(words) + ["--:"] * len(figures)
    return "\n".join(f"| {' | '.join(row)} |" for row in [words + figures, rule, *rows])
