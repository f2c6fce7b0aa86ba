import numpy as np
import pytest

from streamproc_tracking._detectors.detector import FunctionDetector


def detect(*rows):
    return FunctionDetector(lambda images: [rows]).detect([(np.zeros((64, 64, 3), np.uint8), False)], 0.1)[0]


def test_boxes_from_0_to_1_are_refused_even_beside_a_row_that_is_not_finite():
    with pytest.raises(ValueError, match="from 0 to 1"):
        detect([0.1, 0.1, 0.5, 0.5, 0.9, 0], [np.nan] * 6)


def test_faint_padding_rows_are_not_taken_for_boxes_from_0_to_1():
    assert detect([0, 0, 0.5, 0.5, 0.01, 0]).shape == (0, 6)
