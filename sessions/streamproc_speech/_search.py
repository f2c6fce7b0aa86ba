"""Greedy decoding of one window: which step to run next, and what its predictions mean. No tensors."""

from collections.abc import Sequence

from streamproc_speech import _decoder
from streamproc_speech._cutter import Window
from streamproc_speech._decoder import NO_BAN, Predictions, Step
from streamproc_speech._encoder import SAMPLES_PER_POSITION
from streamproc_speech._pcm import RATE, Floats
from streamproc_speech._vocabulary import Vocabulary

# Fast speech in a script that costs several tokens a letter stays under this.
_TOKENS_PER_SECOND, _TOKENS_ANYWAY = 30, 16
# A loop is a phrase said this often in a row, over this many tokens. People do say "no, no, no, no".
_LOOP_REPEATS, _LOOP_TOKENS = 4, 24
_LONGEST_PHRASE = 48
_MOST_LOOPS = 3
# After a draft has failed once, only a little more of it is worth checking at a time.
_LATER_GUESS = 6


class Search:
    def __init__(
        self,
        vocabulary: Vocabulary,
        capacity: int,
        window: Window,
        language: str | None,
        task: str,
        context: Sequence[int],
        draft: Sequence[int],
    ) -> None:
        """`context` is text from before the window. `draft` is a guess at its own, which only saves steps."""
        self.window = window
        self.language = language
        self.language_probability = 1.0
        self.tokens: list[int] = []
        #: Where in the audio the decoder looked for each token, and then for the end.
        self.attention: list[Floats] = []
        self.loops = 0
        self.done = False
        self._vocabulary = vocabulary
        self._task = task
        self._context = [vocabulary.previous, *context] if context else []
        self._draft = list(draft)
        self._scores: list[float] = []
        self._no_speech = 0.0
        self._bans = {0: vocabulary.end}
        self._positions = len(window.samples) // SAMPLES_PER_POSITION
        room = capacity - len(self._context) - len(vocabulary.opening("en", task))
        self._limit = min(room, _TOKENS_ANYWAY + _TOKENS_PER_SECOND * len(window.samples) // RATE)
        self._text_at: int | None = None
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
        if self._text_at is not None:
            return Step(row, self._text_at + count - 1, [self.tokens[-1], *self._guess], bans)
        opening = self._vocabulary.opening(self.language, self._task)
        return Step(row, 0, self._context + opening + self._guess, [NO_BAN] * (len(opening) - 1) + bans)

    def apply(self, predictions: Predictions) -> None:
        if self.language is None:
            self.language = self._vocabulary.language(int(predictions[0, _decoder.LANGUAGE]))
            self.language_probability = float(predictions[0, _decoder.LANGUAGE_PROBABILITY])
            return
        if self._text_at is None:
            self._no_speech = float(predictions[0, _decoder.NO_SPEECH])
            self._text_at = len(self._context) + len(predictions) - len(self._guess)
        # Each prediction counts only if the guess before it was right, so the text is that of no guess.
        for line, guess in zip(predictions[-len(self._guess) - 1 :], [*self._guess, None], strict=True):
            token = int(line[_decoder.TOKEN])
            self._scores.append(float(line[_decoder.LOG_PROBABILITY]))
            self.attention.append(line[_decoder.ATTENTION][: self._positions].copy())
            if token == self._vocabulary.end or len(self.tokens) + 1 >= self._limit:
                self.done = True
                return
            self.tokens.append(token)
            if self._left_loop() or token != guess:
                return

    def _guessed(self) -> list[int]:
        if not self.tokens:
            return self._draft
        count = len(self.tokens)
        for index in range(max(0, count - 4), min(count + 4, len(self._draft))):
            if self._draft[index] == self.tokens[-1]:
                return self._draft[index + 1 : index + 1 + _LATER_GUESS]
        return []

    def _left_loop(self) -> bool:
        """Go back to where a loop began and forbid the turn into it, so the words after it are still found."""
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
