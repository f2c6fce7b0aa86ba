"""Word times from attention, and the speech that they leave over."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc_speech._segmenting.alignment import TimedWord, uncovered, word_times
from streamproc_speech._segmenting.windows import BLOCK_S, SpeechWindow


def window(*spans, seconds=8):
    middles = (np.arange(round(seconds / BLOCK_S)) + 0.5) * BLOCK_S
    voiced = np.any([(start < middles) & (middles < end) for start, end in spans], axis=0)
    return SpeechWindow(0, bytes(1024 * len(middles)), voiced.tobytes(), paused=True)


def attention(*peaks, seconds=8):
    return np.exp(-np.square((np.arange(50 * seconds) / 50 - np.array(peaks)[:, None]) / 0.1))


def times(window, attention, text="word"):
    return word_times(window, [(text, 1)] * len(attention), attention)


def left_over(window, spans):
    parts = uncovered(window, [TimedWord("word", *span) for span in spans])
    return [(part.start * BLOCK_S, (part.start + len(part.voiced)) * BLOCK_S) for part in parts]


@pytest.mark.parametrize(
    ("peaks", "missed"),
    [((0.2, 0.6, 1.0), (1.4, 8)), ((7.0, 7.4, 7.8), (0, 6.7)), ((0.2, 0.6, 7.4, 7.8), (1.0, 7.1))],
)
def test_words_are_not_stretched_over_speech_that_they_do_not_attend_to(peaks, missed):
    spans = times(speech := window((0, 8)), attention(*peaks))
    assert [sum(span) / 2 for span in spans] == pytest.approx(peaks, abs=0.2)
    assert left_over(speech, spans) == [pytest.approx(missed, abs=0.1)]


def test_a_word_stays_on_its_side_of_a_pause_though_it_glances_over_and_at_silence():
    looks = attention(0.2, 0.7, 3.2)
    looks[1] += 0.4 * attention(3.05)[0]
    looks[:, 100] = 5
    spans = times(speech := window((0, 1), (3, 3.5)), looks)
    assert np.ravel(spans) == pytest.approx([0, 0.55, 0.55, 1, 3, 3.5], abs=0.06)
    assert left_over(speech, spans) == []


@pytest.mark.parametrize(
    ("text", "glance", "start"), [("Then", 0.9, 3), ("Then", 0.2, 1.5), ("Yes.", 0.9, 1.5)]
)
def test_a_phrases_first_word_is_not_timed_on_a_skipped_reply_before_it(text, glance, start):
    looks = attention(0.5, 1.7, 3.4)
    looks[1] += glance * attention(3.1)[0]
    speech = window((0, 0.8), (1.5, 2), (3, 3.6))
    spans = word_times(speech, [("Well.", 1), (text, 1), ("go", 1)], looks)
    assert spans[1][0] == pytest.approx(start, abs=0.05)
    assert len(left_over(speech, spans)) == (start == 3)


@pytest.mark.parametrize(("text", "missed"), [("$1,984", 0), ("example.org", 0), ("example", 2)])
def test_a_number_or_an_address_takes_long_to_say(text, missed):
    spans = times(speech := window((0, 3)), attention(1.5), text)
    assert len(left_over(speech, spans)) == missed


@pytest.mark.parametrize(("text", "span"), [("415-555-2671", (0, 5)), ("unbelievable", (3, 5))])
def test_only_a_long_number_may_span_a_pause(text, span):
    (got,) = word_times(window((0, 2), (3, 5)), [(text, 4)], attention(1.8, 3.1, 3.8, 4.6))
    assert got == pytest.approx(span, abs=0.05)


def test_a_word_whose_first_token_attends_to_skipped_speech_does_not_cover_it():
    spans = word_times(speech := window((0, 3.6)), [("That's", 2), ("fine.", 1)], attention(0.2, 3, 3.4))
    assert spans[0] == pytest.approx((2.7, 3.25), abs=0.1)
    assert left_over(speech, spans) == [pytest.approx((0, 2.7), abs=0.1)]


def test_a_short_sound_is_left_over_only_if_pauses_set_it_apart():
    assert left_over(window((0, 1.7)), [(0, 0.6), (1.1, 1.7)]) == []
    assert left_over(window((0, 0.6), (1, 1.4), (2, 3)), [(0, 0.6), (2, 3)]) == [
        pytest.approx((0.6, 2), abs=0.04)
    ]


def test_a_window_without_words_is_left_over_in_phrases_or_not_at_all():
    assert left_over(window((0, 3), (4, 8)), []) == [
        pytest.approx(span, abs=0.04) for span in [(0, 3.5), (3.5, 8)]
    ]
    assert left_over(window((0, 8)), []) == []


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 999), st.integers(1, 120), st.sampled_from([0, 1, 30]))
def test_whatever_the_attention_words_are_in_order_and_none_spans_a_pause(seed, count, sharpness):
    looks = np.random.default_rng(seed).random((count, 100), np.float32) ** sharpness
    spans = times(window((0.1, 0.7), (1.2, 1.9), seconds=2), looks)
    assert all(0 <= start < end <= 2.02 and not (start < 0.65 and end > 1.25) for start, end in spans)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
