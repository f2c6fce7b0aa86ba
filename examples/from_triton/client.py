"""Triton's own client, the same before and after. It prints how likely each 32 ms of a recording is speech.

python examples/from_triton/client.py localhost:8001 talk.wav    # 16 kHz, mono, 16 bits
"""

import sys
import wave

import numpy as np
import tritonclient.grpc as triton

url, path = sys.argv[1:]
with wave.open(path) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
chunks = samples[: len(samples) // 512 * 512].reshape(-1, 1, 512)

with triton.InferenceServerClient(url) as client:
    for number, chunk in enumerate(chunks):
        audio = triton.InferInput("AUDIO", [1, 512], "FP32")
        audio.set_data_from_numpy(chunk)
        first, last = number == 0, number == len(chunks) - 1
        result = client.infer("voice", [audio], sequence_id=7, sequence_start=first, sequence_end=last)
        print(f"{result.as_numpy('SPEECH')[0, 0]:.3f}")
