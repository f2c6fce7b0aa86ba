"""The models that docs/migrating.md takes over, with their clients as they were."""

import json
import os
import shutil
import subprocess
import sys
import wave
from importlib.metadata import distribution

import numpy as np
import pytest
import torch

from tests.servers import ROOT

CHUNKS = (np.sin(np.arange(512 * 6) ** 2 / 2e4) * 16000).astype("<i2").reshape(-1, 512)


@pytest.fixture(scope="module")
def expected():
    """From Silero's own wrapper, which keeps the state itself."""
    model = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    return pytest.approx([model(torch.tensor(chunk) / 32768, 16000).item() for chunk in CHUNKS], abs=2e-3)


def test_from_triton(serve, tmp_path, expected):
    server = serve("voice=examples/from_triton/handler.py:Voice", "--grpc-port=0")
    with wave.open(str(path := tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(CHUNKS.tobytes())
    printed = subprocess.check_output(
        [sys.executable, "examples/from_triton/client.py", server.grpc, path], cwd=ROOT
    )
    assert list(map(float, printed.split())) == expected


@pytest.mark.skipif(not shutil.which("curl"), reason="the client is curl")
def test_from_torchserve(serve, tmp_path, expected):
    server = serve("voice=examples/from_torchserve/handler.py:Voice")
    for number, chunk in enumerate(CHUNKS):
        (tmp_path / str(number)).write_bytes(chunk.tobytes())
    command = ["sh", "examples/from_torchserve/client.sh", server.http, *sorted(tmp_path.iterdir())]
    printed = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]})
    assert [json.loads(line)["speech"] for line in printed.split()] == expected
