"""The checks pass the real models, and catch the ways in which a server could cheat."""

import pytest

from streamproc._bench.models import FramesModel, GruModel
from streamproc._bench.scripts import WORKLOADS


class Totals:
    def first_state(self):
        return 0

    def step(self, items):
        return [frame + total for frame, total in items]


@pytest.fixture(scope="module", params=WORKLOADS)
def workload(request):
    import torch

    threads = torch.get_num_threads()
    model = {"gru": GruModel, "frames": FramesModel, "sleeper": Totals}[request.param]()
    yield model, WORKLOADS[request.param][1]
    torch.set_num_threads(threads)


def verdicts(model, script, seqs, meddle=lambda seq, state: state):
    state = model.first_state()
    for seq in seqs:
        (state,) = model.step([(script.frame(seq), meddle(seq, state))])
        yield script.accepts(seq, state)


@pytest.mark.parametrize("stream", [0, 200])
def test_right_replies_pass(workload, stream):
    model, script = workload
    assert all(verdicts(model, script(stream), range(300)))


def test_right_replies_pass_after_drops(workload):
    model, script = workload
    assert all(verdicts(model, script(3), [seq for seq in range(200) if seq % 7 != 5]))


@pytest.mark.parametrize("at", [1, 150])
@pytest.mark.parametrize("fault", ["lost state", "frame applied twice", "a neighbour's frame"])
def test_a_fault_is_caught_at_once(workload, fault, at):
    model, script = workload

    def meddle(seq, state):
        if seq != at:
            return state
        if fault == "lost state":
            return model.first_state()
        return model.step([(script(3 if fault == "frame applied twice" else 4).frame(seq - 1), state)])[0]

    assert list(verdicts(model, script(3), range(at + 1), meddle)) == [True] * at + [False]


@pytest.mark.parametrize("reply", [None, b"", {"h": 1}])
def test_a_reply_of_another_type_is_wrong(workload, reply):
    assert not workload[1](0).accepts(0, reply)
