import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamproc._router.balance import Placed, Weights, plan_moves


def after(*workers, stuck=()):
    """Each stream is what it needs and how busy it is. Gives each worker's streams, and the moves made."""
    placed = {
        at: [Placed((at, index), Weights(*each, 1), each not in stuck) for index, each in enumerate(streams)]
        for at, streams in enumerate(workers)
    }
    moves, result = plan_moves(placed), [[] for _ in workers]
    for at, streams in placed.items():
        for each in streams:
            result[moves.get(each.name, at)].append(each.weights[:2])
    return result, len(moves)


IDLE, LIGHT, HEAVY, CAMERA = (0, 0), (0, 0.05), (0, 0.45), (0.35, 0.35)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6))
def test_idle_streams_are_evened_out_by_count(counts):
    result, _ = after(*([IDLE] * count for count in counts))
    assert max(map(len, result)) - min(map(len, result)) <= 1


def test_heavy_streams_are_parted_although_the_counts_are_even():
    result, _ = after([HEAVY, HEAVY], [LIGHT, LIGHT])
    assert [sorted(each) for each in result] == [[LIGHT, HEAVY]] * 2


def test_counts_are_not_evened_at_the_cost_of_load():
    result, _ = after([(0, 0.9)], [(0, 0.1)] * 7)
    assert result[0] == [(0, 0.9)]


def test_what_cameras_need_comes_before_how_busy_a_file_keeps_a_worker():
    result, _ = after([CAMERA] * 2, [(0, 1.0)])
    assert [each.count(CAMERA) for each in result] == [1, 1]


@pytest.mark.parametrize("workers", [([(0, 1.0)], []), ([HEAVY] * 2, [HEAVY]), ([CAMERA], [CAMERA])])
def test_nothing_moves_in_vain(workers):
    assert after(*workers)[1] == 0


def test_a_stream_that_cannot_move_counts_and_stays():
    assert after([HEAVY, *[LIGHT] * 6], [], stuck=[HEAVY])[0] == [[HEAVY], [LIGHT] * 6]
