"""Run the CUDA tests, check one handler against the CPU, and measure it: in under eight minutes, offline.

It installs nothing: the kit's wheels are unpacked into a temporary folder.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

KIT = Path(__file__).parent.resolve()
#: Of the eight minutes, the rest is for a measurement that has begun to end.
SECONDS = 420
NEEDED = ("torch", "transformers", "numba", "numpy", "scipy", "PIL", "safetensors")


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("handler", choices=["tracking", "speech"])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--toy", action="store_true", help="with --device cpu, a rehearsal on tiny models")
    args = parser.parse_args()
    if sys.version_info[:2] != (3, 12):
        sys.exit(f"the kit's wheels are for Python 3.12, and this is {sys.version.split()[0]}")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"the kit expects a PyTorch image, and this Python lacks {', '.join(missing)}")

    with tempfile.TemporaryDirectory() as folder:
        for wheel in KIT.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)

        def python(*arguments: str) -> int:
            env = os.environ | {
                "PYTHONPATH": folder,
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "HF_HUB_OFFLINE": "1",
            }
            return subprocess.run([sys.executable, "-u", "-m", *arguments], cwd=KIT, env=env).returncode

        tests = python(
            *("pytest", "-q", "--tb=short", "-p", "pytest_timeout", "-p", "no:cacheprovider", "--timeout=60"),
            # The benchmark below makes that file's comparison, on the real model.
            *("tests/tensors", "--ignore=tests/tensors/test_gpu_script.py"),
        )
        # Even after a failed test: time on a GPU is scarce, and the figures may show why it failed.
        left = SECONDS - (time.monotonic() - started)
        flags = [f"--device={args.device}", f"--seconds={left:.0f}", *(["--toy"] if args.toy else [])]
        measured = python("benchmarks.gpu", args.handler, *flags)
    print(f"tests {'failed' if tests else 'passed'}; {time.monotonic() - started:.0f} s in all")
    return tests or measured


if __name__ == "__main__":
    sys.exit(main())
