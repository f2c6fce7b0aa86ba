"""Which devices the workers get."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from streamproc import _children
from streamproc._text import one_line
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

#: Importing torch from a cold disk and making a context on each of eight GPUs can take over a minute.
_PROBE_SECONDS = 180
_ANSWER = "streamproc-gpus "
# Counting GPUs asks only the management library. Whether this torch can use them shows when a kernel runs.
_PROBE = f"""
import json, sys
try:
    import torch
except ModuleNotFoundError:
    sys.exit()
errors = []
for index in range(max(1, torch.cuda.device_count())):
    try:
        total = torch.ones(2, device=f"cuda:{{index}}").add_(1).sum().item()
        errors.append(None if total == 4 else f"2 + 2 came out as {{total}}")
    except Exception as error:
        errors.append(None if isinstance(error, torch.cuda.OutOfMemoryError) else str(error) or repr(error))
print("\\n{_ANSWER}" + json.dumps([f"torch {{torch.__version__}} (CUDA {{torch.version.cuda}})", errors]))
"""


def parse_devices(text: str) -> list[str]:
    if text == "auto":
        return [f"cuda:{index}" for index in _working_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))] or ["cpu"]
    devices = [device.strip() for device in text.split(",")]
    for device in devices:
        if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", device):
            raise SetupError(f"unknown device {device!r}; use auto, cpu, or a list such as cuda:0,cuda:1")
    return devices


def _working_gpus(visible: str | None) -> list[int]:
    if visible in ("", "-1") or not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    torch, errors = _probe()
    working = [index for index, error in enumerate(errors) if error is None]
    for index, error in enumerate(errors):
        if error is not None:
            logger.warning(
                "%s cannot run on cuda:%d with NVIDIA driver %s, so %s: %s",
                *(torch, index, _driver(), "it is left out" if working else "the CPU is used"),
                one_line(error)[:300],
            )
    return working


def _probe() -> tuple[str, list[str | None]]:
    """Which torch it is, and for each GPU why it does not work. This process must never load torch."""
    try:
        ran = _run(sys.executable, "-P", "-c", _PROBE)
    except subprocess.TimeoutExpired:
        return "torch", [f"a first kernel did not finish in {_PROBE_SECONDS} s"]
    if _ANSWER in ran.stdout:
        torch, errors = json.loads(ran.stdout.rpartition(_ANSWER)[2].partition("\n")[0])
        return torch, errors
    last_words = ran.stderr.strip().rpartition("\n")[2] or f"its check ended with status {ran.returncode}"
    return "torch", [last_words] if ran.returncode else []


def _driver() -> str:
    try:
        said = _run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").stdout
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    return found[0] if (found := re.match(r"\d+(\.\d+)+", said)) else "of unknown version"


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=_children.environment(),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PROBE_SECONDS,
    )
