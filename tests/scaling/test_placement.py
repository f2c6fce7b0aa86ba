"""What decides where a worker goes on Ray, and what travels with it. None of this runs Ray."""

import argparse
import sys
from collections import Counter

import pytest

from streamproc import SetupError
from streamproc._cli import main, placement
from streamproc._links.ray import nodes, sources
from streamproc._links.ray.nodes import Node, Nodes


def cluster(share, **totals):
    return Nodes(share, lambda: [Node(name, name, total, total) for name, total in totals.items()])


def test_each_handlers_workers_are_spread_until_the_cluster_is_full():
    pool = cluster({"CPU": 0.1}, head={}, a={"CPU": 0.3}, b={"CPU": 0.3})
    reservations = [pool.reserve(handler) for handler in "xyxyzz"]
    assert set(
        Counter((reservation.handler, reservation.node.name) for reservation in reservations).values()
    ) == {1}
    with pytest.raises(SetupError, match=r"0\.1 CPU free.* 3 node\(s\) have 0\.6 CPU.* 6 other"):
        pool.reserve("x")
    pool.release(reservations[0], suspect=False)
    assert pool.reserve("x").node == reservations[0].node


def test_a_node_that_lost_an_actor_is_the_last_resort():
    pool = cluster({"CPU": 1}, a={"CPU": 2}, b={"CPU": 2})
    pool.release(pool.reserve("x"), suspect=True)
    assert [pool.reserve("x").node.name for _ in range(3)] == ["b", "b", "a"]


def test_a_share_that_others_hold_is_awaited_only_briefly(monkeypatch):
    free = iter([0, 0, 1])
    pool = Nodes({"CPU": 1}, lambda: [Node("a", "a", {"CPU": 2}, {"CPU": next(free, 0)})])
    assert pool.reserve("x").node.name == "a"
    monkeypatch.setattr(nodes, "_RELEASE_SECONDS", 0)
    with pytest.raises(SetupError, match="1 CPU free"):
        pool.reserve("x")


@pytest.mark.parametrize(
    ("flags", "handlers", "gpus", "share"),
    [
        ("", 1, 0, 0),
        ("", 1, 4, 1),
        ("", 2, 4, 0.5),
        ("--workers 9", 1, 4, 0.3333),
        ("--workers 2", 1, 4, 1),
        ("--device cpu", 1, 4, 0),
        ("--device cuda", 1, 0, 1),
        ("--gpus-per-worker 0.25", 1, 4, 0.25),
    ],
)
def test_a_workers_share_of_a_gpu(flags, handlers, gpus, share):
    parser = argparse.ArgumentParser()
    placement.add_arguments(parser)
    args = parser.parse_args(flags.split(), argparse.Namespace(handlers=["x"] * handlers))
    assert placement._gpu_share(args, gpus) == share


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ray=auto", "pip install"),
        ("--ray=local", "HOST:PORT"),
        ("--ray=", "HOST:PORT"),
        ("--ray=ray://127.0.0.1:10001", "HOST:PORT"),
        ("--ray=127.0.0.1:99999", "HOST:PORT"),
        ("--cpus-per-worker=2", "needs --ray"),
        ("--ray=auto --cpus-per-worker=nan", "must be from"),
        ("--ray=auto --gpus-per-worker=1.5", "from 0 to 1"),
        ("--ray=auto --device=cuda:1", "Ray picks"),
        ("--ray=auto --device=cpu --gpus-per-worker=1", "contradicts"),
    ],
)
def test_bad_flags_and_a_missing_extra_get_one_line(flags, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    assert main(["serve", "x=x.py:X", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_file_travels_with_what_it_imports_from_beside_it(tmp_path):
    files = {
        "handler.py": "import numpy, first\ndef later():\n    from layers.deep import x",
        "first.py": "import handler, broken",
        "broken.py": "def (",
        "layers/deep.py": "from . import other",
        "layers/other.py": "",
    }
    home = tmp_path / "home"
    (home / "layers").mkdir(parents=True)
    for name, code in (files | {"unrelated.py": "", "layers/weights.bin": ""}).items():
        (home / name).write_text(code)
    found = sources.collect(home / "handler.py")
    assert {name: code.decode() for name, code in found.files.items()} == files

    assert sources.unpack(found, tmp_path / "spare") == home / "handler.py"
    (home / "first.py").write_text("an older copy")
    assert sources.unpack(found, tmp_path / "spare") == tmp_path / "spare/handler.py"
    assert sources.collect(tmp_path / "spare/handler.py").files == found.files
    with pytest.raises(SetupError, match="there is no file"):
        sources.collect(home / "missing.py")
