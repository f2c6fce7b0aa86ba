"""Streams that keep running, and check every result, while a test disturbs the server."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import streamproc
from tests.servers import eventually

TALLY = f"tally={Path(__file__).with_name('handlers.py')}:Tally"


class Traffic:
    def __init__(self, client, streams):
        self.answered = [0] * streams
        self.runs = []
        self.done = threading.Event()
        self._client = client

    def run(self, number):
        frames = itertools.takewhile(lambda _: not self.done.is_set(), itertools.count(1000 * number))
        with self._client.session("tally", f"stream-{number}") as session:
            total = 0
            for count, outcome in enumerate(session.outcomes(frames), 1):
                total += outcome.frame
                assert (outcome.seq, outcome.error, outcome.result) == (count - 1, None, [count, total])
                self.answered[number] = count

    def advance(self):
        """Wait until every stream has results for frames that it had not yet sent."""
        targets = [count + 12 for count in self.answered]

        def reached():
            for run in self.runs:
                if run.done():
                    run.result()
            return all(count >= target for count, target in zip(self.answered, targets, strict=True))

        eventually(reached, "progress on every stream")


@contextlib.contextmanager
def traffic(url, streams):
    with ThreadPoolExecutor(streams) as threads, streamproc.connect(url) as client:
        running = Traffic(client, streams)
        running.runs = [threads.submit(running.run, number) for number in range(streams)]
        try:
            running.advance()
            yield running
            running.advance()
        finally:
            running.done.set()
        for run in running.runs:
            run.result()


def workers(server, field):
    return [worker[field] for worker in server.status()["workers"]]
