"""How many calls one frame makes in a worker: a measure of its layers that does not depend on the machine.

One `gru` stream sends each frame when the last has its result. The count is of all that the worker's loop
does from one frame to the next, the model and the snapshots included.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

import streamproc
from streamproc._bench.scripts import GruScript
from streamproc._bench.workloads import Gru
from streamproc._cli.own_server import own_server

FRAMES = 4096


class CountedGru(Gru):
    """Profiles its worker's loop while its stream is open, and gives the counts as its final result."""

    def open(self) -> Any:
        self._python: Counter[str] = Counter()
        self._built_in = 0
        sys.setprofile(self._count)
        return super().open()

    async def close(self, stream: streamproc.Stream) -> dict[str, Any]:
        sys.setprofile(None)
        return {"python": dict(self._python), "built_in": self._built_in}

    def _count(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call":  # resuming a coroutine counts too
            self._python[f"{Path(frame.f_code.co_filename).name}: {frame.f_code.co_qualname}"] += 1
        self._built_in += event == "c_call"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.worker_calls", description=__doc__)
    parser.add_argument("--list", action="store_true", help="give the count of each Python function")
    args = parser.parse_args()
    script = GruScript(0)
    with own_server(f"gru={__file__}:CountedGru", "--device=cpu") as url, streamproc.connect(url) as client:
        session = client.session("gru")
        for seq in range(FRAMES):
            if not script.accepts(seq, session.submit(script.frame(seq)).result()):
                sys.exit(f"frame {seq} has a wrong result")
        counts = session.close()
    python = Counter(counts["python"])
    for name, count in python.most_common() if args.list else ():
        print(f"{count / FRAMES:6.2f}  {name}")
    print(
        f"{python.total() / FRAMES:.0f} Python calls a frame, and {counts['built_in'] / FRAMES:.0f} built-in"
    )


if __name__ == "__main__":
    main()
