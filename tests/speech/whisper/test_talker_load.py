import pytest

from streamproc_speech._whisper.talker_load import talker_load


class Device:
    """Takes 1 ms a position and 10 ms a step, for any batch. Like a GPU, it makes only a step wait."""

    def __init__(self, cold_s=0.0, full_windows=False):
        self.now, self.queued_s, self.full_windows = 0.0, cold_s, full_windows

    def encoded_positions(self, window):
        return 1500 if self.full_windows else len(window) // 320

    def encode(self, windows, rows):
        self.queued_s += self.encoded_positions(windows[0]) / 1000

    def step(self, steps):
        self.now, self.queued_s = self.now + self.queued_s + 0.01, 0.0

    def load(self, batch=1, background=False):
        return talker_load(self, batch, background, lambda: self.now)


def test_the_load_is_that_of_a_usual_second_of_speech():
    assert Device().load() == pytest.approx(0.19, abs=0.015)
    assert Device(full_windows=True).load() == pytest.approx(0.68, abs=0.015)


def test_a_cold_first_call_does_not_count():
    assert Device(cold_s=5).load() == pytest.approx(Device().load())


def test_a_batch_shares_the_models_time():
    one, two, four = (Device().load(batch) for batch in (1, 2, 4))
    assert one - two == pytest.approx(2 * (two - four))
    assert one > two


def test_beside_an_accelerator_the_slower_of_device_and_host_counts():
    assert Device().load(2, background=True) == pytest.approx(Device().load(background=True) / 2)
    assert Device().load(64, background=True) == Device().load(128, background=True) > 0


def test_a_loaded_model_has_the_estimate(handler):
    assert isinstance(handler._whisper.talker_load, float)
    assert handler._whisper.talker_load > 0
