"""A snapshot's parts: which of them a change makes new, and that they restore what was saved."""

import collections
import enum
import functools
import json
import pickle

import numpy as np
import pytest

import streamproc
from streamproc import _pickles
from streamproc._protocol import manifest
from streamproc._worker import snapshots

MIB = 2**20
random = np.random.default_rng(0).random


class Saver:
    """The worker's and the router's sides of one stream's snapshots."""

    def __init__(self):
        self.handler, self.known, self.parts = streamproc.Handler(), set(), {}

    def save(self, state):
        """Returns the bytes that left the worker, and what the snapshot restores to."""
        events = []
        new = snapshots.NewParts(1, self.known, events.extend)
        snapshots.save(self.handler, state, new.put)
        events += new.finish()
        self.known = new.digests
        self.parts |= {event.digest: event.data for event in events}
        self.parts = {digest: self.parts[digest] for digest in manifest.sizes([new.manifest])}
        restored = snapshots.restore(self.handler, manifest.pieces([new.manifest], self.parts))
        return sum(len(event.data) for event in events) + len(new.manifest), restored


def same(left, right):
    if isinstance(left, list):
        return len(left) == len(right) and all(map(same, left, right))
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else left == right


def changed(value, at):
    value[at] = 0 if value[at] else 1
    return value


#: A state of about 8 MiB, and a change to it of at most 64 kB.
CHANGES = {
    "a list of arrays": (lambda: [random(2**13) for _ in range(128)], lambda s: [*s, random(2**13)]),
    "a list that slides": (lambda: [random(2**13) for _ in range(128)], lambda s: [*s[1:], random(2**13)]),
    "a list of small arrays": (lambda: [random(128) for _ in range(2**13)], lambda s: [*s, random(128)]),
    "an array that grows": (lambda: random((2**14, 64)), lambda s: np.concatenate([s, random((9, 64))])),
    "samples that slide": (lambda: random(2**20), lambda s: np.concatenate([s[777:], random(777)])),
    "a key-value cache": (
        lambda: random((2, 3, 2700, 64)),
        lambda s: np.concatenate([s, random((2, 3, 5, 64))], axis=2),
    ),
    "a view that grows": (lambda: random((6, 4000, 64))[:, :2700], lambda s: s.base[:, :2705]),
    "bytes with an insertion": (lambda: random(2**20).tobytes(), lambda s: s[:99] + b"abc" + s[99:]),
    "a handler's own pickle": (
        lambda: pickle.dumps([random(2**14) for _ in range(64)]),
        lambda s: pickle.dumps([*pickle.loads(s), random(99)]),
    ),
    "text": (lambda: json.dumps(random(2**18).tolist()), lambda s: f"é\udc80{s}"),
    "an array changed in place": (lambda: random(2**20), lambda s: changed(s, 123_456)),
    "a bytearray changed in place": (lambda: bytearray(random(2**20)), lambda s: changed(s, -1)),
    "records that hold a picture": (
        lambda: random(2**20).view([("time", "f8"), ("picture", "f8", 2**15 - 1)]),
        lambda s: np.concatenate([s, s[:1]]),
    ),
    "zeros changed in place": (lambda: np.zeros((1024, 1024)), lambda s: changed(s, (500, 5))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_small_change_sends_little_and_is_restored(name):
    (make, change), saver = CHANGES[name], Saver()
    state = make()
    assert same(saver.save(state)[1], state)
    sent, restored = saver.save(state := change(state))
    assert same(restored, state)
    assert sent < MIB // 2


def test_a_tensor_that_grows_along_an_inner_axis_sends_little():
    torch = pytest.importorskip("torch")
    saver, cache = Saver(), [torch.randn(1, 3, 4000, 64).to(torch.bfloat16) for _ in range(4)]
    saver.save(cache)
    cache = [torch.cat([each, each[:, :, :1]], dim=2) for each in cache]
    cache[2][0, 1, 2000, 7] += 1
    sent, restored = saver.save(cache)
    assert all(map(torch.equal, restored, cache)) and sent < MIB // 3


def test_large_buffers_keep_their_kind_their_sharing_and_their_flags():
    shared, frozen = bytearray(5000), random(5000)
    frozen.flags.writeable = False
    arrays = [
        np.asfortranarray(random((90, 100))),
        frozen,
        np.array(["é"] * 5000),
        np.arange(9000).astype("M8[s]"),
    ]
    tricky = [pickle.FRAME + bytes(2**17), b"parts1" * 999, "buffers1" * 999, np.array([{}] * 9000)[::2]]
    pieces = _pickles.dumps(handler := streamproc.Handler(), [shared, shared, arrays, tricky])
    for stored in pieces, [b"".join(pieces)]:
        first, second, arrays_again, tricky_again = _pickles.loads(handler, stored)
        assert first is second and type(first) is bytearray
        assert same(arrays_again, arrays) and same(tricky_again, tricky)
        assert arrays_again[0].flags.f_contiguous and arrays_again[0].flags.writeable
        assert not arrays_again[1].flags.writeable


SCALE = [1]


def test_lambdas_and_closures_are_saved_without_the_model_or_their_globals(monkeypatch):
    class Owner(streamproc.Handler):
        def __init__(self):
            class Mode(enum.Enum):
                ARMED = 1

            self.model, self.Mode = object(), Mode

    def make(handler, step=2):
        import math

        def countdown(number=3):
            return number and countdown(number - 1) + math.floor(SCALE[0])

        nested = collections.defaultdict(lambda: collections.defaultdict(lambda: step))
        return nested, functools.partial(lambda a, b: a + b, 1), lambda: handler.model, countdown

    old, new = Owner(), Owner()
    pieces = _pickles.dumps(old, (*make(old), old.Mode.ARMED))
    monkeypatch.setitem(globals(), "SCALE", [10])
    nested, add, model, countdown, mode = _pickles.loads(new, pieces)
    assert (nested["a"]["b"], add(2), countdown()) == (2, 3, 30)
    assert model() is new.model and mode is new.Mode.ARMED


def test_another_pythons_lambda_and_an_open_file_are_refused(monkeypatch):
    pieces = _pickles.dumps(handler := streamproc.Handler(), lambda: 1)
    with open(__file__) as file, pytest.raises(TypeError):
        _pickles.dumps(handler, file)
    monkeypatch.setattr("importlib.util.MAGIC_NUMBER", b"else")
    with pytest.raises(pickle.UnpicklingError, match="another Python version"):
        _pickles.loads(handler, pieces)
