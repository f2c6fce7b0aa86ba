"""Subtitles that are fit to publish, and channels in every format."""

import itertools
import subprocess
import sys
import unicodedata

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc_speech._subtitles import formats
from streamproc_speech._subtitles.formats import SegmentTimeline

CHINESE = "今天下午三点我们在二楼会议室开会\uff0c请大家带上上个月的销售报告和新的计划。"


def spoken(text, start=0.0, each_s=0.3, **more):
    """A segment whose words follow each other without a pause."""
    words = [
        {"text": word, "start": start + each_s * n, "end": start + each_s * (n + 1)}
        for n, word in enumerate(text.split())
    ]
    return {"text": text, "start": start, "end": words[-1]["end"], "words": words} | more


def written(format, *results):
    timeline = SegmentTimeline(cues=format in formats.SUBTITLES)
    entries = [each for result in results for each in timeline.add(result)] + timeline.finish()
    return formats.header(format) + "".join(formats.entry(format, *each) for each in enumerate(entries, 1))


def cues(*results):
    """Each SubRip cue's start and end in milliseconds, and its lines."""

    def milliseconds(clock):
        hours, minutes, rest = clock.replace(",", "").split(":")
        return (int(hours) * 60 + int(minutes)) * 60000 + int(rest)

    blocks = [block.split("\n") for block in written("srt", *results).split("\n\n") if block]
    return [(*map(milliseconds, times.split(" --> ")), lines) for _, times, *lines in blocks]


def columns(line):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


WORDS = [
    "a",
    "no,",
    "end.",
    "extraordinarily",
    "会议室",
    "开会。",
    "「はい」",
    "สวัสดีครับ",
    "안녕하세요",
    "x" * 90,
]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(WORDS), min_size=1, max_size=30),
            st.sampled_from([0.02, 0.3, 9]),
            st.sampled_from([0, 0.4, 3]),
        ),
        max_size=6,
    ),
    st.sampled_from([{}, {"channel": 1}]),
)
def test_any_speech_gives_cues_within_the_limits_with_all_its_text(phrases, label):
    segments, at = [], 0.0
    for words, each_s, pause_s in phrases:
        segments.append(spoken(" ".join(words), at + pause_s, each_s, **label))
        at = segments[-1]["end"]
    made = cues({"final": segments})
    for start, end, lines in made:
        assert 800 <= end - start <= 7000
        assert len(lines) <= 2
        assert max(map(columns, lines)) <= 42
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(made))
    text = "".join(line for *_, lines in made for line in lines).replace("[Channel 1]", "")
    assert text.replace(" ", "") == "".join(word for words, *_ in phrases for word in words)
    assert cues(*({"final": [each], "settled": each["end"]} for each in segments)) == made


def test_cues_and_lines_break_at_punctuation_and_pauses():
    first = spoken("The ferry leaves at nine. If the weather turns bad, we will take the train instead.")
    second = spoken("and then we walk along the coast for an hour", 10)
    third = spoken("until we reach the old lighthouse on the hill", second["end"] + 0.4)
    assert [lines for *_, lines in cues({"final": [first, second, third]})] == [
        ["The ferry leaves at nine."],
        ["If the weather turns bad,", "we will take the train instead."],
        ["and then we walk along", "the coast for an hour"],
        ["until we reach the old", "lighthouse on the hill"],
    ]


def test_a_short_word_stays_up_or_joins_its_neighbour():
    assert cues({"final": [spoken("Yes.", 1, 0.032)]}) == [(1000, 1801, ["Yes."])]
    assert cues({"final": [spoken("Yes. I do think so.")]}) == [(0, 1500, ["Yes. I do think so."])]


def test_wide_characters_count_twice_and_a_line_ends_at_the_comma():
    ((*_, lines),) = cues({"final": [{"text": CHINESE, "start": 0, "end": 6.8}]})
    assert lines == [CHINESE[:17], CHINESE[17:]]


def test_channels_are_labelled_kept_apart_and_put_in_order():
    results = [
        {"final": [spoken("Right.", 0.6, channel=1)], "settled": 0.0},
        {"final": [spoken("So we meet at ten", channel=0)], "settled": 2.0},
    ]
    assert written("txt", *results) == "[Channel 0] So we meet at ten\n[Channel 1] Right.\n"
    assert cues(*results) == [
        (0, 1500, ["[Channel 0] So we meet at ten"]),
        (600, 1401, ["[Channel 1] Right."]),
    ]
    assert written("vtt", *results).endswith("01.401\n<v Channel 1>Right.\n\n")
    assert written("jsonl", *results).endswith('"channel": 1}\n')


def test_a_cue_comes_out_once_silence_has_followed_it():
    timeline = SegmentTimeline(cues=True)
    assert timeline.add({"final": [spoken("Good night.")], "settled": 1.0}) == []
    assert timeline.add({"final": [], "settled": 3.0}) == [{"text": "Good night.", "start": 0, "end": 0.801}]


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_and_text_stays_text(tmp_path, format):
    hostile = {"text": "a <b>bold</b> --> claim\n\n& more", "start": 57.5, "end": 59.9996}
    text = written(format, {"final": [hostile, spoken("word " * 12, 36000.25, 0.25)]})
    assert text.count("-->") == 2
    assert "<b>" not in text
    (tmp_path / f"a.{format}").write_text(text, encoding="utf-8")
    with av.open(str(tmp_path / f"a.{format}")) as container:
        read = [packet for packet in container.demux() if packet.size]
        assert [(cue.pts, cue.pts + cue.duration) for cue in read] == [(57500, 60000), (36000250, 36003250)]
        assert [len(line.split()) for line in bytes(read[1]).splitlines()] == [6, 6]


def test_what_a_gateway_imports_loads_no_model_or_decoder():
    code = "import sys, streamproc_speech._api.uploads.recording; print(*sys.modules)"
    assert not {"torch", "av"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
