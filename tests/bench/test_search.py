import pytest

from streamproc._bench.search import most_streams


@pytest.mark.parametrize("start", [1, 7, 5000])
@pytest.mark.parametrize("capacity", [0, 1, 2, 13, 64, 777, 999])
def test_the_answer_holds_and_is_within_five_percent(capacity, start):
    tried = []

    def holds(count):
        tried.append(count)
        return count <= capacity

    found = most_streams(holds, start, limit=1000)
    assert capacity / 1.05 <= found <= capacity
    assert found in tried or found == 0
    assert len(tried) == len(set(tried)) < 20
    assert max(tried) <= 1000


def test_the_limit_ends_the_search():
    assert most_streams(lambda count: True, 1, limit=100) == 100
