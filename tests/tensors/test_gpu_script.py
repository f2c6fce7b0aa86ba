"""benchmarks/gpu reaches into both built-in handlers, and is seldom run. This keeps it working."""

import subprocess
import sys

from tests.servers import ROOT


def test_padded_batches_agree_with_single_inputs_on_the_cpu(device):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", device, "--toy", "--check-only"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees with the CPU") == 2
