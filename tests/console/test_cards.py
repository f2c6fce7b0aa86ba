"""The cards that send a stream, in the hands of a hasty user and on a server that fails."""

import json
import os
import re
import signal

import pytest

from tests.console import clips
from tests.console.handlers import MARKUP, TOTAL
from tests.console.steps import EDGES, clipboard, expect, press, saved, send, type_in
from tests.servers import eventually

SPEECH = "speech=tests.console.handlers:Tones"
TRACKING = "tracking=tests.console.detector:Bright"


@pytest.fixture(scope="module")
def video(browser, tmp_path_factory):
    return clips.write_square(tmp_path_factory.mktemp("video") / "square.webm", "libvpx")


def expect_a_track(page):
    expect(page.locator("#tracking canvas")).to_have_attribute("aria-label", re.compile("#"))


@pytest.mark.slow
def test_the_transcript_outlasts_a_double_click_and_another_recording(page, server):
    page.goto(server.http)
    card = page.locator("#speech")
    words = card.locator(".finals span")
    press(page, "Speak")
    expect(words.nth(1)).to_be_visible()
    card.get_by_role("button", name="Stop").dblclick(delay=60)
    expect(words.last).to_have_text("last words")
    expect(card.locator(".state")).to_have_text("")
    first = words.all_inner_texts()
    press(page, "Speak")
    expect(words.nth(len(first))).to_be_visible()
    press(page, "Stop")
    expect(card.locator(".state")).to_have_text("")
    texts = words.all_inner_texts()
    assert texts[: len(first)] == first

    press(card, "Copy")
    assert clipboard(page).splitlines() == texts
    files = dict(saved(page, card, name) for name in ("Save text", "Save subtitles"))
    assert files["transcript.txt"].read_text().splitlines() == texts
    cues = [cue.split("\n", 2) for cue in files["transcript.srt"].read_text().strip().split("\n\n")]
    assert " ".join(text for _, _, text in cues).split().count("words") == 2
    assert [times for _, times, _ in cues] == sorted(times for _, times, _ in cues)


@pytest.mark.slow
def test_a_file_waits_for_a_slow_model_and_is_counted_at_a_drawn_line(page, server, video):
    page.goto(server.http)
    page.locator("[type=file]").set_input_files(video)
    expect_a_track(page)
    canvas, seen = page.locator("#tracking canvas"), set()

    def square_has_moved_on():
        square, box = canvas.evaluate(EDGES, [clips.WIDTH, clips.HEIGHT, 140])
        # The next picture's square is 8 pixels further on.
        assert box == pytest.approx(square, abs=5)
        seen.add(round(square[0] / 8))
        return len(seen) == 5

    eventually(square_has_moved_on)
    press(page, "Draw line")
    for key in ["Space", *["ArrowDown"] * 20, "Space"]:
        page.keyboard.press(key)
    expect(page.locator(".tally")).to_have_text("in 1 · out 0")
    expect(canvas).to_have_attribute("aria-label", f"{MARKUP} #1")


@pytest.mark.slow
def test_a_frozen_and_then_killed_worker_is_not_called_live(page, server):
    page.goto(server.http)
    press(page, "Use camera")
    expect_a_track(page)
    card = page.locator("#tracking")
    (pid,) = [each["pid"] for each in server.status()["workers"] if each["handler"] == "tracking"]
    os.kill(pid, signal.SIGSTOP)
    try:
        expect(card.locator(".state")).to_have_text(re.compile("No result for|Worker frozen"))
        expect(card.locator("canvas")).to_have_css("opacity", "0.4")
    finally:
        os.kill(pid, signal.SIGKILL)
    expect(card.locator(".notice")).to_contain_text("Worker tracking-0 died")
    expect(card.locator(".state")).to_have_text("Live")


