"""Beam search for one window: which step to run next, and what its predictions mean. No tensors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from streamproc_speech._audio.pcm import RATE
from streamproc_speech._segmenting.alignment import TimedWord, word_times
from streamproc_speech._segmenting.segments import Transcript
from streamproc_speech._segmenting.windows import SpeechWindow
from streamproc_speech._whisper import step
from streamproc_speech._whisper.probe import LanguageProbe
from streamproc_speech._whisper.step import SAMPLES_PER_POSITION, DecoderStep, Predictions
from streamproc_speech._whisper.token_tree import Tokens, TokenTree
from streamproc_speech._whisper.vocabulary import Vocabulary

# The limit on a window's tokens. Even fast speech in a script with several tokens a letter stays under it.
_TOKENS_PER_SECOND, _TOKENS_ANYWAY = 30, 16
# A text that is this far behind the best, in log probability, is not worth a beam.
_HOPELESS = 2.0
# Texts that end in this many equal tokens tend to continue alike, so only the better one keeps its beam.
_REJOINED = 2
# Whisper's own thresholds, on its probability that there is no speech and on a text's mean log probability.
_NOISE, _DOUBTFUL = 0.6, -1.0
# A loop is a phrase said this often in a row, over this many tokens. People do say "no, no, no, no".
_LOOP_REPEATS, _LOOP_TOKENS = 4, 24
_LONGEST_PHRASE = 48
_MOST_LOOPS = 3
# Once the text differs from its draft, only this many of the draft's tokens are worth checking at a time.
_LATER_GUESS = 6
# Cache slots set aside for draft tokens, so that a wrong draft never narrows the beam.
_GUESS_SLOTS = 120


@dataclass(slots=True)
class LeftContext:
    """Speech that is already final. It is heard again before a window, with its text given."""

    audio: bytes = b""
    text: str = ""


@dataclass(slots=True)
class SearchRequest:
    window: SpeechWindow
    #: The language so far, if there is one.
    language: str | None
    #: Whether the window may turn out to be in another.
    detect: bool
    task: str
    prompt: str
    context: LeftContext
    beams: int
    #: A guess at the window's text. It saves steps, and never changes the result.
    draft: str = ""


class _Hypothesis(NamedTuple):
    tokens: Tokens
    #: The log probability of each token.
    scores: tuple[float, ...] = ()
    total: float = 0.0

    def cut(self, length: int) -> "_Hypothesis":
        return _Hypothesis(self.tokens[:length], self.scores[:length], sum(self.scores[:length]))


class BeamSearch:
    """The first step probes the language. Later steps add texts to a tree, which the beams follow."""

    def __init__(self, vocabulary: Vocabulary, positions: int, slots: int, request: SearchRequest) -> None:
        self.request = request
        self.probe = LanguageProbe(vocabulary, request.window, request.context.audio, request.detect)
        self.samples = self.probe.samples
        self.language = request.language or ""
        self.loops = 0
        self.done = False
        self._vocabulary = vocabulary
        prompt = vocabulary.encode(request.prompt)
        self._prompt = [vocabulary.previous, *prompt] if prompt else []
        self._context = vocabulary.encode(request.context.text)
        self._draft = vocabulary.encode(request.draft)
        given = len(self._opening("en"))
        most = _TOKENS_ANYWAY + _TOKENS_PER_SECOND * len(request.window.samples) // RATE
        self._limit = min(most, positions - given)
        self._slots = slots - given - _GUESS_SLOTS
        self._tree = TokenTree([])
        #: The texts whose predictions a beam has used. The tree's other texts are guesses.
        self._followed: set[Tokens] = set()
        self._beams = [_Hypothesis(())]
        self._ended: list[_Hypothesis] = []
        self._banned: set[Tokens] = set() if self._context else {(vocabulary.end,)}

    def next_step(self, row: int) -> DecoderStep:
        if not self.probe.done:
            return self.probe.next_step(row)
        texts = [beam.tokens for beam in self._beams if beam.tokens not in self._tree]
        return self._tree.step(row, self._with_guesses(texts) if self._draft else texts)

    def _with_guesses(self, texts: list[Tokens]) -> list[Tokens]:
        current = {beam.tokens for beam in self._beams if beam.tokens in self._tree} | self._followed
        room, asked = _GUESS_SLOTS - (len(self._tree) - len(current)), dict.fromkeys(texts)
        for text in texts:
            guess = self._guessed(text)[: max(0, min(room, self._limit - len(text) - 1))]
            asked |= dict.fromkeys((*text, *guess[: count + 1]) for count in range(len(guess)))
            room -= len(guess)
        return list(asked)

    def apply(self, predictions: Predictions) -> None:
        if not self.probe.done:
            self.probe.apply(predictions)
            heard = self.probe.whole
            # The left context's text holds the decoder to its language.
            if not self.language or (self.request.detect and heard.sure and not self._context):
                self.language = heard.language
            self._tree = TokenTree(self._opening(self.language))
            return
        self._tree.apply(predictions)
        while not self.done and all(beam.tokens in self._tree for beam in self._beams):
            self._extend()
            if not self.done:
                self._leave_any_loop()

    @property
    def _best(self) -> _Hypothesis:
        return max(self._ended, key=lambda text: text.total / len(text.tokens))

    @property
    def score(self) -> float:
        """The mean log probability of the text's tokens."""
        return self._best.total / len(self._best.tokens)

    @property
    def confident(self) -> bool:
        return self.probe.no_speech <= _NOISE and self.score >= _DOUBTFUL

    @functools.cached_property
    def transcript(self) -> Transcript:
        """Only for a search that is done."""
        window, no_speech, best = self.request.window, self.probe.no_speech, self._best
        written_in = "en" if self.request.task == "translate" else self.language
        words = self._vocabulary.words(best.tokens[:-1], written_in, continues=bool(self._context))
        # The first test for noise is Whisper's own. The second catches the word or two, such as "you", that
        # it confidently hears in noise.
        if (
            not words
            or (no_speech > _NOISE and self.score < _DOUBTFUL)
            or (no_speech > 0.9 and len(best.tokens) <= 5)
        ):
            return Transcript([], self.language, window.paused)
        if not window.paused:
            # Whisper ends the sentence wherever the audio ends.
            words[-1].text = words[-1].text.rstrip(".\u3002")
        first, stop = (count // SAMPLES_PER_POSITION for count in (self.probe.offset, len(self.samples)))
        # Punctuation attends to the speech after a pause, so only a word's spoken tokens place it.
        lines = [
            self._tree[best.tokens[:n]][step.ATTENTION][first:stop] for word in words for n in word.spoken
        ]
        spans = word_times(window, [(word.text, len(word.spoken)) for word in words], np.array(lines))
        timed = [
            TimedWord(word.text, *span, tuple(best.scores[n] for n in word.tokens))
            for word, span in zip(words, spans, strict=True)
        ]
        return Transcript(timed, self.language, window.paused, no_speech)

    def _opening(self, language: str) -> list[int]:
        return self._prompt + self._vocabulary.opening(language, self.request.task) + self._context

    def _extend(self) -> None:
        """Make each beam a token longer in every way offered, and keep the best."""
        self._followed.update([text.tokens for text in self._beams])
        # The best beam must always have slots to reach the token limit. Other beams get what is left.
        free = self._slots - len(self._followed) - step.CHOICES
        spare = free - (self._limit - len(self._beams[0].tokens) - 1)
        kept = self._best_longer(max(1, min(self.request.beams, spare)))
        best, end = kept[0], self._vocabulary.end
        self._ended += [text for text in kept if text.tokens[-1] == end]
        self._beams = [text for text in kept if text.tokens[-1] != end]
        self.done = best.tokens[-1] == end
        if not self.done and (len(best.tokens) >= self._limit or free <= 0):
            self._ended.append(best)
            self.done = True

    def _best_longer(self, count: int) -> list[_Hypothesis]:
        """The best texts that are one token longer. Only those that may win are built, to save time."""
        offers = []
        for text in self._beams:
            line = self._tree[text.tokens][: step.ATTENTION.start].tolist()
            for token, score in zip(line[step.TOKENS], line[step.LOG_PROBABILITIES], strict=True):
                offers.append((text.total + score, text, token, score))
        offers.sort(key=itemgetter(0), reverse=True)
        distinct: dict[Tokens, _Hypothesis] = {}
        least = -math.inf
        for total, text, token, score in offers:
            if distinct and (len(distinct) == count or not total > least):
                break
            tokens = (*text.tokens, int(token))
            if tokens[-_REJOINED:] not in distinct and tokens not in self._banned:
                distinct[tokens[-_REJOINED:]] = _Hypothesis(tokens, (*text.scores, score), total)
                least = max(least, total - _HOPELESS)
        return list(distinct.values())

    def _guessed(self, tokens: Tokens) -> list[int]:
        """What the draft has after the text's last token, if it has that token near the same place."""
        if not tokens:
            return self._draft
        for index in range(max(0, len(tokens) - 4), min(len(tokens) + 4, len(self._draft))):
            if self._draft[index] == tokens[-1]:
                return self._draft[index + 1 : index + 1 + _LATER_GUESS]
        return []

    def _leave_any_loop(self) -> None:
        """Goes back to a loop's start and bans its first repeated token, so that later words are found."""
        best = self._beams[0]
        if (turn := _turn_into_loop(best.tokens)) is None:
            return
        self.loops += 1
        self.done = self.loops >= _MOST_LOOPS
        self._banned.add(best.tokens[: turn + 1])
        # Texts that ended inside the loop go too: repetition is cheap, so they would score well.
        self._beams, self._ended = [best.cut(turn)], [best.cut(turn + 1)] if self.done else []


def _turn_into_loop(tokens: Sequence[int]) -> int | None:
    """If the tokens end in a loop, return where its phrase first starts again."""
    if len(tokens) < _LOOP_TOKENS:
        return None
    for period in range(1, min(_LONGEST_PHRASE, len(tokens) // _LOOP_REPEATS) + 1):
        if tokens[-1] == tokens[-1 - period]:
            first = len(tokens) - max(_LOOP_TOKENS, period * _LOOP_REPEATS)
            if tokens[first:-period] == tokens[first + period :]:
                return first + period
    return None
