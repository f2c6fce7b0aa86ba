"""Runs a command where it can reach nothing but its own loopback, and leave no process behind.

A Ray head queries cloud metadata addresses and posts a report even with usage statistics off, so the tests
and benchmarks start Ray nowhere else. By hand: `python -m tests.scaling.isolation COMMAND...`.
"""

import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FLAG = "STREAMPROC_TEST_ISOLATED"
# The shell stays as process 1, to reap orphans. When it ends, the kernel kills whatever is left.
_SHELL = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?', "sh"]


def _prefix():
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, *_SHELL]


@functools.cache
def obstacle():
    """Why nothing can be isolated here, or None."""
    try:
        tried = subprocess.run([*_prefix(), "true"], capture_output=True, text=True)
    except OSError as error:
        return f"no network namespace can be made: {error}"
    return f"no network namespace can be made: {tried.stderr.strip()}" if tried.returncode else None


def inside():
    if not os.environ.get(_FLAG):
        return False
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return not routes and "lo" in dict(socket.if_nameindex()).values()


def run(*command, **options):
    # Short, since Ray's socket paths go under it.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: isolated\n")
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "PYTEST_"))}
        environment = kept | {
            _FLAG: "1",
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        return subprocess.run([*_prefix(), *map(str, command)], cwd=ROOT, env=environment, **options)


if __name__ == "__main__":
    sys.exit(obstacle() or run(*sys.argv[1:]).returncode)
