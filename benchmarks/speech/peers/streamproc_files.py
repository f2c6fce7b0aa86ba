"""Transcribes files with whichever streamproc this Python has. Prints the seconds taken, and the segments."""

import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import streamproc
from streamproc.media import audio

model, options, jobs, *paths = sys.argv[1:]
# What `streamproc transcribe` sends.
options = {"latency": 28, "interim": False} | json.loads(options)


def chunks(path):
    if not options.get("split_channels"):
        yield from audio(path, chunk=4)
        return
    from streamproc.media.sound import AudioSource

    with AudioSource(path, split_channels=True) as source:
        yield from source.chunks(4)


def transcribe(path, count=None):
    with client.session("speech", options=options) as session:
        results = list(session.map(itertools.islice(chunks(path), count)))
    return [segment for result in [*results, session.final] for segment in result["final"]]


with streamproc.local("speech", settings={"model": model}, device="cpu") as client:
    transcribe(paths[0], count=1)
    start = time.perf_counter()
    with ThreadPoolExecutor(int(jobs)) as pool:
        segments = list(pool.map(transcribe, paths))
    print(json.dumps({"seconds": time.perf_counter() - start, "segments": segments}))
