"""Resampling, encodings and voice activity."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc_speech._audio.intake import AudioIntake
from streamproc_speech._audio.vad import BLOCK, CONTEXT, MEMORY_SHAPE, SileroVad, VadInput, model_folder
from tests.speech import clips


def tone(hertz, rate):
    return 10000 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)


def convert(rate, channels, encoding, *frames):
    intake = AudioIntake(encoding, rate, channels, split=False)
    return np.concatenate([part for frame in frames for part in clips.decode(intake, frame)])


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000, 96000])
def test_resampling_keeps_a_tone_in_time_and_lets_nothing_fold_down(rate):
    out = convert(rate, 1, "s16le", clips.pcm(tone(1000, rate)))
    assert 7950 < len(out) <= 8000
    np.testing.assert_allclose(out[100:], tone(1000, 16000)[100 : len(out)], atol=20)
    if rate > 20000:
        assert np.abs(convert(rate, 1, "s16le", clips.pcm(tone(9500, rate)))[100:]).max() < 30


@settings(max_examples=40, deadline=None)
@given(
    st.sampled_from([8000, 16000, 44100, 48000]),
    st.integers(1, 3),
    st.sampled_from(["s16le", "f32le", "mulaw", "alaw"]),
    st.lists(st.integers(0, 8000), max_size=12),
)
def test_conversion_is_exactly_the_same_at_any_chunk_borders(rate, channels, encoding, cuts):
    data = np.random.default_rng(0).uniform(-1, 1, 2000).astype("<f4").tobytes()
    parts = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(data)])]
    assert np.array_equal(convert(rate, channels, encoding, *parts), convert(rate, channels, encoding, data))


@pytest.mark.parametrize("law", ["mulaw", "alaw"])
def test_telephone_encodings_undo_ffmpegs_encoder(law):
    wave = np.linspace(-32000, 32000, 5001).astype("<i2")
    np.testing.assert_allclose(convert(16000, 1, law, clips.companded(wave, law)), wave, 0.04, 16)


def test_batched_voice_activity_matches_sileros_own_graph():
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    theirs = onnxruntime.InferenceSession(model_folder() / "silero_vad_16k_sequence.onnx")
    streams = [
        clips.samples()[first:][: CONTEXT + BLOCK * n] for first, n in ((0, 30), (40000, 90), (9000, 2))
    ]
    vad, blank = SileroVad(), np.zeros(MEMORY_SHAPE, np.float32)
    firsts = vad([VadInput(stream[: CONTEXT + BLOCK], blank) for stream in streams])
    rests = vad(
        [VadInput(stream[BLOCK:], first.memory) for stream, first in zip(streams, firsts, strict=True)]
    )
    for stream, first, rest in zip(streams, firsts, rests, strict=True):
        blocks = np.lib.stride_tricks.sliding_window_view(stream / np.float32(32768), CONTEXT + BLOCK)[
            ::BLOCK
        ]
        wanted = theirs.run(None, {"input": blocks.copy(), "h": blank[:1, :1], "c": blank[1:, :1]})[0]
        np.testing.assert_allclose([*first.probabilities[:, 0], *rest.probabilities[:, 0]], wanted, atol=1e-4)
