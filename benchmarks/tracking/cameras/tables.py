"""CPU, bytes and accuracy beside the script, as Markdown tables."""

import statistics

from benchmarks.tracking.cameras import clips, runs

RATE = 5


def row(*cells) -> None:
    print("|", " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells), "|", flush=True)


def heading(*cells) -> None:
    print()
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def cpu(rounds: int) -> None:
    busy, still, moving = clips.real("MOT16-09"), clips.still(), clips.moving("MOT16-09", seed=1)
    with runs.server(runs.light_model()) as server:
        sent = server.bytes_sent(busy)  # This also warms the server up.
        _compare(
            busy.name,
            rounds,
            {
                "the script": lambda: runs.script(busy),
                "the script, 1 frame in 6": lambda: runs.script(busy, 6),
                "streamproc, every frame": lambda: server.track(busy, skip_still=False),
                f"streamproc, `detect_rate={RATE}`": lambda: server.track(busy, detect_rate=RATE),
                "decoding alone": lambda: runs.decoding(busy),
            },
        )
        _compare(
            moving.name,
            rounds,
            {
                "the script": lambda: runs.script(moving),
                f"streamproc, `detect_rate={RATE}`": lambda: server.track(moving, detect_rate=RATE),
            },
        )
        _compare(
            "A still 1080p scene",
            rounds,
            {"decoding alone": lambda: runs.decoding(still), "streamproc": lambda: server.track(still)},
        )
    print(
        f"\nSent {sent:,} bytes, {sent / busy.video.stat().st_size:.3f} times the size of {busy.video.name}."
    )


def _compare(title: str, rounds: int, ways: dict) -> None:
    # In turns, so that a busy spell on the machine falls on all.
    turns = [[way() for way in ways.values()] for _ in range(rounds)]
    heading(title, "CPU ms a frame", "Over the first row", "Client / gateway / worker", "Each round")
    for index, name in enumerate(ways):
        each = [turn[index] for turn in turns]
        parts = [statistics.median(run.cpu[part] for run in each) for part in each[0].cpu]
        row(
            name,
            statistics.median(run.total for run in each),
            statistics.median(turn[index].total / turn[0].total for turn in turns),
            " / ".join(f"{part:.2f}" for part in parts) if len(parts) > 1 else "",
            ", ".join(f"{run.total:.2f}" for run in each),
        )


def accuracy() -> None:
    real = [clips.real(name) for name in clips.REAL]
    scored = [*real, clips.moving("MOT16-09", seed=1), clips.moving("PETS09-S2L1", seed=1)]
    heading("HOTA", *(clip.name for clip in scored), "Mean of the first three")
    with runs.server(runs.light_model()) as server:
        ways = {
            "the script": runs.script,
            f"the script, {RATE} frames a second": lambda clip: runs.script(clip, round(clip.fps / RATE)),
            "streamproc, every frame": server.track,
            f"streamproc, `detect_rate={RATE}`": lambda clip: server.track(clip, detect_rate=RATE),
            "streamproc, `detect_rate=2`": lambda clip: server.track(clip, detect_rate=2),
        }
        for name, way in ways.items():
            scores = [runs.hota(clip, way(clip)) for clip in scored]
            row(name, *scores, statistics.mean(scores[: len(real)]))
