"""Real `streamproc serve` processes for tests."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE = 120


def eventually(condition, what="the condition"):
    """For what happens in another process and sends no event. Returns the first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.01)
    return value


def cli(*args, **kwargs):
    command = [sys.executable, "-m", "streamproc", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=PATIENCE, **kwargs)


class Server:
    """On a free loopback port, ready when the constructor returns.

    Unless it `follows_load`, it refuses no stream and adds no worker for how busy the test's machine is.
    """

    def __init__(self, *args, env=None, follows_load=False, **popen):
        self.args, self.env, self.popen = [str(arg) for arg in args], env or {}, popen
        self._steady = [] if follows_load else ["--max-load=inf"]
        if not (follows_load or re.search("workers|device|--ray|config", f"{self.args} {self.env}", re.I)):
            self._steady.append("--workers=1")
        self.port = 0
        self.log = ""
        self.start()

    def start(self):
        """After a stop or a kill, this starts it again on the same port."""
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "streamproc",
                "serve",
                "--port",
                str(self.port),
                *self._steady,
                *self.args,
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | self.env,
            **{"cwd": ROOT} | self.popen,
        )
        errors = threading.Thread(target=self._record, args=(self.process.stderr,), daemon=True)
        errors.start()
        for line in self.process.stdout:
            if found := re.match(r"serving .* at (wss?://\S+:(\d+))", line):
                self.url, self.port = found[1], int(found[2])
                self.grpc = line.partition("gRPC on ")[2].strip()
                self.http = self.url.replace("ws", "http", 1)
                threading.Thread(target=self._record, args=(self.process.stdout,), daemon=True).start()
                return
        errors.join()
        raise AssertionError(f"the server did not start:\n{self.log}")

    def _record(self, stream):
        with stream:
            for line in stream:
                self.log += line

    def get(self, path, method="GET", headers=None):
        """The status and the body."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(
                urllib.request.Request(self.http + path, method=method, headers=headers or {})
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read()

    def status(self):
        return json.loads(self.get("/v1/status")[1])

    def kill_worker(self, worker_id=None):
        """The named worker, or the one with the most streams. Returns once the server has noticed."""
        workers = [
            each for each in self.status()["workers"] if each["pid"] and worker_id in (None, each["id"])
        ]
        pid = max(workers, key=lambda each: each["streams"])["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: pid not in [each["pid"] for each in self.status()["workers"]])
        return pid

    def wait_until_ready(self):
        eventually(lambda: all(each["state"] == "ready" for each in self.status()["workers"]))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)
