"""Decoding decisions, against a scripted model."""

import numpy as np
import pytest

from streamproc_speech._segmenting.windows import SpeechWindow
from streamproc_speech._whisper.search import BeamSearch, LeftContext, SearchRequest
from streamproc_speech._whisper.step import ATTENTION, CHOICES, LANGUAGE, LOG_PROBABILITIES, NO_SPEECH, TOKENS

WINDOW = SpeechWindow(0, bytes(2 * 512 * 160), b"\1" * 160, paused=True)


@pytest.fixture
def vocabulary(handler):
    return handler._vocabulary


def decode(vocabulary, choices, draft="", no_speech=0.0, score=-0.1, beams=1, slots=895):
    """`choices(tokens)` lists the next tokens, best first, or maps them to scores. Returns text and steps."""
    request = SearchRequest(WINDOW, "en", False, "transcribe", "", LeftContext(), beams, draft)
    search = BeamSearch(vocabulary, 448, slots, request)
    probe = np.zeros((search.next_step(0).wanted, ATTENTION.start), np.float32)
    probe[:, NO_SPEECH], probe[:, LANGUAGE] = no_speech, vocabulary.languages["en"]
    search.apply(probe)
    cache, steps = [], 0
    while not search.done:
        step = search.next_step(0)
        cache[step.slot :] = step.tokens
        assert len(cache) <= slots
        lines = np.zeros((step.wanted, ATTENTION.start + 1500), np.float32)
        for line, sees in zip(lines, step.sees[-step.wanted :], strict=True):
            offers = choices(np.array(cache)[sees][4:].tolist())
            if isinstance(offers, list):
                offers = {token: score - 2 * rank for rank, token in enumerate(dict.fromkeys(offers))}
            offers = [*offers.items(), (1, -90), (2, -90), (3, -90)][:CHOICES]
            line[TOKENS], line[LOG_PROBABILITIES] = zip(*offers, strict=True)
        search.apply(lines)
        steps += 1
    return search.transcript.text.strip(), steps


def saying(vocabulary, text):
    script = [*vocabulary.encode(text), vocabulary.end]
    return lambda tokens: [script[len(tokens)]] if tokens == script[: len(tokens)] else [9]


def test_beams_find_the_text_that_starts_worse_and_ends_better(vocabulary):
    ice, cream, me, scream = vocabulary.encode("ice cream I scream")
    table = {(): {me: -0.5, ice: -0.9}, (me,): {scream: -3.0}, (ice,): {cream: -0.1}}

    def choices(tokens):
        return table.get(tuple(tokens), {vocabulary.end: -0.1})

    assert decode(vocabulary, choices, beams=1)[0] == "I scream"
    assert decode(vocabulary, choices, beams=4)[0] == "ice cream"


@pytest.mark.parametrize("beams", [1, 4])
def test_a_loop_is_left_and_the_words_after_it_are_found(vocabulary, beams):
    opening, phrase, rest = map(vocabulary.encode, ["He said", "it is late", "and went home"])

    def choices(tokens):
        after = tokens[len(opening) :]
        if rest[0] in after:
            return [*rest[len(after) - after.index(rest[0]) :], vocabulary.end][:1]
        return opening[len(tokens) :][:1] or {phrase[len(after) % len(phrase)]: -0.01, rest[0]: -6}

    text, steps = decode(vocabulary, choices, beams=beams)
    assert text == "He said it is late and went home"
    assert steps < 35


def test_a_decoder_that_only_loops_is_stopped(vocabulary):
    words = vocabulary.encode("so oh ah um")
    text, steps = decode(vocabulary, lambda tokens: tokens[-1:] + [w for w in words if w not in tokens])
    assert text == "so oh ah"
    assert steps < 80


def test_a_decoder_that_never_ends_stops_at_a_limit_set_by_the_audio(vocabulary):
    def choices(tokens):
        return {1000 * beam + len(tokens): -0.1 for beam in range(1, 5)}

    # With few slots the beam narrows, and the text is no shorter.
    for slots in (895, 330):
        assert decode(vocabulary, choices, beams=4, slots=slots)[1] == 16 + int(30 * 5.12)


def test_the_text_ends_where_the_model_ends_it(vocabulary):
    script = vocabulary.encode("One is here. And another")

    def choices(tokens):
        rest = script[len(tokens) :]
        return {vocabulary.end: -0.1, rest[0]: -4} if len(tokens) == 4 else rest[:1] or [vocabulary.end]

    assert decode(vocabulary, choices, beams=4)[0] == "One is here."


@pytest.mark.parametrize("slots", [895, 330])
@pytest.mark.parametrize("seed", range(4))
def test_no_draft_changes_what_the_beams_find(vocabulary, seed, slots):
    words = vocabulary.encode("one two three four five six")

    def choices(tokens):
        scores = -np.random.default_rng([seed, len(tokens), *tokens[-2:]]).exponential(2, len(words))
        ranked = sorted(zip(words, scores, strict=True), key=lambda pair: -pair[1])
        return dict(ranked) if len(tokens) < 40 else [vocabulary.end]

    text, steps = decode(vocabulary, choices, beams=4, slots=slots)
    drafted = [decode(vocabulary, choices, draft, beams=4, slots=slots) for draft in (text, "one two " * 30)]
    assert [found for found, _ in drafted] == [text, text]
    assert drafted[0][1] <= steps


def test_real_repetition_is_kept(vocabulary):
    text = "No, no, no, no, no, no, I will not, I will not, I will not."
    assert decode(vocabulary, saying(vocabulary, text))[0] == text


@pytest.mark.parametrize(
    ("draft", "steps"),
    [("", 8), ("the cat sat on the red mat", 1), ("the dog sat on the red", 4), ("a b c d e f g h i", 8)],
)
def test_a_draft_saves_steps_and_never_changes_the_text(vocabulary, draft, steps):
    text = "the cat sat on the red mat"
    assert decode(vocabulary, saying(vocabulary, text), draft) == (text, steps)


@pytest.mark.parametrize(
    ("no_speech", "score", "kept"),
    [(0.95, -0.1, False), (0.7, -1.5, False), (0.7, -0.1, True), (0.1, -2, True)],
)
def test_what_whisper_itself_takes_for_noise_is_dropped(vocabulary, no_speech, score, kept):
    assert bool(decode(vocabulary, saying(vocabulary, "you"), "", no_speech, score)[0]) == kept


def test_words_of_scripts_without_spaces_and_of_split_characters(vocabulary):
    words = [word.text for word in vocabulary.words(vocabulary.encode("鬱蒼とした森。"), "ja")]
    assert "".join(words).strip() == "鬱蒼とした森。"
    assert len(words) > 2
    assert words[-1].endswith("森。")


@pytest.mark.parametrize(
    "wanted",
    [
        [" Hola.", " ¿Qué", " tal?"],
        [" He", " said,", ' "Go."'],
        [" Quoi ?", " Non !"],
        [" It's", " $5", " (or", " 10%)."],
    ],
)
def test_punctuation_goes_with_the_word_that_it_belongs_to(vocabulary, wanted):
    assert [word.text for word in vocabulary.words(vocabulary.encode("".join(wanted)), "en")] == wanted
