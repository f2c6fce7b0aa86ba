import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from streamproc import SetupError
from streamproc_tracking import Tracking, _handler
from streamproc_tracking._detectors import export, onnx_runtime, sizing, timing
from streamproc_tracking._detectors.checkpoint import find
from tests.tracking.driving import opened, step


@pytest.mark.parametrize(
    ("exact", "quantised", "choice", "logged"),
    [
        (0.1, None, (480, False), ""),
        (0.25, 0.12, (480, True), "side=480 and int8=true (0.12 s"),
        (0.43, 0.24, (384, True), "side=480 finds smaller objects"),
        (0.43, 0.42, (288, False), "side=288 and int8=false"),
        (2.0, 2.0, (224, False), "still too slow for a camera"),
    ],
)
def test_precision_goes_first_and_then_size(exact, quantised, choice, logged, caplog):
    assert sizing.choose(480, lambda side, int8: (quantised if int8 else exact) * (side / 480) ** 2) == choice
    assert logged in caplog.text and ("Set tracking.side" in caplog.text) == bool(logged)


def test_a_cache_without_room_for_int8_costs_only_size():
    def seconds_at(side, int8):
        if int8:
            raise SetupError("cannot write")
        return 0.43 * (side / 480) ** 2

    assert sizing.choose(480, seconds_at) == (288, False)


@pytest.mark.parametrize(("wall", "threads", "seconds"), [(0.11, 2, 0.11), (9, 2, 0.115), (9, None, 9)])
def test_a_busy_machine_does_not_make_a_model_look_slow(monkeypatch, wall, threads, seconds):
    clocks = {"perf_counter": itertools.count(0, wall), "process_time": itertools.count(0, 0.2)}
    monkeypatch.setattr(timing, "time", SimpleNamespace(**{k: v.__next__ for k, v in clocks.items()}))
    assert timing.time_call(lambda: None, threads) == pytest.approx(seconds, abs=1e-3)


def test_the_first_timing_holds_for_its_threads_and_processor(tmp_path, monkeypatch):
    def remembered(measure, folder=tmp_path):
        return timing.remembered_seconds(folder / "model.onnx", (90, 160), measure)

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    # Another worker finishes while this one measures.
    assert remembered(lambda: remembered(lambda: 1.0) + 1) == remembered(pytest.fail) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert remembered(lambda: 3.0) == 3
    monkeypatch.setattr(timing, "_processor", lambda: "another")
    assert remembered(lambda: 4.0) == 4
    assert remembered(lambda: 5.0, tmp_path / "unwritable") == 5


@pytest.mark.parametrize(
    ("settings", "is_default", "side"),
    [({}, True, 224), ({}, False, 480), ({"int8": False}, True, 480), ({"side": 320}, True, 320)],
)
def test_only_the_default_model_with_no_settings_is_fitted_and_only_for_live_streams(
    tiny_detr, monkeypatch, settings, is_default, side
):
    model = tiny_detr["model"]
    path = export.exported(find(model), False)
    monkeypatch.setattr(_handler, "DEFAULT_MODEL", model if is_default else "another")
    monkeypatch.setattr(export, "exported", lambda *_: path)
    monkeypatch.setattr(onnx_runtime, "seconds_on_cpu", lambda checkpoint, _: checkpoint.edges[0] / 100)
    monkeypatch.setattr(
        "streamproc_tracking._detectors.checkpoint.find", lambda name, side=None: find(name, side or 480)
    )
    handler = Tracking(model=model, **settings)
    assert handler.expected_load == pytest.approx(2 * side / 100 + 0.3 / timing.cores())
    assert handler.detect.max_size == 1
    session, seen = handler._detector.session, []
    monkeypatch.setattr(
        session, "run", lambda _, inputs: seen.append(inputs["pixels"].shape[1]) or [np.zeros((1, 0, 6))]
    )
    for live in True, False:
        step(handler, opened(handler, live=live), np.zeros((600, 600, 3), np.uint8))
    assert seen == [side, settings.get("side", 480)]
