"""`streamproc copy-state`, on the folder that the first release wrote."""

import contextlib
import shutil
from pathlib import Path

import pytest

from streamproc._cli import main
from streamproc._engine.stores.sqlite.folder import Folder
from tests.cluster.gateways import SECRET
from tests.compat.release import FOLDER, SESSIONS
from tests.compat.test_state import resume
from tests.servers import Server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMPROC_STATE_SECRET", SECRET)
    shutil.unpack_archive(FOLDER / "state.zip", tmp_path)
    return tmp_path


def test_every_session_arrives_whole_and_a_second_copy_adds_nothing(folder, database, capsys):
    from streamproc._engine.stores.postgres.connection import PostgresConnection, parse_url
    from streamproc._engine.stores.postgres.table import PostgresTable
    from streamproc._engine.stores.signing import Signer
    from streamproc._engine.stores.table import Query

    assert [main(["copy-state", str(folder), database]) for _ in range(2)] == [0, 0]
    assert capsys.readouterr().out == "copied 4 sessions\ncopied 0 sessions; 4 there already\n"
    with (
        contextlib.closing(Folder(folder)) as old,
        contextlib.closing(PostgresConnection(parse_url(database))) as new,
    ):
        table = PostgresTable(new, Signer(), "a")
        records = list(map(old.read, old.uids()))
        taken = table.take(table.find([Query(each.identity.name) for each in records]))
    assert [each[:5] for each in taken] == [each[:5] for each in records]


def test_a_stream_that_the_database_has_already_stops_the_whole_copy(folder, postgres, database, capsys):
    main(["copy-state", str(folder), database])
    postgres.sql(
        "DELETE FROM streamproc_sessions WHERE handler <> 'tracking'; "
        "UPDATE streamproc_sessions SET uid = 'other'",
        url=database,
    )
    assert main(["copy-state", str(folder), database]) == 1
    assert "nothing was copied" in capsys.readouterr().err
    assert postgres.sql("SELECT uid FROM streamproc_sessions", url=database) == [("other",)]


def test_a_folder_that_is_missing_or_in_use_is_refused(folder, database, capsys):
    assert main(["copy-state", str(folder / "typo"), database]) == 1 and not (folder / "typo").exists()
    with contextlib.closing(Folder(folder)):
        assert main(["copy-state", str(folder), database]) == 1
    missing, in_use = capsys.readouterr().err.splitlines()
    assert "is not a state folder" in missing and "another server is using" in in_use


@pytest.mark.slow
def test_copied_sessions_carry_on(folder, database):
    main(["copy-state", str(folder), database])
    handler = f"recurrent={Path(FOLDER).with_name('handlers.py')}:Recurrent"
    server = Server(handler, "--state-db", database, env={"STREAMPROC_API_KEYS": "a-user"})
    try:
        for name in ("tensors", "in pieces", "killed"):
            assert resume(server, SESSIONS[name]) == SESSIONS[name]["results"]
    finally:
        server.kill()
