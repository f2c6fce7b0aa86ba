import contextlib
from types import SimpleNamespace

import pytest

from streamproc._engine.stores.sqlite.folder import Folder


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.slow)])
def state(request, folder, monkeypatch):
    """The flags for each kind of store, and how to list what it holds."""
    if request.param == "folder":
        return SimpleNamespace(flags=["--state-dir", folder], stored=lambda: stored(folder))
    postgres = request.getfixturevalue("postgres")
    monkeypatch.setenv("STREAMPROC_STATE_SECRET", "a secret")
    url = postgres.new_schema()
    return SimpleNamespace(
        flags=["--state-db", url], stored=lambda: postgres.sql("TABLE streamproc_sessions", url=url)
    )


def stored(folder):
    with contextlib.closing(Folder(folder)) as database:
        return database.uids()
