"""A call in which each voice leaks into the other channel."""

import msgspec
import numpy as np
import pytest

from streamproc_speech._audio.crosstalk import CrosstalkGate
from tests.speech.clips import RATE, SENTENCES, chunks, pcm, said, sentence, transcribe

_TAIL = np.random.default_rng(0).normal(size=3000) * np.exp(-np.arange(3000) / 700)
PATHS = {
    "wire": [0.1],
    "inverted wire": [-0.3],
    "line echo": [0] * 2400 + [0.1],
    "room": np.concatenate([[0] * 50, [0.07], 0.07 * _TAIL / np.linalg.norm(_TAIL)]),
}


def call(second_at_s=3.6, gain=1.0):
    voices = np.random.default_rng(0).normal(0, 5, (2, 512 * 220))
    voices[0, : len(sentence(0))] += sentence(0) / 2
    voices[1, int(second_at_s * RATE) :][: len(sentence(1))] += sentence(1) / 2 * gain
    return voices.astype("<i2")


def leaky(voices, path):
    return (voices + [np.convolve(other, path)[: len(other)] for other in voices[::-1]]).astype("<i2")


def energy(samples):
    return np.square(samples, dtype=float).sum()


@pytest.mark.parametrize("path", PATHS)
def test_crosstalk_is_removed_and_the_voices_stay(path):
    voices = call()
    cleaned = CrosstalkGate().apply(mixed := leaky(voices, PATHS[path]))
    change = int(3.6 * RATE)
    for channel, own, other in (
        (0, slice(change), slice(change, None)),
        (1, slice(change, None), slice(change)),
    ):
        assert energy(cleaned[channel, other]) < 0.1 * energy(mixed[channel, other])
        assert energy(cleaned[channel, own]) > 0.8 * energy(voices[channel, own])


@pytest.mark.parametrize("gain", [1, 0.1])
@pytest.mark.parametrize("second_at_s", [0.5, 3.6])
def test_a_clean_call_is_untouched_even_if_one_side_is_faint_and_both_talk(second_at_s, gain):
    voices = call(second_at_s, gain)
    assert np.array_equal(CrosstalkGate().apply(voices), voices)


def test_crosstalk_that_ends_is_no_longer_subtracted():
    gate, voices = CrosstalkGate(), call()
    gate.apply(leaky(voices, PATHS["wire"]))
    assert len(gate.paths) == 2
    gate.apply(voices)
    assert np.array_equal(gate.apply(call(1)), call(1))


def test_the_samples_are_the_same_in_any_chunks_and_after_a_restore():
    mixed, gate, parts = leaky(call(2), PATHS["room"]), CrosstalkGate(), []
    for part in np.hsplit(mixed, [512, 512 * 4, 512 * 77, 512 * 130]):
        parts.append(gate.apply(part))
        gate = msgspec.msgpack.decode(msgspec.msgpack.encode(gate), type=CrosstalkGate)
    assert np.array_equal(np.hstack(parts), CrosstalkGate().apply(mixed))


@pytest.mark.parametrize(("second_at_s", "gain", "latency"), [(3.6, 1, 6), (1, 0.3, 28)])
def test_a_turn_is_written_on_its_own_channel_and_both_are_kept_when_both_speak(
    client, second_at_s, gain, latency
):
    frames = chunks(pcm(leaky(call(second_at_s, gain), PATHS["wire"]).T.ravel()), 50001)
    segments = transcribe(client, frames, channels=2, split_channels=True, latency=latency)
    left, right = (said(each for each in segments if each["channel"] == channel) for channel in (0, 1))
    assert (left.removeprefix("the "), right) == (SENTENCES[0].removeprefix("the "), SENTENCES[1])
