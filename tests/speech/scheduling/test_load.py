"""How a worker divides its time and its decoder rows."""

import pytest

from streamproc_speech._scheduling.load import WhisperLoad
from streamproc_speech._scheduling.rows import CacheRows


def test_a_call_on_another_thread_counts_as_load_while_it_runs():
    now = [0.0]
    load = WhisperLoad(lambda: now[0])
    with load.working():
        with load.working():
            now[0] += 1
        now[0] += 20
        assert load.interim_interval_s() == pytest.approx(6)


def test_interims_thin_out_under_load_and_come_back():
    now = [0.0]
    load = WhisperLoad(lambda: now[0])
    intervals = []
    for busy in (0.0, 0.5, 1.0, 0.0):
        for _ in range(200):
            with load.working():
                now[0] += 0.1 * busy
            now[0] += 0.1 * (1 - busy)
        intervals.append(load.interim_interval_s())
    assert intervals == pytest.approx([0.3, 0.73, 6, 0.3], rel=0.05)


def test_interims_thin_out_when_the_loop_is_busy_and_the_model_is_not():
    now = [0.0]
    load = WhisperLoad(lambda: now[0], cpu_clock=lambda: 0.75 * now[0])
    now[0] += 20
    assert load.interim_interval_s() == pytest.approx(2.55, rel=0.01)


def test_files_leave_rows_to_live_streams_and_are_not_starved_by_them():
    rows = CacheRows(4)
    rows.share(True)
    rows.request("abcd", file=True)
    rows.request("WXYZ", file=False)
    assert sorted(rows.held) == list("WXab")
    rows.release("ab")
    assert sorted(rows.held) == list("WXYc")
    rows.release("WXYZ")
    rows.share(False)
    assert sorted(rows.held) == list("cd")
