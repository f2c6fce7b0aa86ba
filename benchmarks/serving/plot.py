"""Draw {figure: {case: {server: [each round's value]}}}, read as JSON from stdin, into a PNG."""

import json
import statistics
import sys

from matplotlib.figure import Figure

OURS, THEIRS = "#1f6feb", "#aab2bd"


def main(path: str) -> None:
    panels = json.load(sys.stdin)
    columns = len(next(iter(panels.values())))
    page = Figure(figsize=(3.4 * columns, 2.0 * len(panels)), layout="constrained")
    for strip, (figure, cases) in zip(page.subfigures(len(panels)), panels.items(), strict=True):
        strip.suptitle(figure, x=0.01, ha="left", fontweight="bold")
        for axes, (case, servers) in zip(strip.subplots(1, columns, sharey=True), cases.items(), strict=True):
            for place, (server, values) in enumerate(servers.items()):
                median = statistics.median(values)
                axes.barh(place, median, color=OURS if server.startswith("streamproc") else THEIRS)
                axes.plot([min(values), max(values)], [place, place], color="#24292f", linewidth=1)
                axes.annotate(
                    f"{median:,.0f}", (max(values), place), (4, 0), textcoords="offset points", va="center"
                )
            axes.set_title(case, loc="left", fontsize=10)
            axes.set_yticks(range(len(servers)), servers)
            axes.set(
                xticks=[], xlim=(0, 1.25 * max(map(max, servers.values()))), ylim=(len(servers) - 0.4, -0.6)
            )
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    page.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
