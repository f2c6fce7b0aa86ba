import numpy as np
import pytest

import streamproc
from streamproc._worker.batch_outputs import OutputCheck

WHOLE_BATCH = {
    "arrays": lambda n: (np.zeros(n), np.zeros((n, 5))),
    "three arrays": lambda n: (np.zeros((n, 3)),) * 3,
    "lists": lambda n: ([0] * n, [1] * n),
    "an LSTM's output": lambda n: (np.zeros((7, n, 5)), (np.zeros((1, n, 5)),) * 2),
    "an array and None": lambda n: (np.zeros((n, 5)), None),
    "maps of arrays": lambda n: ({"a": np.zeros(n)}, {"b": np.zeros(n)}),
    "all boxes and their items": lambda n: (np.zeros((9 * n, 7)), np.zeros(9 * n, int)),
}


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4), (2, 2, 3, 1), (3, 3, 2)])
@pytest.mark.parametrize("kind", WHOLE_BATCH)
def test_a_tuple_of_whole_batch_values_is_refused_at_every_size(kind, sizes):
    check = OutputCheck("step", can_run_again=False)
    for size in sizes:
        with pytest.raises(ValueError, match=r"step returned .* for each"):
            check.split(WHOLE_BATCH[kind](size), size)


@pytest.mark.parametrize("container", [list, np.stack])
def test_whole_batch_arrays_in_another_container_are_refused_once_another_size_has_shown_them(container):
    check = OutputCheck("step", can_run_again=False)
    for size in (1, 2, 2):
        with pytest.raises(ValueError, match="for each"):
            check.split(container([np.zeros(size), np.ones(size)]), size)


@pytest.mark.parametrize(
    ("sizes", "outputs"),
    [
        ((2, 2), lambda n: tuple(range(n))),
        ((2, 2), lambda n: tuple(np.zeros((n, 5)))),
        ((1, 2), lambda n: tuple(np.zeros((n, 2)))),
        ((2, 2), lambda n: list(np.zeros((n, 2)))),
        ((2, 2), lambda n: np.zeros((n, 2))),
    ],
)
def test_one_output_for_each_item_is_taken_in_any_container(sizes, outputs):
    check = OutputCheck("step", can_run_again=False)
    assert [len(check.split(outputs(size), size)) for size in sizes] == [*sizes]


class Totals(streamproc.Handler):
    """A stream's state is two sums, which the batched method changes in place."""

    def __init__(self, returns: str):
        self.returns = returns

    def open(self):
        return np.zeros(2)

    async def process(self, stream, frame):
        return await self.step((stream.state, frame))

    @streamproc.batched(max_size=2, max_wait=0.2)
    def step(self, items):
        for state, frame in items:
            state += [frame, 10 * frame]
        rows = np.stack([state for state, _ in items])
        outputs = {"rows": tuple(rows), "a list of rows": list(rows), "columns": tuple(rows.T)}
        return outputs.get(self.returns, list(rows.T))


def two_streams(returns):
    """The first batch has both, so that it cannot tell rows from columns."""
    with streamproc.local(Totals, settings={"returns": returns}) as client:
        sessions = [client.session("totals") for _ in range(2)]
        for _ in range(2):
            for future in [session.submit(frame) for frame, session in enumerate(sessions, 1)]:
                try:
                    yield future.result().tolist()
                except streamproc.HandlerError as error:
                    yield str(error)


@pytest.mark.parametrize("returns", ["columns", "a list of columns"])
def test_two_streams_get_errors_and_not_each_others_values(returns):
    assert ["step returned" in each for each in two_streams(returns)] == [True] * 4


@pytest.mark.parametrize("returns", ["rows", "a list of rows"])
def test_right_outputs_that_could_be_whole_batch_values_are_applied_once(returns):
    assert list(two_streams(returns)) == [[1, 10], [2, 20], [2, 20], [4, 40]]
