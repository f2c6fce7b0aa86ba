"""Real cameras, with the clips and yolox_nano.onnx under $STREAMPROC_DATA. Linux only.

With no command it runs cpu, accuracy, and capacity for both detectors.
"""

import argparse
from pathlib import Path

from benchmarks.tracking.cameras import gil, live, soak, tables


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tracking.cameras", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    cpu = commands.add_parser("cpu", help="CPU time and bytes beside a hand-written script")
    cpu.add_argument("--rounds", type=int, default=3)
    commands.add_parser("accuracy", help="HOTA beside that script")
    capacity = commands.add_parser("capacity", help="the most live cameras that this machine holds")
    capacity.add_argument("detector", choices=["yolox", "detr"])
    capacity.add_argument("--first", type=int, default=1, help="the number of cameras to start from")
    capacity.add_argument("--workers", type=int, default=1)
    capacity.add_argument("--seconds", type=float, default=10, help="for each number of cameras")
    ceiling = commands.add_parser("gil", help="the cameras that one worker's GIL allows")
    ceiling.add_argument("--against", type=Path, metavar="CHECKOUT", help="measure this one too, in turns")
    ceiling.add_argument("--cameras", type=int, default=2)
    ceiling.add_argument("--rounds", type=int, default=3)
    ceiling.add_argument("--seconds", type=int, default=8)
    ceiling.add_argument("--out", type=Path, help="a folder for py-spy's stacks")
    faults = commands.add_parser("soak", help="RTSP cameras through a reboot, a worker kill and a restart")
    faults.add_argument("--seconds", type=float, default=600)
    faults.add_argument("--mediamtx", default="mediamtx", help="the RTSP server's program")
    faults.add_argument("--out", type=Path, default=Path("out/soak"), help="for logs and the rendered video")
    args = parser.parse_args()
    if args.command == "cpu":
        tables.cpu(args.rounds)
    elif args.command == "accuracy":
        tables.accuracy()
    elif args.command == "capacity":
        live.capacity(args.detector, args.first, args.workers, args.seconds)
    elif args.command == "gil":
        gil.ceiling(args.against, args.cameras, args.rounds, args.seconds, args.out)
    elif args.command == "soak":
        raise SystemExit(soak.run(args.seconds, args.mediamtx, args.out))
    else:
        tables.cpu(rounds=3)
        tables.accuracy()
        for detector in "yolox", "detr":
            live.capacity(detector, first=1, workers=1, seconds=10)


if __name__ == "__main__":
    main()
