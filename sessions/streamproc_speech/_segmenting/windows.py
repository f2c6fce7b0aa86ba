"""Cuts a stream into windows of speech, one block at a time, so that chunk sizes cannot affect the cuts."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamproc_speech._audio.pcm import RATE, Floats, Samples
from streamproc_speech._audio.vad import BLOCK

BLOCK_S = BLOCK / RATE
_BLOCK_BYTES = 2 * BLOCK

#: Silero's own recommendation: speech starts at this probability, and lasts until it is 30% lower.
THRESHOLD, _LASTS = 0.5, 0.7
# Blocks kept on either side of speech, for the soft sounds that the detector is late for.
_MARGIN = 10
# Fewer voiced blocks than this are a click, not a word.
_SHORTEST_SPEECH = 4
#: The default silence that ends a window, and the shortest silence that counts as a pause.
PAUSE_S, GAP_S = 0.5, 0.19
PAUSE = re.compile(b"\0{%d,}" % round(GAP_S / BLOCK_S))
#: From this latency on, a stream counts as a file.
LONG_LATENCY_S = 14.0
# A file's full window is cut at the longest pause after this share of it. A pause at its very end counts as
# this many blocks longer, since long windows are the most accurate.
_EARLIEST_PAUSE, _LATE_BONUS = 0.4, 3
# A forced cut falls in this last part of the window.
_SEARCHED = 0.4
# Loudness is averaged over five blocks, since the brief silence inside a "p" or a "t" is no place to cut.
_SMOOTHING = np.array([1, 2, 3, 2, 1]) / 9


@dataclass(slots=True)
class SpeechWindow:
    #: The number of its first block in the stream.
    start: int
    audio: bytes
    #: 1 or 0 for each block.
    voiced: bytes
    #: False when the speaker was still talking at its end.
    paused: bool

    @property
    def samples(self) -> Samples:
        return np.frombuffer(self.audio, "<i2")

    @property
    def voiced_s(self) -> float:
        return self.voiced.count(1) * BLOCK_S

    def part(self, first: int, stop: int) -> "SpeechWindow":
        """Its blocks from `first` up to `stop`, which is in a pause unless it is the end."""
        last = stop >= len(self.voiced)
        audio = self.audio[first * _BLOCK_BYTES : None if last else stop * _BLOCK_BYTES]
        return SpeechWindow(self.start + first, audio, self.voiced[first:stop], self.paused or not last)


class TurnEvent(NamedTuple):
    """The speaker started or stopped, at this block of the stream."""

    started: bool
    block: int


@dataclass(slots=True)
class WindowCutter:
    """Holds the audio that is in no window yet: never more than `latency` seconds."""

    latency: float
    #: The silence that ends a turn, and with it the window.
    pause_s: float = PAUSE_S
    #: 0 takes everything for speech but digital silence.
    threshold: float = THRESHOLD
    start: int = 0
    audio: bytearray = field(default_factory=bytearray)
    voiced: bytearray = field(default_factory=bytearray)
    speaking: bool = False
    #: The block after the latest speech, or None between turns.
    spoken_until: int | None = None
    #: The changes that `take_turns` has not handed out.
    turns: list[TurnEvent] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.voiced)

    def push(self, audio: bytes, probabilities: Floats) -> list[SpeechWindow]:
        """Take whole blocks, each with its probability of speech, and return the windows they complete."""
        windows = []
        for index, probability in enumerate(probabilities.tolist()):
            block = audio[index * _BLOCK_BYTES : (index + 1) * _BLOCK_BYTES]
            needed = self.threshold * (_LASTS if self.speaking else 1)
            self.speaking = probability >= needed if needed else any(block)
            self.audio += block
            self.voiced.append(self.speaking)
            self._follow_turn()
            held, last_voiced = len(self.voiced), self.voiced.rfind(1)
            silent = held - 1 - last_voiced
            if last_voiced < 0:
                self._drop(max(0, held - _MARGIN))
            elif silent * BLOCK_S >= self._pause_needed_s(held):
                windows.append(self._cut(last_voiced + 1 + min(_MARGIN, silent // 2), paused=True))
            elif held * BLOCK_S >= self.latency:
                pause = self._longest_pause() if self.latency >= LONG_LATENCY_S else None
                at = pause or self._quietest()
                windows.append(self._cut(at, paused=bool(pause) or at > last_voiced))
        return [window for window in windows if _has_speech(window.voiced)]

    def uneventful_s(self) -> float:
        """Less audio than this, whatever is in it, ends no window, and neither starts nor ends a turn."""
        held = len(self.voiced)
        if self.spoken_until is None:
            turn_s = (_SHORTEST_SPEECH - (held - 1 - self.voiced.rfind(0))) * BLOCK_S
        else:
            turn_s = min(PAUSE_S, self.pause_s - (self.end - self.spoken_until) * BLOCK_S)
        last_voiced = self.voiced.rfind(1)
        silent_s = (held - 1 - last_voiced) * BLOCK_S if last_voiced >= 0 else 0.0
        # The pause that is needed shrinks as the window fills, so it is taken at the end of that time.
        pause_s = self._pause_needed_s(held + int(turn_s / BLOCK_S) + 1) - silent_s
        return min(turn_s, pause_s, self.latency - held * BLOCK_S)

    def peek(self, tail: bytes) -> SpeechWindow | None:
        """The unfinished window, if it has speech. `tail` is the audio that is short of a block."""
        if not _has_speech(self.voiced):
            return None
        return SpeechWindow(self.start, bytes(self.audio) + tail, bytes(self.voiced), paused=True)

    def flush(self, tail: bytes) -> list[SpeechWindow]:
        self._end_turn()
        window = self.peek(tail)
        if window is None:
            return []
        self._drop(len(self.voiced))
        return [window]

    def take_turns(self) -> list[TurnEvent]:
        turns, self.turns = self.turns, []
        return turns

    def _follow_turn(self) -> None:
        if self.spoken_until is None:
            if _has_speech(self.voiced[-_SHORTEST_SPEECH:]):
                self.turns.append(TurnEvent(True, self.end - _SHORTEST_SPEECH))
                self.spoken_until = self.end
        elif self.speaking:
            self.spoken_until = self.end
        elif (self.end - self.spoken_until) * BLOCK_S >= self.pause_s:
            self._end_turn()

    def _end_turn(self) -> None:
        if self.spoken_until is not None:
            self.turns.append(TurnEvent(False, self.spoken_until))
            self.spoken_until = None

    def _pause_needed_s(self, held: int) -> float:
        """Past half the latency, ever shorter pauses end a live window. A file's waits for the best one."""
        patient = min(self.pause_s, self.latency)
        if self.latency >= LONG_LATENCY_S:
            return patient
        fullness = held * BLOCK_S / self.latency
        return max(GAP_S, min(patient, patient * (0.85 - fullness) / 0.35))

    def _longest_pause(self) -> int | None:
        """Where to cut a file's window. The longer a pause, the likelier it is to end a sentence."""
        held = len(self.voiced)
        spans = [each.span() for each in PAUSE.finditer(bytes(self.voiced))]
        pauses = [(first, stop) for first, stop in spans if first and stop > _EARLIEST_PAUSE * held]
        if not pauses:
            return None
        first, stop = max(pauses, key=lambda pause: pause[1] - pause[0] + _LATE_BONUS * pause[0] / held)
        return first + min(_MARGIN, (stop - first) // 2)

    def _quietest(self) -> int:
        """The block boundary in the window's last part where a cut is least likely to split a word."""
        blocks = np.frombuffer(bytes(self.audio), "<i2").reshape(-1, BLOCK).astype(np.float64)
        # Differences between samples stress high pitches, so that a soft "s" counts for more than a hum.
        loudness = np.log10(np.square(np.diff(blocks)).mean(axis=1) + np.square(blocks).mean(axis=1) / 10 + 1)
        cost = np.convolve(loudness + np.frombuffer(bytes(self.voiced), np.uint8), _SMOOTHING, "same")
        first = int(len(cost) * (1 - _SEARCHED))
        at = first + int(cost[first : -len(_SMOOTHING)].argmin())
        return at + int(loudness[at + 1] < loudness[at - 1])

    def _cut(self, blocks: int, paused: bool) -> SpeechWindow:
        audio, voiced = bytes(self.audio[: blocks * _BLOCK_BYTES]), bytes(self.voiced[:blocks])
        window = SpeechWindow(self.start, audio, voiced, paused)
        self._drop(blocks)
        return window

    def _drop(self, blocks: int) -> None:
        del self.audio[: blocks * _BLOCK_BYTES]
        del self.voiced[:blocks]
        self.start += blocks


def default_pause_s(latency: float) -> float:
    """A stream with a long latency needs a longer pause, or its windows would never grow long."""
    return max(PAUSE_S, latency / 14)


def _has_speech(voiced: bytes | bytearray) -> bool:
    return b"\1" * _SHORTEST_SPEECH in voiced
