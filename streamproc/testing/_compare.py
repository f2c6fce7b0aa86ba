"""Finds where two results differ by more than rounding."""

from typing import Any

import numpy as np


def difference(expected: Any, got: Any, tolerance: float, where: str = "result") -> str | None:
    if isinstance(expected, dict) and isinstance(got, dict) and expected.keys() == got.keys():
        parts = [(expected[key], got[key], f"{where}[{key!r}]") for key in expected]
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        parts = [(*pair, f"{where}[{index}]") for index, pair in enumerate(zip(expected, got, strict=True))]
    elif _same(expected, got, tolerance):
        return None
    else:
        return f"{where} is {brief(got)}, not {brief(expected)}"
    return next(filter(None, (difference(left, right, tolerance, name) for left, right, name in parts)), None)


def _same(expected: Any, got: Any, tolerance: float) -> bool:
    if type(expected) is not type(got):
        return False
    if not isinstance(expected, float | np.ndarray):
        return not isinstance(expected, dict | list) and bool(expected == got)
    left, right = np.asarray(expected), np.asarray(got)
    if left.shape != right.shape or left.dtype.kind not in "fc":
        return np.array_equal(left, right)
    return np.allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=True)


def brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 120 else f"{text[:117]}..."
