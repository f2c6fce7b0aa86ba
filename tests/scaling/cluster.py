"""A real Ray cluster whose nodes are separate processes on this machine, made by Ray's own test tool."""

import contextlib
import json
import os
import subprocess
import sys

from benchmarks.processes import stop, tree
from tests.scaling import isolation


class Node:
    def __init__(self, roots):
        self._roots = roots

    def pids(self):
        return [pid for root in self._roots for pid in tree(root)]

    def signal(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Cluster:
    def __init__(self, nodes, hidden=None):
        """`nodes` has each one's resources by name, the head's first. None sees into the folder `hidden`."""
        command = [sys.executable, "-m", __name__, json.dumps(nodes)]
        if hidden:
            command = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden, *command]
        self.process = subprocess.Popen(
            command, cwd=isolation.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        line = self.process.stdout.readline()
        assert line, "Ray did not start"
        self.address, roots = json.loads(line)
        self.nodes = {name: Node(pids) for name, pids in roots.items()}

    def close(self):
        stop(self.process)


def _main(nodes):
    if not isolation.inside():
        sys.exit("Ray must only run through tests.scaling.isolation")
    from ray import cluster_utils

    cluster, roots = cluster_utils.Cluster(), {}
    for name, resources in nodes.items():
        node = cluster.add_node(node_name=name, include_dashboard=False, no_monitor=True, **resources)
        roots[name] = [process.pid for _, process in node.live_processes()]
    print(json.dumps([cluster.address, roots]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
