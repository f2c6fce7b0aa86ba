"""Beam search for one window: which step to run next, and what its predictions mean. No tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamproc_speech import _step
from streamproc_speech._cutter import BLOCK_S, Window
from streamproc_speech._encoder import SAMPLES_PER_POSITION
from streamproc_speech._pcm import RATE, Floats
from streamproc_speech._segments import Word, timed_words
from streamproc_speech._step import Mask, Predictions, Step
from streamproc_speech._vad import BLOCK
from streamproc_speech._vocabulary import Vocabulary

# Fast speech in a script that costs several tokens a letter stays under this.
_TOKENS_PER_SECOND, _TOKENS_ANYWAY = 30, 16
# A text that is this far behind the best, in log probability, is not worth a beam.
_HOPELESS = 2.0
# Texts that end in this many equal tokens go on alike, so only the better one keeps its beam.
_REJOINED = 2
# Whisper learnt to leave out a sentence that its audio cuts short. So ending the text while this much speech
# lies beyond anything it has looked at, more than any one word takes, costs this much log probability.
_UNHEARD_S, _EARLY_END_COST = 1.0, 10.0
# Whisper's own threshold on its probability that there is no speech.
_NOISE = 0.6
# A loop is a phrase said this often in a row, over this many tokens. People do say "no, no, no, no".
_LOOP_REPEATS, _LOOP_TOKENS = 4, 24
_LONGEST_PHRASE = 48
_MOST_LOOPS = 3
# After a draft has failed once, only a little more of it is worth checking at a time.
_LATER_GUESS = 8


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
    beams: int
    #: A guess at the window's text, which saves a search of one beam steps and never changes its result.
    draft: str = ""


class _Text(NamedTuple):
    """A text under consideration. Its last token is not in the cache yet."""

    tokens: tuple[int, ...]
    score: float
    parent: "_Text | None"
    #: The cache slots of everything before the last token.
    sees: Mask
    #: Where in the window the decoder looked for the last token.
    attention: Floats
    #: The furthest block at which it has looked for any token.
    reached: int = 0

    def lineage(self) -> list["_Text"]:
        """This text at each of its lengths, from none on."""
        texts = [self]
        while texts[-1].parent is not None:
            texts.append(texts[-1].parent)
        return texts[::-1]


class Search:
    def __init__(self, vocabulary: Vocabulary, positions: int, slots: int, request: Request) -> None:
        self.request = request
        self.samples = np.frombuffer(request.lead.audio + request.window.audio, "<i2")
        self.language = request.language
        self.language_probability = 1.0
        self.loops = 0
        self.done = False
        self._vocabulary = vocabulary
        prompt = vocabulary.encode(request.prompt)
        self._prompt = [vocabulary.previous, *prompt] if prompt else []
        self._lead = vocabulary.encode(request.lead.text)
        self._draft = vocabulary.encode(request.draft) if request.beams == 1 else []
        first = len(request.lead.audio) // 2 // SAMPLES_PER_POSITION
        self._heard = slice(first, len(self.samples) // SAMPLES_PER_POSITION)
        self._onset = request.window.voiced.find(1) * BLOCK // SAMPLES_PER_POSITION
        given = len(self._prompt) + len(vocabulary.opening("en", request.task)) + len(self._lead)
        most = _TOKENS_ANYWAY + _TOKENS_PER_SECOND * len(request.window.samples) // RATE
        self._limit = min(most, positions - given)
        self._slots, self._used = slots, 0
        self._beams = [_Text((), 0.0, None, np.zeros(0, bool), np.zeros(0, np.float32))]
        self._ended: list[_Text] = []
        self._banned: set[tuple[int, ...]] = set() if self._lead else {(vocabulary.end,)}
        self._no_speech = 0.0
        self._pushed_on = False
        self._guess: list[int] = []

    def next_step(self, row: int) -> Step:
        if self.language is None:
            return Step.chain(row, 0, [self._vocabulary.start])
        best = self._beams[0]
        self._guess = self._guessed(best.tokens)[
            : max(0, min(self._spare(), self._limit - len(best.tokens) - 1))
        ]
        if not best.tokens:
            opening = self._vocabulary.opening(self.language, self.request.task)
            # The opening's first prediction tells whether there is speech, which a lead would mask.
            wanted = len(self._guess) + (1 if self._lead else len(opening))
            self._step = Step.chain(row, 0, self._prompt + opening + self._lead + self._guess, wanted)
            return self._step
        tokens = [text.tokens[-1] for text in self._beams] + self._guess
        sees = np.eye(len(tokens), self._used + len(tokens), self._used, dtype=bool)
        for line, text in zip(sees, self._beams, strict=False):
            line[: len(text.sees)] = text.sees
        if self._guess:
            sees = np.logical_or.accumulate(sees)
        self._step = Step(row, self._used, tokens, sees, len(tokens))
        return self._step

    def apply(self, predictions: Predictions) -> None:
        if self.language is None:
            self.language = self._vocabulary.language(int(predictions[0, _step.LANGUAGE]))
            self.language_probability = float(predictions[0, _step.LANGUAGE_PROBABILITY])
            return
        if not self._used and not self._lead:
            self._no_speech = float(predictions[0, _step.NO_SPEECH])
        self._used += len(self._step.tokens)
        first = -len(self._beams) - len(self._guess)
        predictions, sees = predictions[first:], self._step.sees[first:]
        for index, guess in enumerate([*self._guess, None]):
            self._extend(predictions[index:], sees[index:])
            # The next prediction counts only if the guess before it was right.
            if self.done or self._left_loop() or self._beams[0].tokens[-1] != guess:
                return

    def words(self) -> list[Word]:
        assert self.language is not None
        best = max(self._ended, key=lambda text: text.score / len(text.tokens))
        # Whisper's own test for noise, and a second for the word or two that it is sure of hearing in it.
        unsure, short = best.score < -len(best.tokens), len(best.tokens) <= 5
        doubtful = self._no_speech > _NOISE or (self._pushed_on and bool(self._lead))
        if (doubtful and unsure) or (self._no_speech > 0.9 and short):
            return []
        written_in = "en" if self.request.task == "translate" else self.language
        words = self._vocabulary.words(best.tokens[:-1], written_in, continues=bool(self._lead))
        if words and not self.request.window.paused:
            # Whisper ends the sentence wherever the audio ends.
            words[-1] = (words[-1][0].rstrip(".\u3002"), words[-1][1])
        return timed_words(self.request.window, words, [text.attention for text in best.lineage()[1:]])

    def _extend(self, predictions: Predictions, sees: Mask) -> None:
        """Make each beam a token longer in every way offered, and keep the best."""
        longer = []
        for text, line, seen in zip(self._beams, predictions, sees, strict=False):
            everywhere = line[_step.ATTENTION]
            attention, reached = everywhere[self._heard].copy(), text.reached
            if attention.sum() > everywhere.sum() / 2:
                # Whisper parks attention on the silence before the speech, often more than a word gets.
                looked = self._onset + int(attention[self._onset :].argmax())
                reached = max(reached, looked * SAMPLES_PER_POSITION // BLOCK)
            early = self.request.window.voiced.count(1, reached) * BLOCK_S > _UNHEARD_S
            tokens, scores = line[_step.TOKENS].astype(int).tolist(), line[_step.LOG_PROBABILITIES].tolist()
            for token, score in zip(tokens, scores, strict=True):
                if token == self._vocabulary.end and early and self._no_speech < _NOISE:
                    score -= _EARLY_END_COST
                    self._pushed_on |= token == tokens[0]
                longer.append(
                    _Text((*text.tokens, token), text.score + score, text, seen, attention, reached)
                )
        longer = sorted((text for text in longer if text.tokens not in self._banned), key=lambda t: -t.score)
        best, end = longer[0], self._vocabulary.end
        distinct: dict[tuple[int, ...], _Text] = {}
        for text in longer:
            if text is best or text.score > best.score - _HOPELESS:
                distinct.setdefault(text.tokens[-_REJOINED:], text)
        kept = list(distinct.values())[: max(1, min(self.request.beams, self._spare()))]
        self._ended += [text for text in kept if text.tokens[-1] == end]
        self._beams = [text for text in kept if text.tokens[-1] != end]
        self.done = best.tokens[-1] == end
        if not self.done and (len(best.tokens) >= self._limit or self._used >= self._slots):
            self._ended.append(best)
            self.done = True

    def _spare(self) -> int:
        """Slots beyond those that one beam could need to reach the limit."""
        return self._slots - self._used - (self._limit - len(self._beams[0].tokens))

    def _guessed(self, tokens: Sequence[int]) -> list[int]:
        if not tokens:
            return self._draft
        for index in range(max(0, len(tokens) - 4), min(len(tokens) + 4, len(self._draft))):
            if self._draft[index] == tokens[-1]:
                return self._draft[index + 1 : index + 1 + _LATER_GUESS]
        return []

    def _left_loop(self) -> bool:
        """Go back to a loop's start and forbid the turn into it, so the words after it are still found."""
        turn = _turn_into_loop(self._beams[0].tokens)
        if turn is None:
            return False
        before, after = self._beams[0].lineage()[turn : turn + 2]
        self.loops += 1
        self.done = self.loops >= _MOST_LOOPS
        self._banned.add(after.tokens)
        # Texts that ended inside the loop go too: repetition is cheap, so they would score well.
        self._beams, self._ended = [before], [after] if self.done else []
        return True


def _turn_into_loop(tokens: Sequence[int]) -> int | None:
    """If the tokens end in a loop, return where its phrase first starts again."""
    for period in range(1, min(_LONGEST_PHRASE, len(tokens) // _LOOP_REPEATS) + 1):
        first = len(tokens) - max(_LOOP_TOKENS, period * _LOOP_REPEATS)
        if (
            first >= 0
            and tokens[-1] == tokens[-1 - period]
            and tokens[first:-period] == tokens[first + period :]
        ):
            return first + period
    return None
