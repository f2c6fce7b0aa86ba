"""Greedy decoding of one window: which step to run next, and what its predictions mean. No tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamproc_speech import _decoder
from streamproc_speech._cutter import Window
from streamproc_speech._decoder import NO_BAN, Predictions, Step
from streamproc_speech._encoder import SAMPLES_PER_POSITION
from streamproc_speech._pcm import RATE, Floats
from streamproc_speech._segments import Word, timed_words
from streamproc_speech._vocabulary import Vocabulary

# Fast speech in a script that costs several tokens a letter stays under this.
_TOKENS_PER_SECOND, _TOKENS_ANYWAY = 30, 16
# A loop is a phrase said this often in a row, over this many tokens. People do say "no, no, no, no".
_LOOP_REPEATS, _LOOP_TOKENS = 4, 24
_LONGEST_PHRASE = 48
_MOST_LOOPS = 3
# After a draft has failed once, only a little more of it is worth checking at a time.
_LATER_GUESS = 8
_STOPS = " .,?!\u3002\uff0c\uff1f\uff01"


@dataclass(slots=True)
class Lead:
    """Speech that is already final, heard again before a window with its text given, for context alone."""

    audio: bytes = b""
    text: str = ""


@dataclass(slots=True)
class Request:
    window: Window
    #: None detects it.
    language: str | None
    task: str
    prompt: str
    lead: Lead
    #: A guess at the window's text, which only saves steps.
    draft: str


class Search:
    def __init__(self, vocabulary: Vocabulary, capacity: int, request: Request) -> None:
        self.request = request
        self.samples = np.frombuffer(request.lead.audio + request.window.audio, "<i2")
        self.language = request.language
        self.language_probability = 1.0
        self.tokens: list[int] = []
        #: Where in the window the decoder looked for each token, and then for the end.
        self.attention: list[Floats] = []
        self.loops = 0
        self.done = False
        self._vocabulary = vocabulary
        prompt = vocabulary.encode(request.prompt)
        self._prompt = [vocabulary.previous, *prompt] if prompt else []
        # The lead's last stop may only be there because its audio ended.
        self._lead = vocabulary.encode(request.lead.text.rstrip(_STOPS))
        self._draft = vocabulary.encode(request.draft)
        self._scores: list[float] = []
        self._no_speech = 0.0
        self._bans = {} if self._lead else {0: vocabulary.end}
        first = len(request.lead.audio) // 2 // SAMPLES_PER_POSITION
        self._positions = slice(first, len(self.samples) // SAMPLES_PER_POSITION)
        self._text_at = len(self._prompt) + len(vocabulary.opening("en", request.task)) + len(self._lead)
        most = _TOKENS_ANYWAY + _TOKENS_PER_SECOND * len(request.window.samples) // RATE
        self._limit = min(most, capacity - self._text_at)
        self._guess: list[int] = []

    @property
    def is_speech(self) -> bool:
        """Whisper's own test, with a second one for the word or two that it is sure of hearing in noise."""
        unsure = sum(self._scores) < -len(self._scores)
        return not (self._no_speech > 0.6 and unsure) and not (
            self._no_speech > 0.9 and len(self.tokens) <= 4
        )

    def next_step(self, row: int) -> Step:
        if self.language is None:
            return Step(row, 0, [self._vocabulary.start], [NO_BAN])
        count = len(self.tokens)
        self._guess = self._guessed()[: self._limit - count - 1]
        bans = [self._bans.get(count + ahead, NO_BAN) for ahead in range(len(self._guess) + 1)]
        if self.tokens:
            return Step(row, self._text_at + count - 1, [self.tokens[-1], *self._guess], bans)
        opening = self._vocabulary.opening(self.language, self.request.task)
        if not self._lead:
            # The opening's first prediction tells whether there is speech, which a lead would mask.
            bans = [NO_BAN] * (len(opening) - 1) + bans
        return Step(row, 0, self._prompt + opening + self._lead + self._guess, bans)

    def apply(self, predictions: Predictions) -> None:
        if self.language is None:
            self.language = self._vocabulary.language(int(predictions[0, _decoder.LANGUAGE]))
            self.language_probability = float(predictions[0, _decoder.LANGUAGE_PROBABILITY])
            return
        if not self.tokens and not self._lead:
            self._no_speech = float(predictions[0, _decoder.NO_SPEECH])
        # Each prediction counts only if the guess before it was right, so the text is that of no guess.
        for line, guess in zip(predictions[-len(self._guess) - 1 :], [*self._guess, None], strict=True):
            token = int(line[_decoder.TOKEN])
            self._scores.append(float(line[_decoder.LOG_PROBABILITY]))
            self.attention.append(line[_decoder.ATTENTION][self._positions].copy())
            if token == self._vocabulary.end or len(self.tokens) + 1 >= self._limit:
                self.done = True
                return
            self.tokens.append(token)
            if self._left_loop() or token != guess:
                return

    def words(self) -> list[Word]:
        assert self.language is not None
        if not self.is_speech:
            return []
        written_in = "en" if self.request.task == "translate" else self.language
        words = self._vocabulary.words(self.tokens, written_in, continues=bool(self._lead))
        if words and not self.request.window.paused:
            # Whisper ends the sentence wherever the audio ends.
            words[-1] = (words[-1][0].rstrip(".\u3002"), words[-1][1])
        return timed_words(self.request.window, words, self.attention)

    def _guessed(self) -> list[int]:
        count = len(self.tokens)
        if not count:
            # After a lead comes a stop or a change of case that no draft has.
            return [] if self._lead else self._draft
        for index in range(max(0, count - 4), min(count + 4, len(self._draft))):
            if self._draft[index] == self.tokens[-1]:
                return self._draft[index + 1 : index + 1 + _LATER_GUESS]
        return []

    def _left_loop(self) -> bool:
        """Go back to a loop's start and forbid the turn into it, so the words after it are still found."""
        found = find_loop(self.tokens)
        if found is None:
            return False
        first, period = found
        keep = first + period
        self.loops += 1
        self.done = self.loops >= _MOST_LOOPS
        self._bans = {index: ban for index, ban in self._bans.items() if index < keep} | {
            keep: self.tokens[keep]
        }
        del self.tokens[keep:], self._scores[keep:], self.attention[keep + self.done :]
        return True


def find_loop(tokens: Sequence[int]) -> tuple[int, int] | None:
    """If the tokens end in a loop, return where its first phrase starts and the phrase's length."""
    for period in range(1, min(_LONGEST_PHRASE, len(tokens) // _LOOP_REPEATS) + 1):
        first = len(tokens) - max(_LOOP_TOKENS, period * _LOOP_REPEATS)
        if (
            first >= 0
            and tokens[-1] == tokens[-1 - period]
            and tokens[first:-period] == tokens[first + period :]
        ):
            return first, period
    return None
