"""faster-whisper's batched pipeline at its fastest: int8, greedy, every core. Prints seconds and texts."""

import json
import os
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

folder, *paths = sys.argv[1:]
model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=len(os.sched_getaffinity(0)))
pipeline = BatchedInferencePipeline(model)


def transcribe(source):
    segments, _ = pipeline.transcribe(source, language="en", beam_size=1, batch_size=8)
    return " ".join(segment.text for segment in segments)


transcribe(decode_audio(paths[0])[: 5 * 16000])
start = time.perf_counter()
texts = [transcribe(path) for path in paths]
print(json.dumps({"seconds": time.perf_counter() - start, "texts": texts}))
