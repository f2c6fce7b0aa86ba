"""Where a stream is cut into windows."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc_speech._audio.vad import BLOCK
from streamproc_speech._segmenting.windows import BLOCK_S, WindowCutter
from tests.speech import clips


@settings(max_examples=40, deadline=None)
@given(st.sampled_from([1, 6, 29]), st.lists(st.tuples(st.integers(12, 500), st.integers(0, 90)), max_size=6))
def test_windows_are_bounded_never_overlap_and_cover_the_speech(latency, runs):
    voiced = np.array([flag for on, off in runs for flag in [1] * on + [0] * off], np.float32)
    audio = np.random.default_rng(0).integers(-9000, 9000, BLOCK * len(voiced)).astype("<i2")
    cutter = WindowCutter(latency)
    covered = np.zeros(len(voiced))
    for window in cutter.push(audio.tobytes(), voiced) + cutter.flush(b""):
        assert len(window.voiced) * BLOCK_S < latency + BLOCK_S
        assert np.array_equal(window.samples, audio[window.start * BLOCK :][: BLOCK * len(window.voiced)])
        covered[window.start : window.start + len(window.voiced)] += 1
    assert covered.max(initial=0) <= 1
    # A cut can leave a scrap too short to be a word on its own.
    assert b"\1" * 4 not in ((voiced == 1) & (covered == 0)).tobytes()


def test_a_files_window_is_cut_at_its_longest_late_pause_and_not_at_the_last_one():
    voiced = np.ones(900, np.float32)
    voiced[100:150] = voiced[500:530] = voiced[720:730] = voiced[860:870] = 0
    (window,) = WindowCutter(28, pause_s=2).push(bytes(2 * BLOCK * len(voiced)), voiced)
    assert (len(window.voiced), window.paused) == (510, True)


def test_a_forced_cut_falls_on_the_quiet_point():
    audio = np.random.default_rng(0).integers(-9000, 9000, (200, BLOCK))
    audio[148:153] //= 50
    (window,) = WindowCutter(6).push(clips.pcm(audio.ravel()), np.ones(200, np.float32))
    assert len(window.voiced) in (150, 151)
    assert not window.paused


@pytest.mark.parametrize(("latency", "pause_s"), [(1, 0.5), (6, 0.19), (6, 0.5), (6, 8), (28, 2)])
def test_nothing_happens_in_audio_that_is_called_uneventful(latency, pause_s):
    random, cutter = np.random.default_rng(0), WindowCutter(latency, pause_s)
    runs = random.choice([1, 2, 3, 5, 8, 12, 20, 70], 400)
    uneventful_until, waits = 0, []
    for probability in np.repeat(np.float32([0, 1] * 200), runs):
        # As the handler rounds it.
        waits.append(math.ceil(cutter.uneventful_s() / BLOCK_S - 0.5))
        uneventful_until = max(uneventful_until, cutter.end + waits[-1])
        windows = cutter.push(bytes(2 * BLOCK), probability[None])
        if cutter.take_turns() or windows:
            assert cutter.end >= uneventful_until
    assert np.mean(waits) > 4