@pytest.mark.slow
def test_a_restart_without_a_state_folder_is_told_and_marked(page, serve):
    server = serve(TRACKING, SPEECH, TOTAL, "--no-state")
    page.goto(server.http)
    press(page, "Use camera")
    press(page, "Speak")
    send(page, "5")
    answer = page.locator("#call .answers p").last
    expect(answer).to_have_text("result5")
    expect(page.locator("#speech .finals span").first).to_be_visible()
    expect_a_track(page)
    page.get_by_role("link", name="console-").click()
    expect(page.locator("#watch .state")).to_have_text(re.compile("Live|No frames"))
    for restarts, stop in enumerate([server.stop, server.kill], 1):
        stop()
        expect(page.locator("#health")).to_have_text("Unreachable")
        server.start()
        expect(page.locator("#call .mark")).to_have_text(["Fresh start"] * restarts)
        expect(page.locator("#speech .mark")).to_have_text(["Fresh start: some speech was lost"] * restarts)
        for name in ("tracking", "speech", "call", "watch"):
            expect(page.locator(f"#{name} .notice")).to_contain_text("The server restarted")
            expect(page.locator(f"#{name} [role=alert]")).to_be_empty()
        expect(page.locator("#speech .finals p").last).to_contain_text("Hz")
        send(page, "1")
        expect(answer).to_have_text("result1")
        for name in ("call", "watch", "tracking", "speech"):
            expect(page.locator(f"#{name} .state")).to_have_text("Live")


def test_partials_start_over_when_their_worker_dies(page, server, tmp_path):
    page.goto(server.http)
    send(page, json.dumps({"generate": str(tmp_path / "gate")}))
    partials = page.locator("#call .answers p", has_text=re.compile("^partial"))
    expect(partials).to_have_count(2)
    first = partials.first.element_handle()
    server.kill_worker("total-0")
    (tmp_path / "gate").touch()
    expect(page.locator("#call .answers p").last).to_have_text('result"one two"')
    expect(partials).to_have_text(['partial"one"', 'partial"two"'])
    assert not first.evaluate("(line) => line.isConnected")


def test_a_stopped_answer_is_kept(page, server):
    page.goto(server.http)
    send(page, '{"until stopped": 1}')
    last = page.locator("#call .answers p").last
    expect(last).to_have_text('partial"going"')
    press(page, "Stop answer")
    expect(last).to_have_text('result"stopped"')
    expect(page.get_by_role("button", name="Stop answer")).to_be_disabled()
    send(page, "1")
    expect(last).to_have_text("result101")


def test_arrays_are_shown_in_their_shape_and_numbers_cross_as_they_are_written(page, server):
    page.goto(server.http)
    send(page, '{"arrays": 1}')
    shown = f"[[[1,-2],[3,{2**62}]],[[true],[false]],[0.1,NaN],[1-2j],[[],[]]]"
    last = page.locator("#call .answers span").last
    expect(last).to_have_text(shown)
    numbers = '[1,1.0,-0.0,9007199254740993,-9007199254740993,0.1,"2.0\\"3"]'
    send(page, f'{{"echo": {numbers}}}')
    expect(page.locator("#call .answers p").last).to_have_text(f"result{numbers}")
    send(page, '{"describe": [1E2, 1.0, -0, 18446744073709551615, {"a": 2.0}]}')
    expect(last).to_have_text(f'["100.0","1.0","0","{2**64 - 1}","{{\'a\': 2.0}}"]')
    send(page, str(2**64))
    expect(page.locator("#call .problem")).to_contain_text("does not fit in 64 bits")


def test_two_clicks_on_send_are_two_frames(page, server):
    page.goto(server.http)
    type_in(page.get_by_label("Options"), '{"start": 9007199254740993}')
    type_in(page.get_by_label("Frame, as JSON"), "2")
    button, last = page.get_by_role("button", name="Send"), page.locator("#call .answers span").last
    button.scroll_into_view_if_needed()
    spot = button.bounding_box()
    button.click()
    expect(last).to_have_text("9007199254740995")
    expect(page.get_by_role("link", name="console-")).to_be_attached()
    assert button.bounding_box() == spot
    button.dblclick()
    expect(last).to_have_text("9007199254740999")


def test_a_wrong_class_lists_the_classes_and_is_mended_without_picking_the_file_again(page, server, video):
    page.goto(server.http)
    classes = page.get_by_label("Classes")
    type_in(classes, "people")
    page.locator("[type=file]").set_input_files(video)
    problem = page.locator("#tracking .problem")
    expect(problem).to_contain_text(f"the classes are {MARKUP}, person, apple")
    expect(problem).not_to_contain_text("did you mean")
    type_in(classes, MARKUP, "Enter")
    expect_a_track(page)
    expect(problem).to_be_empty()
