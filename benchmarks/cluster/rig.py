"""Gateways in network namespaces of their own, each with one link to the clients and one to the database."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from benchmarks import processes
from streamproc._children import server_environment

HANDLER = f"lottery={Path(__file__).with_name('handler.py')}:Lottery"
#: Each is a bridge. This process, nginx and Postgres are at its address 1.
NETWORKS = {"front": "10.1.0", "back": "10.2.0"}
_INSIDE = "GATEWAYS_CHAOS_IS_ISOLATED"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def isolate() -> None:
    """Start this program again with no route out. When it ends, the kernel ends all that it started."""
    if os.getuid() != 0:
        sys.exit("this needs root, to make network namespaces")
    if _INSIDE not in os.environ:
        command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1", "PATH": _PATH})
    ip("link set lo up")
    for name, prefix in NETWORKS.items():
        ip(f"link add {name} type bridge", f"address add {prefix}.1/24 dev {name}", f"link set {name} up")


def ip(*commands: str, inside: tuple[str, ...] = ()) -> None:
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)


class Gateway:
    def __init__(self, number: int, database: str, folder: Path) -> None:
        self.number, self.host = number, f"{NETWORKS['front']}.{10 + number}"
        self.url = f"ws://{self.host}:8765"
        self.log = folder / f"gateway-{number}.log"
        self._environment = {"STREAMPROC_STATE_DB": database, "STREAMPROC_STATE_SECRET": "for one run"}
        # It keeps the namespace alive while the gateway is dead.
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep 1d"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        self._inside = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        for name, prefix in NETWORKS.items():
            link = f"{name}{number}"
            # Otherwise a bridge takes its hardware address from a link, and changes it in a partition.
            ip(f"link set {name} address 02:00:00:00:00:0{prefix[3]}")
            ip(
                f"link add {link} type veth peer name {name} netns {holder.pid}",
                f"link set {link} master {name} up",
            )
            ip(
                f"address add {prefix}.{10 + number}/24 dev {name}",
                f"link set {name} up",
                inside=self._inside,
            )
        self.start()

    def start(self) -> None:
        flags = f"--host={self.host}", "--allow-no-keys", "--device=cpu"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._inside, sys.executable, "-m", "streamproc", "serve", HANDLER, *flags],
                env=server_environment() | self._environment,
                stdout=log,
                stderr=log,
            )

    def status(self) -> dict:
        """Waits until it is healthy."""
        opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
        while time.monotonic() < deadline:
            with (
                contextlib.suppress(OSError),
                opener.open(f"http://{self.host}:8765/v1/status", timeout=1) as reply,
            ):
                if (status := json.load(reply))["healthy"]:
                    return status
            time.sleep(0.1)
        raise TimeoutError(f"gateway {self.number} is not healthy:\n{self.log.read_text()[-2000:]}")

    @contextlib.contextmanager
    def ended(self, number: signal.Signals):
        self.process.send_signal(number)
        yield
        self.process.wait()
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        pids = processes.tree(self.process.pid)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def cut_off(self, *networks: str):
        """Packets vanish, and neither end is told."""
        ip(*(f"link set {name}{self.number} nomaster" for name in networks))
        yield
        ip(*(f"link set {name}{self.number} master {name}" for name in networks))


def start_nginx(gateways: list[Gateway], folder: Path) -> str:
    """The example's configuration, with only the gateways' addresses changed."""
    config = (Path(__file__).parents[2] / "examples/nginx-shared.conf").read_text()
    for port, gateway in enumerate(gateways, 8771):
        config = config.replace(f"127.0.0.1:{port}", f"{gateway.host}:8765")
    (folder / "nginx.conf").write_text(config)
    command = [shutil.which("nginx") or "nginx", "-p", folder, "-e", "stderr", "-c", "nginx.conf"]
    with (folder / "nginx.log").open("w") as log:
        nginx = subprocess.Popen(command, stderr=log)
    while not processes.listens(8765):
        if nginx.poll() is not None:
            sys.exit((folder / "nginx.log").read_text())
        time.sleep(0.05)
    return "ws://127.0.0.1:8765"
