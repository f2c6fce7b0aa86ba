"""A class's name means one thing in the whole source, so that a search or a traceback finds one class."""

import ast
from collections import defaultdict

from tests.servers import ROOT

#: A name may have twins only where user docs or stored pickles fix it for both classes. None does today.
EXCEPTIONS = set()


def twins(*folders):
    places = defaultdict(list)
    for path in sorted(path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path}:{node.lineno}")
    assert places
    return {name: found for name, found in places.items() if len(found) > 1}


def test_no_two_classes_share_a_name():
    found = twins(ROOT / "streamproc", ROOT / "sessions")
    assert found.keys() == EXCEPTIONS, found


def test_a_twin_is_found_in_another_folder_and_inside_a_function(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.py").write_text("class Camera: pass\nclass Alone: pass")
    (tmp_path / "inner/b.py").write_text("def make():\n    class Camera: pass")
    assert twins(tmp_path) == {"Camera": [f"{tmp_path}/a.py:1", f"{tmp_path}/inner/b.py:2"]}
