"""Removes the other channels' voices from each channel of a call.

Loudness alone cannot tell crosstalk from a quiet talker. So a channel is left untouched until it is shown to
hold a weaker copy of another, by a sharp peak in their cross-correlation (GCC-PHAT). That peak gives the
copy's delay and gain, and so its spectrum in each block. A block that has no more than that is muted. From
the others the copy is subtracted, if it is exact: a wire's is, and a room's is not.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from streamproc_speech._audio.pcm import Floats, Samples
from streamproc_speech._audio.vad import BLOCK

# In samples: the stretch that is compared, and the longest echo.
_COMPARED, _LONGEST_DELAY = 2048, 5632
_HISTORY = 8192
# Channels are compared at every so many blocks: often until crosstalk is found, and then to follow it.
_SEARCH_EVERY, _FOLLOW_EVERY = 2, 8
# The peak that shows a copy, in standard deviations, and how well the waveforms must correlate at its delay.
_SIGNIFICANT, _LEAST_CORRELATION = 10.0, 0.4
# Any two clicks are alike, so the copy's energy must be spread over about this many samples.
_FEWEST_SAMPLES = 40
# From this correlation on, a copy counts as exact.
_EXACT = 0.98
# A copy has at most this share of its source's energy.
_STRONGEST = 0.25
# Crosstalk has ended when the target has less than this share of the energy that it should give.
_ENDED = 0.02
# A room's echo keeps this share of its energy from one block to the next.
_REVERBERATION = 0.5 ** np.arange(4)[::-1, None]
# Energy is the channel's own at frequencies where there is this many times more than crosstalk explains.
_EXCESS = 8.0
# A channel stays open while its own energy is this share of the crosstalk's. It fades by the second number
# in each block, which bridges the soft sounds inside a word.
_OPEN, _FADE = 0.25, 0.4
_BLOCK_TAPER, _TAPER = np.hanning(BLOCK), np.hanning(_COMPARED)


@dataclass(slots=True)
class CrosstalkPath:
    source: int
    target: int
    delay: int
    #: The copy's energy over the source's.
    gain: float
    #: The factor that makes the copy from the source, or 0 unless it is exact.
    factor: float


@dataclass(slots=True)
class CrosstalkGate:
    """It works block by block, so chunk sizes cannot affect it."""

    #: The latest samples of each channel, as they came.
    history: bytes = b""
    blocks: int = 0
    paths: list[CrosstalkPath] = field(default_factory=list)
    #: Each channel's recent energy that was no crosstalk.
    own: list[float] = field(default_factory=list)

    def apply(self, fresh: Samples) -> Samples:
        """[channels, samples] in whole blocks, without their crosstalk."""
        self.own = self.own or [0.0] * len(fresh)
        before = np.frombuffer(self.history or bytes(2 * _HISTORY * len(fresh)), "<i2")
        samples = np.hstack([before.reshape(len(fresh), -1), fresh])
        sound, cleaned = samples.astype(np.float32), fresh.astype(np.float32)
        for first in range(0, fresh.shape[1], BLOCK):
            recent = sound[:, first + BLOCK : first + BLOCK + _HISTORY]
            self._find_paths(recent)
            block = cleaned[:, first : first + BLOCK]
            for path in self.paths:
                block[path.target] -= path.factor * recent[path.source, : _HISTORY - path.delay][-BLOCK:]
            for target in {path.target for path in self.paths}:
                if not self._has_own_sound(target, recent):
                    block[target] = 0
            self.blocks += 1
        self.history = samples[:, -_HISTORY:].tobytes()
        return np.rint(cleaned).clip(-32768, 32767).astype("<i2")

    def _find_paths(self, recent: Floats) -> None:
        if self.blocks % _SEARCH_EVERY:
            return
        source = int(np.square(recent).sum(axis=1).argmax())
        self.paths = [path for path in self.paths if path.source != source or not _has_ended(path, recent)]
        by_target = {path.target: path for path in self.paths if path.source == source}
        for target in set(range(len(recent))) - {source}:
            known = by_target.get(target)
            found = None if known and self.blocks % _FOLLOW_EVERY else _measure(recent, source, target)
            if found and known:
                known.factor = found.factor or (known.factor if found.delay == known.delay else 0.0)
                # The target's own voice can only make the gain look higher, so it rises slowly.
                known.delay, known.gain = found.delay, min((known.gain + found.gain) / 2, 1.2 * known.gain)
            elif found:
                self.paths.append(found)

    def _has_own_sound(self, target: int, recent: Floats) -> bool:
        crosstalk = np.zeros(BLOCK // 2 + 1)
        for path in (path for path in self.paths if path.target == target):
            blocks = recent[path.source, : _HISTORY - path.delay][-BLOCK * len(_REVERBERATION) :]
            crosstalk += path.gain * (_power(blocks.reshape(-1, BLOCK)) * _REVERBERATION).max(axis=0)
        heard = _power(recent[target, -BLOCK:])
        self.own[target] = max(float(heard[heard > _EXCESS * crosstalk].sum()), _FADE * self.own[target])
        return bool(self.own[target] >= _OPEN * crosstalk.sum())


def _has_ended(path: CrosstalkPath, recent: Floats) -> bool:
    """Whether the target is far quieter than the copy alone would make it, as after a change to a headset."""
    heard, original = (
        recent[path.target, -_COMPARED:],
        recent[path.source, : _HISTORY - path.delay][-_COMPARED:],
    )
    # A very weak copy may round to silence.
    return bool(heard @ heard + _COMPARED < _ENDED * path.gain * (original @ original))


def _measure(recent: Floats, source: int, target: int) -> CrosstalkPath | None:
    """The path by which the target's latest samples repeat the source, if they do."""
    latest = recent[target, -_COMPARED:] * _TAPER
    if not 0 < (energy := latest @ latest) < _STRONGEST * (recent[source] @ recent[source]):
        return None
    if energy**2 < _FEWEST_SAMPLES * np.sum(latest**4):
        return None
    cross = np.fft.rfft(latest, _HISTORY).conj() * np.fft.rfft(recent[source])
    whitened = np.abs(np.fft.irfft(cross / (np.abs(cross) + 1e-9)))
    by_delay = whitened[_HISTORY - _COMPARED :: -1][:_LONGEST_DELAY]
    delay = int(by_delay.argmax())
    original = recent[source, : _HISTORY - delay][-_COMPARED:] * _TAPER
    if by_delay[delay] < _SIGNIFICANT * np.sqrt(np.square(whitened).mean()):
        return None
    gain, factor = (float(each / (original @ original + 1)) for each in (energy, latest @ original))
    correlation = abs(factor) / math.sqrt(gain)
    if correlation < _LEAST_CORRELATION or gain > _STRONGEST:
        return None
    return CrosstalkPath(source, target, delay, gain, factor if correlation > _EXACT else 0.0)


def _power(blocks: Floats) -> Floats:
    power: Floats = np.square(np.abs(np.fft.rfft(blocks * _BLOCK_TAPER)))
    return power
