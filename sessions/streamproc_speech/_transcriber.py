"""From windows of speech to their words: which searches to run, and which of their texts to believe."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from streamproc_speech._segmenting.alignment import TimedWord, uncovered
from streamproc_speech._segmenting.languages import by_language
from streamproc_speech._segmenting.segments import Transcript
from streamproc_speech._segmenting.windows import BLOCK_S, SpeechWindow
from streamproc_speech._stream.options import SpeechOptions
from streamproc_speech._stream.state import AudioChannel
from streamproc_speech._whisper.model import Whisper
from streamproc_speech._whisper.probe import LanguageProbe
from streamproc_speech._whisper.search import BeamSearch, LeftContext, SearchRequest

_CONTEXT_TOKENS = 112
# A file's first few words say little about its language. So they wait up to `_OPENING_S` for a window with
# `_TELLING_S` of speech, whose first `_PROBED_BLOCKS` give the language.
_OPENING_S, _TELLING_S, _PROBED_BLOCKS = 20.0, 3.0, round(10 / BLOCK_S)
# A change of language needs these log odds: those of its sound, plus this many times its text's gain in mean
# log probability. With equally good texts, that takes a probability of 0.9.
_ODDS_TO_CHANGE, _TEXT_WEIGHT = 2.2, 4.0
# Each round hears at least one more speaker of a window, or cuts a part without words into phrases.
_MOST_ROUNDS = 6
# Text that is heard again is kept if its mean log probability, less the probability of no speech, reaches
# this. A short part needs more, since Whisper also gives words to a laugh or to half a syllable.
_LEAST_BELIEF, _LEAST_BELIEF_IF_SHORT, _SHORT_S = -1.5, -1.2, 2.0
# A few words that repeat their neighbours are those neighbours, timed wrongly. More were really said twice.
_MOST_REPEATED = 3

#: Runs searches and probes to their ends, in the worker's batches.
Decode = Callable[[Sequence[BeamSearch | LanguageProbe]], Awaitable[None]]


class WindowTranscriber:
    def __init__(self, whisper: Whisper, options: SpeechOptions, decode: Decode) -> None:
        self._whisper, self._options, self._decode = whisper, options, decode

    async def finals(self, windows: Sequence[tuple[AudioChannel, SpeechWindow]]) -> list[list[Transcript]]:
        """For each window, what was said in each of its languages. The windows are decoded side by side."""
        firsts = [
            self._search(self._options, channel, window, channel.context) for channel, window in windows
        ]
        await self._decode(firsts)
        checked = []
        for (channel, _), first in zip(windows, firsts, strict=True):
            checked.append(await self._in_the_right_language(channel, first))
            for search in checked[-1]:
                channel.follow_language(search)
        words = {search: search.transcript.words for searches in checked for search in searches}
        # Without the voice detector, nothing tells where speech was missed.
        if self._options.vad_threshold:
            await self._add_missed_speech(words)
        if not self._options.standalone:
            for (channel, _), searches in zip(windows, checked, strict=True):
                for search in searches:
                    channel.remember(search, "".join(word.text for word in words[search]))
        return [[each.transcript._replace(words=words[each]) for each in searches] for searches in checked]

    async def interim(self, channel: AudioChannel, window: SpeechWindow) -> Transcript | None:
        """None if the search was given up for a final."""
        # Left context or more beams would multiply the cost of text that is soon replaced.
        search = self._search(replace(self._options, beams=1), channel, window, LeftContext())
        await self._decode([search])
        return search.transcript if search.done else None

    async def may_start(self, channel: AudioChannel, flush: bool) -> bool:
        """Whether a file's windows can be decoded. Short first ones wait for a longer one's language."""
        if channel.language or not channel.windows:
            return True
        first = channel.windows[0]
        latest = first.start + _OPENING_S / BLOCK_S
        telling = [each for each in channel.windows if each.start < latest and each.voiced_s >= _TELLING_S]
        if telling and telling[0] is not first:
            probe = LanguageProbe(self._whisper.vocabulary, telling[0].part(0, _PROBED_BLOCKS))
            await self._decode([probe])
            channel.language = probe.whole.language if probe.whole.likely else None
        return bool(telling) or flush or channel.cutter.start >= latest

    async def _in_the_right_language(self, channel: AudioChannel, search: BeamSearch) -> list[BeamSearch]:
        """The search, or new ones if it was in the wrong language or misled by its left context."""
        window, usual = search.request.window, channel.language or search.language
        parts = [(window, search.language)]
        if search.request.detect:
            # An earlier window of the same batch may have changed the channel's language since the search.
            language = search.language if search.probe.whole.sure else usual
            doubts = search.probe.doubts(language)
            probes = [LanguageProbe(self._whisper.vocabulary, window.part(*span)) for span in doubts]
            await self._decode(probes)
            estimates = [
                probe.whole._replace(first=first, stop=stop)
                for probe, (first, stop) in zip(probes, doubts, strict=True)
            ]
            parts = by_language(window, language, estimates)
        # With left context, an empty text may only mean that Whisper took the given text for complete.
        misled = search.request.context.text and not search.transcript.words

        def attempt(part: SpeechWindow, language: str) -> BeamSearch:
            reusable = len(parts) == 1 and language == search.language and not misled
            return search if reusable else self._alone(part, language)

        # A part that sounds like another language is decoded in the usual one too, to compare the texts.
        rivals = [[attempt(part, each) for each in dict.fromkeys([usual, spoken])] for part, spoken in parts]
        await self._decode([each for pair in rivals for each in pair if not each.done])
        chosen = [_likelier(pair[0], pair[-1]) for pair in rivals]
        unchanged = all(each.language == search.language for each in chosen)
        return [search] if unchanged and not misled else chosen

    async def _add_missed_speech(self, words: dict[BeamSearch, list[TimedWord]]) -> None:
        """Whisper often leaves out a whole speaker of a window. So what no word covers is heard by itself."""
        heard = [(search, search.request.window) for search in words]
        for _ in range(_MOST_ROUNDS):
            retries = [
                (search, self._alone(part, search.language))
                for search, window in heard
                for part in uncovered(window, words[search])
            ]
            await self._decode([retry for _, retry in retries])
            for search, retry in retries:
                words[search] = _with_words_of(retry, words[search])
            heard = [(search, retry.request.window) for search, retry in retries]

    def _alone(self, window: SpeechWindow, language: str) -> BeamSearch:
        options = self._options
        request = SearchRequest(
            window, language, False, options.task, options.prompt, LeftContext(), options.beams
        )
        return BeamSearch(self._whisper.vocabulary, self._whisper.positions, self._whisper.slots, request)

    def _search(
        self, options: SpeechOptions, channel: AudioChannel, window: SpeechWindow, context: LeftContext
    ) -> BeamSearch:
        whisper = self._whisper
        if len(whisper.vocabulary.encode(context.text)) > _CONTEXT_TOKENS:
            context = LeftContext()
        spoken, detect = options.language or channel.language, options.language is None
        request = SearchRequest(window, spoken, detect, options.task, options.prompt, context, options.beams)
        # A CUDA graph's step has room for the beams' tokens, but not for a draft's as well.
        if window.start < channel.interim_at and (options.beams == 1 or not whisper.fixed_shapes):
            request.draft = channel.interim_text
        return BeamSearch(whisper.vocabulary, whisper.positions, whisper.slots, request)


def _likelier(usual: BeamSearch, other: BeamSearch) -> BeamSearch:
    """Weighs the sound of a new language against how much better or worse its text comes out."""
    heard = other.probe.whole
    probability = min(heard.probability, 0.9999) if heard.language == other.language else 0.5
    odds = math.log(probability / (1 - probability)) + _TEXT_WEIGHT * (other.score - usual.score)
    return other if odds > _ODDS_TO_CHANGE else usual


def _is_believed(retry: BeamSearch) -> bool:
    part = retry.request.window
    least = _LEAST_BELIEF if part.voiced_s >= _SHORT_S else _LEAST_BELIEF_IF_SHORT
    # A sound between pauses is no piece of a neighbouring word, so Whisper's own tests are enough for it.
    reply = not part.voiced[0] and not part.voiced[-1] and retry.confident
    return not retry.loops and (reply or retry.score - retry.probe.no_speech >= least)


def _with_words_of(retry: BeamSearch, words: list[TimedWord]) -> list[TimedWord]:
    """Adds the words of a part that was heard again, unless they are invented or are in the text already."""
    if not _is_believed(retry):
        return words
    part = retry.request.window
    found, at = retry.transcript.words, sum(word.start < (part.start + 1) * BLOCK_S for word in words)
    before, new, after = _bare(words[:at]), _bare(found), _bare(words[at:])
    first = max(count for count in range(_MOST_REPEATED + 1) if not count or before[-count:] == new[:count])
    last = max(count for count in range(_MOST_REPEATED + 1) if not count or after[:count] == new[-count:])
    # A part starts and ends on whole blocks, so it may reach a little into its neighbours.
    earliest, latest = words[at - 1].end if at else 0.0, words[at].start if after else math.inf
    added = [
        word._replace(start=min(max(word.start, earliest), latest), end=max(min(word.end, latest), earliest))
        for word in found[first : max(0, len(found) - last)]
    ]
    return words[:at] + added + words[at:]


def _bare(words: Sequence[TimedWord]) -> list[str]:
    return [re.sub(r"\W", "", word.text).lower() for word in words]
