import logging

import pytest

from streamproc import _pickles
from streamproc._protocol import manifest
from streamproc._router import snapshot_parts
from streamproc._worker import snapshots, task


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a state of 300 bytes counts as large, and is saved in pieces on a thread."""
    monkeypatch.setattr(_pickles, "BUFFER_BYTES", 32)
    monkeypatch.setattr(manifest, "MIN_BYTES", 200)
    monkeypatch.setattr(snapshots, "_MESSAGE_BYTES", 100)
    monkeypatch.setattr(task, "_INLINE_SNAPSHOT_BYTES", 128)
    monkeypatch.setattr(snapshot_parts, "KEPT_BYTES", 100)


@pytest.fixture(autouse=True)
def no_tracebacks(caplog):
    """Thousands of frames fail on purpose."""
    caplog.set_level(logging.CRITICAL, "streamproc")
