"""An RTSP camera on loopback, from ffmpeg through mediamtx."""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import processes
from benchmarks.tracking.cameras.soak import MEDIAMTX, _free_port


@contextlib.contextmanager
def camera(video: Path, folder: Path) -> Iterator[str]:
    """Plays the video in a loop, and gives its address. Any number of clients may read it."""
    if missing := [name for name in ("ffmpeg", "mediamtx") if not shutil.which(name)]:
        raise SystemExit(f"this needs {' and '.join(missing)} on the PATH")
    port, log = _free_port(), folder / "mediamtx.log"
    address = f"rtsp://127.0.0.1:{port}/camera"
    (folder / "mediamtx.yml").write_text(MEDIAMTX.format(port=port))
    replay = ["ffmpeg", "-nostdin", "-v", "warning", "-re", "-stream_loop", "-1", "-i", video, "-c", "copy"]
    steps = [
        (["mediamtx", folder / "mediamtx.yml"], lambda: processes.listens(port)),
        (
            [*replay, "-f", "rtsp", "-rtsp_transport", "tcp", address],
            lambda: "is publishing" in log.read_text(),
        ),
    ]
    with contextlib.ExitStack() as stack, log.open("ab") as output:
        for command, is_ready in steps:
            stack.callback(processes.stop, process := subprocess.Popen(command, stdout=output, stderr=output))
            while not is_ready():
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.1)
        yield address
