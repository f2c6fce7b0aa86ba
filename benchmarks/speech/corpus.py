"""What the speech benchmarks share: the recordings, the scoring, and ways to run each side on files."""

import argparse
import functools
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.serving import venvs

MODEL = "openai/whisper-tiny"
PEERS = Path(__file__).with_name("peers")
PEER_ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Run(NamedTuple):
    seconds: float
    #: For each file.
    segments: list[list[dict]]

    @property
    def texts(self) -> list[str]:
        return [" ".join(segment["text"] for segment in each) for each in self.segments]


def parser(doc: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=doc.splitlines()[0])
    made.add_argument("--data", type=Path, help="default: $STREAMPROC_DATA/speech/english")
    made.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="leave out files with this in their name"
    )
    made.add_argument("--model", default=MODEL)
    made.add_argument("--baseline", type=Path, metavar="PYTHON", help="a Python that has another streamproc")
    return made


def pythons(baseline: Path | None) -> dict[str, Path]:
    return {"streamproc": Path(sys.executable)} | ({"baseline": baseline} if baseline else {})


def run_streamproc(python: Path, model: str, paths: list[Path], options: dict, jobs: int = 8) -> Run:
    return _run(python, "streamproc_files.py", model, json.dumps(options), str(jobs), *paths)


def run_faster_whisper(model: str, paths: list[Path], options: dict) -> Run:
    python, converted = peer(model)
    return _run(python, "faster_whisper_files.py", converted, json.dumps(options), *paths)


def _run(python: Path, script: str, *arguments: str | Path) -> Run:
    environment = {name: value for name, value in PEER_ENVIRONMENT.items() if name != "PYTHONPATH"}
    return Run(**json.loads(subprocess.check_output([python, PEERS / script, *arguments], env=environment)))


def recordings(folder: Path | None, skip: Sequence[str] = ()) -> list[Path]:
    """NAME.flac, each with NAME.txt and, for the live benchmark, NAME.words.tsv (start, end, word)."""
    if folder is None:
        if "STREAMPROC_DATA" not in os.environ:
            sys.exit("give --data FOLDER, or set STREAMPROC_DATA to the folder that holds speech/english")
        folder = Path(os.environ["STREAMPROC_DATA"], "speech", "english")
    kept = [path for path in folder.glob("*.flac") if not any(text in path.name for text in skip)]
    return sorted(kept) or sys.exit(f"there are no .flac files in {folder}")


def word_error_rate(references: list[str], hypotheses: list[str]) -> float:
    """Errors per hundred reference words, pooled, after Whisper's English normaliser."""
    pairs = [(words(wanted), words(got)) for wanted, got in zip(references, hypotheses, strict=True)]
    return 100 * sum(edit_distance(*pair) for pair in pairs) / sum(len(wanted) for wanted, _ in pairs)


def edit_distance(wanted: list[str], got: list[str]) -> int:
    steps = distances = np.arange(len(got) + 1)
    for count, word in enumerate(wanted, 1):
        differs = np.array([word != other for other in got], dtype=int)
        without_insertions = np.append(count, np.minimum(distances[1:] + 1, distances[:-1] + differs))
        distances = np.minimum.accumulate(without_insertions - steps) + steps
    return int(distances[-1])


def peer(name: str = MODEL) -> tuple[Path, Path]:
    """The peers' interpreter, and the model converted for CTranslate2."""
    python = venvs.python("whisper", ["faster-whisper==1.2.1", "fastapi", "python-multipart", "uvicorn"])
    if not list(python.parents[1].glob("lib/*/site-packages/whisper_live")):
        # Its own list has gigabytes of backends that are not used here.
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-deps", "whisper-live==0.10.0"], check=True
        )
    model = python.parents[1] / name.replace("/", "--")
    if not (model / "model.bin").exists():
        convert = [python, "-m", "ctranslate2.converters.transformers", "--model", name, "--force"]
        files = ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
        subprocess.run([*convert, "--output_dir", model, *files], check=True, env=PEER_ENVIRONMENT)
    return python, model


def words(text: str) -> list[str]:
    return _normaliser()(text).split()


@functools.cache
def _normaliser():
    from huggingface_hub import hf_hub_download
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    return EnglishTextNormalizer(json.loads(Path(hf_hub_download(MODEL, "normalizer.json")).read_bytes()))
