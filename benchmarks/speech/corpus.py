"""What both speech benchmarks need: the recordings, the scoring, and the peers' venv and model."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.serving import venvs

MODEL = "openai/whisper-tiny"
PEERS = Path(__file__).with_name("peers")
PEER_ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def recordings(folder: Path | None) -> list[Path]:
    """NAME.flac, each with NAME.txt and, for the live benchmark, NAME.words.tsv (start, end, word)."""
    if folder is None:
        if "STREAMPROC_DATA" not in os.environ:
            sys.exit("give --data FOLDER, or set STREAMPROC_DATA to the folder that holds speech/english")
        folder = Path(os.environ["STREAMPROC_DATA"], "speech", "english")
    return sorted(folder.glob("*.flac")) or sys.exit(f"there are no .flac files in {folder}")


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


def peer() -> tuple[Path, Path]:
    """The peers' interpreter, and MODEL converted for CTranslate2."""
    python = venvs.python("whisper", ["faster-whisper==1.2.1", "fastapi", "python-multipart", "uvicorn"])
    if not list(python.parents[1].glob("lib/*/site-packages/whisper_live")):
        # Its own list has gigabytes of backends that are not used here.
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-deps", "whisper-live==0.10.0"], check=True
        )
    model = python.parents[1] / MODEL.replace("/", "--")
    if not (model / "model.bin").exists():
        convert = [python, "-m", "ctranslate2.converters.transformers", "--model", MODEL, "--force"]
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
