"""`make gpu-kit`: one folder that checks and measures a GPU on a machine with no network."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent.parent
KIT = ROOT / "dist" / "gpu-kit"
MAX_MIB = 60

#: What a PyTorch image is taken to have. `check.py` names any that is missing.
IN_THE_IMAGE = {
    *("filelock", "huggingface-hub", "numba", "numpy", "pillow", "safetensors", "scipy"),
    *("tokenizers", "torch", "tqdm", "transformers"),
}
#: Only detectors on a CPU use these.
NOT_NEEDED = {"onnx", "onnxruntime", "protobuf", "streamproc"}
#: Only its weights are read, and its own requirements would bring a second torch.
WITHOUT_ITS_REQUIREMENTS = "silero-vad"
TARGET = [
    *("--only-binary=:all:", "--python-version=3.12"),
    *("--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"),
]
FILES = [
    *("benchmarks/gpu/__init__.py", "benchmarks/gpu/__main__.py", "benchmarks/gpu/models.py"),
    "benchmarks/speech/random_model.py",
    *("tests/conftest.py", "tests/servers.py", "tests/tensors/*.py", "docs/gpu.md", "pyproject.toml"),
]


def requirements() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    texts = project["dependencies"] + [
        text for name in ("media", "tracking-onnx", "tracking", "speech") for text in extras[name]
    ]
    found = {Requirement(text).name: text for text in [*texts, "pytest", "pytest-timeout"]}
    return {name: text for name, text in found.items() if name not in IN_THE_IMAGE | NOT_NEEDED}


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    wheels, wanted = KIT / "wheels", requirements()
    pip("wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
    pip("download", *TARGET, "--dest", wheels, "--no-deps", wanted.pop(WITHOUT_ITS_REQUIREMENTS))
    pip("download", *TARGET, "--dest", wheels, *wanted.values())
    for file in (file for pattern in FILES for file in ROOT.glob(pattern)):
        (copy := KIT / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    shutil.copy(Path(__file__).with_name("check.py"), KIT)
    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file()) / 2**20
    if size >= MAX_MIB:
        sys.exit(f"the kit has {size:.0f} MiB, and must stay under {MAX_MIB}")
    print(f"{KIT.relative_to(ROOT)} has {size:.0f} MiB. On the GPU's machine: python check.py tracking")


if __name__ == "__main__":
    main()
