"""A state folder on a small disk."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import streamproc
from streamproc._cli import main
from streamproc._engine.stores.backend import Change, StoreError
from streamproc._engine.stores.sqlite.folder import FILE_NAME, Folder
from streamproc._router.record import Identity, Record, StreamName
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE

MIB = 2**20


def session(uid, megabytes):
    identity = Identity(StreamName("", "handler", uid), uid, "token", b"", False, b"", False)
    return Change(uid, 0, Record(identity, 0, 0, [], [b"x", *[bytes(MIB)] * megabytes]))


def used(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Of 24 MiB, as far as the folder can tell."""
    monkeypatch.setattr(Folder, "_free_bytes", lambda folder: 24 * MIB - used(tmp_path))
    return tmp_path


def test_the_log_never_takes_the_room_that_emptying_it_needs(disk):
    with contextlib.closing(Folder(disk)) as folder:
        with pytest.raises(StoreError, match="bytes free") as refusal:
            folder.write([session("large", 13)])
        assert refusal.value.reason == "full" and used(disk) < MIB
        for _ in range(3):
            folder.write([session("fits", 10)])
            assert used(disk) < 24 * MIB
        # A delete makes room for a write that comes with it.
        folder.write([session("next", 10), Change("fits", 0, None)])


def open_on_a_full_disk(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    Folder(path)


def test_a_start_on_a_full_disk_says_so(tmp_path):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(streamproc.SetupError, match=r"cannot use the state folder .*\(the disk is full\)"),
    ):
        pool.submit(open_on_a_full_disk, tmp_path).result()


@pytest.mark.parametrize("first_release", [False, True])
def test_space_is_given_back(tmp_path, first_release):
    if first_release:
        with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
            database.executescript(Path(__file__).with_name("state-format-1.sql").read_text())
    with contextlib.closing(Folder(tmp_path)) as folder:
        before = folder.uids()
        folder.write([session("z", 0), session("large", 12), session("a", 0)])
        assert used(tmp_path) > 12 * MIB
        folder.write([Change("large", 0, None)])
        assert used(tmp_path) < MIB
    with contextlib.closing(Folder(tmp_path)) as folder:
        assert set(folder.uids()) == {*before, "z", "a"}


def fill_and_halve(path, limit):
    """In a process of its own, since the limit holds for every file. Returns the sizes, full and after."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with contextlib.closing(Folder(path)) as folder:
        for count in itertools.count():
            change = session(str(count), 0)
            change.to.snapshot.append(bytes(200_000))
            try:
                folder.write([change])
            except StoreError:
                break
        full = used(path)
        folder.write([Change(str(older), 0, None) for older in range(count // 2)] + [change])
        folder.write([session("another", 2)])
        return full, used(path)


def test_a_folder_that_is_full_to_its_limit_takes_sessions_again_when_older_ones_end(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        full, after = pool.submit(fill_and_halve, tmp_path, 16 * MIB).result()
    assert 14 * MIB < full < 16 * MIB and after < 14 * MIB


def test_checkpointed_results_do_not_pile_up_in_one_record(disk):
    with (
        streamproc.serve(
            {"scripted": f"{SCRIPTED_FILE}:Scripted"}, port=0, device="cpu", state_dir=disk
        ) as server,
        streamproc.connect(server.url, reconnect_for=1) as client,
        client.session("scripted") as session,
    ):
        assert len(list(session.map([{"blob": 500_000, "checkpoint": True}] * 100))) == 100


def test_a_session_that_does_not_fit_fails_alone(disk):
    with (
        streamproc.serve({"large": f"{SCRIPTED_FILE}:Large"}, port=0, device="cpu", state_dir=disk) as server,
        streamproc.connect(server.url) as client,
        client.session("large", options={"megabytes": 1}) as neighbour,
    ):
        with pytest.raises(streamproc.Unavailable, match=r"this session's \d+ bytes cannot be saved"):
            client.session("large", options={"megabytes": 13})
        assert neighbour.submit({"write": 9, "checkpoint": True}).result()[1] == b"\x09"
        client.session("large", options={"megabytes": 2}).close()
        assert client.status()["healthy"]


def test_an_empty_name_is_not_the_working_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("settings.toml").write_text('state_dir = ""')
    for flags in (["--state-dir", ""], ["--config", "settings.toml"]):
        assert main(["serve", SCRIPTED, "--port=0", *flags]) == 1
        assert "name is empty" in capsys.readouterr().err
    with pytest.raises(streamproc.SetupError, match="name is empty"):
        streamproc.serve({"scripted": f"{SCRIPTED_FILE}:Scripted"}, port=0, state_dir="")
    assert os.listdir() == ["settings.toml"]
