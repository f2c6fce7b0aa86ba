"""Measure how streamproc scales. Ray runs in a network namespace with no route out. Needs Linux.

workers  frames/s with 1, 2 and 4 workers, on a model that sleeps in place of a GPU
links    the child-process link beside the Ray link, and beside Ray Serve
gateway  the CPU that one gateway spends on a frame, by size of frame
"""

import argparse
import contextlib
import os
import sys

from benchmarks.scaling import tables
from benchmarks.serving import venvs
from tests.scaling import isolation
from tests.scaling.cluster import Cluster

SERVE_REQUIREMENTS = ["ray[serve]==2.61.0"]
TABLES = {"workers": tables.workers, "links": tables.links, "gateway": tables.gateway}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scaling",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives medians (default: 3)")
    args = parser.parse_args()
    if args.seconds <= 0 or args.rounds < 1:
        parser.error("--seconds and --rounds must be above 0")
    if not isolation.inside():
        python = venvs.python("ray-serve", SERVE_REQUIREMENTS) if args.table == "links" else sys.executable
        return isolation.obstacle() or isolation.run(python, "-m", __package__, *sys.argv[1:]).returncode
    # Ray's own preset for Serve's throughput. Its actors inherit it from the cluster.
    os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
    with contextlib.closing(Cluster({"head": {"num_cpus": 8}})) as cluster:
        print(TABLES[args.table](tables.Bench(cluster, args.seconds, args.rounds)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
