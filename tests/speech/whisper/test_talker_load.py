import pytest
import torch

from streamproc_speech._whisper.talker_load import load_on_accelerator, load_on_cpu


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

    def load(self, rows=1):
        return load_on_accelerator(self, rows, lambda: self.now)


def test_the_load_is_that_of_a_usual_second_of_speech():
    assert Device().load() == pytest.approx(0.177, abs=0.001)
    assert Device(full_windows=True).load() == pytest.approx(0.668, abs=0.001)


def test_a_cold_first_call_does_not_count():
    assert Device(cold_s=5).load() == pytest.approx(Device().load())


def test_a_batch_shares_the_devices_time_until_the_host_is_slower():
    assert Device().load(2) == pytest.approx(Device().load() / 2)
    assert Device().load(64) == Device().load(128) > 0


def test_a_cpu_is_timed_on_one_thread_and_credited_with_the_others():
    cpu, timed_on, loads, before = Device(), set(), [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            loads.append(load_on_cpu(cpu, lambda: timed_on.add(torch.get_num_threads()) or cpu.now))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert timed_on == {1}
    assert loads == pytest.approx([0.189, 0.124], abs=0.001)


def test_a_loaded_model_has_the_estimate(handler):
    assert isinstance(handler._whisper.talker_load, float)
    assert handler._whisper.talker_load > 0
