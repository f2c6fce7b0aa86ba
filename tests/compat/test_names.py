"""A program that was written from the last release's docs still finds its functions and classes."""

import pkgutil

import pytest
from PIL import Image

import streamproc
from tests.compat import surface
from tests.compat.release import NAMES


def broken_calls(old, new):
    """Why a call that suited the old parameters would fail, or mean something else, with the new."""

    def split(parameters):
        described = [each.partition("=") for each in parameters]
        return [(*start.split(), bool(optional)) for start, optional, _ in described]

    old, new = split(old), split(new)
    now = {name: (place, kind, optional) for place, (kind, name, optional) in enumerate(new)}
    for place, (kind, name, optional) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[0] for each in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {now[name][1]}"
        elif kind != "KEYWORD_ONLY" and now[name][0] != place:
            yield f"{name} has moved"
        elif optional and not now[name][2]:
            yield f"{name} has lost its default"
    for kind, name, optional in new:
        if not (optional or kind.startswith("VAR_") or name in [each[1] for each in old]):
            yield f"{name} is new and required"


def test_every_name_is_there_and_takes_the_same_calls():
    problems = []
    for name, old in NAMES.items():
        try:
            new = surface.parameters(pkgutil.resolve_name(name))
        except AttributeError:
            problems.append(f"{name} is gone")
        else:
            problems += [f"{name}: {why}" for why in broken_calls(old or [], new or []) if old is not None]
    assert problems == []


def test_every_name_is_still_exported():
    pairs = [name.split(":") for name in NAMES if "." not in name.partition(":")[2]]
    assert [name for module, name in pairs if name not in pkgutil.resolve_name(module).__all__] == []


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=3, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b is now KEYWORD_ONLY"),
        (lambda a, b, *, c=2: 0, "b has lost its default"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_the_comparison_sees_each_kind_of_break(new, reason):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert list(broken_calls(old, surface.parameters(new))) == ([reason] if reason else [])


def test_errors_keep_their_codes():
    codes = {"DeadlineExceeded": "deadline", "SetupError": "setup", "Error": "error"}
    for name in [name.removeprefix("streamproc:") for name in NAMES if name.endswith(".code")]:
        kind = getattr(streamproc, name := name.removesuffix(".code"))
        snake = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]
        assert issubclass(kind, streamproc.Error) and kind.code == codes.get(name, snake)


def test_a_video_keeps_its_attributes_and_frames(tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "1.png")
    source = streamproc.media.video(tmp_path, fps=5)
    assert (source.name, source.mode, source.fps, source.length) == (str(tmp_path), "lossless", 5, 1)
    assert next(source) == {"image": path.read_bytes(), "time": 0}
    source.close()
