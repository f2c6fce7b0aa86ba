"""Transcribes files with faster-whisper in int8, on every core. Prints the seconds taken and the segments."""

import json
import os
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

folder, options, *paths = sys.argv[1:]
options = json.loads(options)
model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=len(os.sched_getaffinity(0)))
pipeline = BatchedInferencePipeline(model) if "batch_size" in options else model


def transcribe(source):
    segments, _ = pipeline.transcribe(source, **options)
    return [
        {
            "text": each.text,
            "words": [{"text": w.word, "start": w.start, "end": w.end} for w in each.words or []],
        }
        for each in segments
    ]


transcribe(decode_audio(paths[0])[: 5 * 16000])
start = time.perf_counter()
segments = [transcribe(path) for path in paths]
print(json.dumps({"seconds": time.perf_counter() - start, "segments": segments}))
