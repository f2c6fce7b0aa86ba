import functools
import os

import pytest

import streamproc_tracking  # noqa: F401  (turns telemetry off before a test imports a model library)
from tests.tracking.models import export_in_process, save_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a kind of model's folder, transformers' model and its processor."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return (folder, *save_checkpoint(kind, folder))

    return make


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Keeps tiny models' exports out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "exports"
    monkeypatch.setenv("STREAMPROC_CACHE", os.fspath(folder))
    return folder


@pytest.fixture
def tiny_detr(checkpoint, cache):
    """Settings for a DETR with random weights that is already exported."""
    folder = checkpoint("detr")[0]
    export_in_process(folder)
    return {"model": str(folder), "min_score": 0}
