"""Captions, and the text and subtitles that are saved from them."""

import random
import re

import pytest

from tests.console.handlers import MARKUP
from tests.console.steps import expect, press, saved
from tests.servers import eventually
from tests.speech.subtitles.test_formats import WORDS, spoken, written

BELOW = "(node) => node.lastChild.getBoundingClientRect().bottom - node.getBoundingClientRect().bottom"


def test_subtitles_are_those_of_the_command_line(page, server):
    rng, cases = random.Random(0), []
    for _ in range(150):
        segments, at = [], 0.0
        channels = rng.choice([[{}], [{"channel": 0}, {"channel": 1}]])
        for _ in range(rng.randint(1, 3)):
            text = " ".join(rng.choices([*WORDS, "<i>", "né?", "😀"], k=rng.randint(1, 9)))
            each_s, pause_s = rng.choice([0.02, 0.3, 1.1]) + rng.random() / 99, rng.choice([0, 0.4, 3])
            segment = spoken(text, at + pause_s, each_s, **rng.choice(channels))
            segments.append(segment | rng.choice([{}, {"words": None}]))
            at = segment["end"]
        cases.append(segments)
    page.goto(f"{server.http}/healthz")
    made = page.evaluate("async (all) => all.map((await import('./console/subtitles.js')).toSubRip)", cases)
    for segments, text in zip(cases, made, strict=True):
        assert text == written("srt", {"final": segments, "settled": 0})


def seconds_of(clock):
    minutes, seconds = re.search(r"(\d+):(\d+)", clock).groups()
    return 60 * int(minutes) + int(seconds)


@pytest.mark.slow
def test_a_lost_session_leaves_a_marked_gap_and_a_reload_keeps_it_all(page, proxy_to, server, client):
    proxy = proxy_to(server)
    page.goto(proxy.url)
    card = page.locator("#speech")
    page.get_by_label("Language").press("Enter")
    expect(card.locator(".finals span").first).to_be_visible()

    # What is sent into the silence has no answer when the session is replaced.
    proxy.refusing = True
    proxy.silence()
    expect(card.locator(".figures")).to_contain_text("s behind")
    proxy.cut()
    name = card.locator(".chip").inner_text()
    eventually(lambda: not client.streams("speech", search=name)[0]["attached"])
    client.session("speech", name, options={"sample_rate": 8}).close()
    proxy.refusing = False
    expect(card.locator(".mark + p")).to_contain_text("Hz")
    spoken_s = seconds_of(card.locator(".figures").inner_text())
    press(card, "Stop")
    expect(card.locator(".finals span").last).to_have_text("last words")
    assert seconds_of(card.locator("time").last.inner_text()) >= spoken_s - 1
    expect(card.locator("p:has(+ .mark) span")).to_have_text(f"so far {MARKUP} […]")

    lines = card.locator(".finals p").all_text_contents()
    page.reload()
    expect(card.locator(".finals p")).to_have_text(lines)
    assert "[…]" in saved(page, card, "Save subtitles")[1].read_text()
    press(card, "Clear")
    page.reload()
    expect(card.locator(".invitation")).to_be_visible()


@pytest.mark.slow
def test_captions_follow_their_end_when_tracking_stops_but_not_while_they_are_read(page, server):
    page.goto(server.http)
    press(page, "Use camera")
    press(page, "Speak")
    captions, lines = page.locator("#speech .captions"), page.locator("#speech .finals p")

    def below_after_more():
        expect(lines.nth(lines.count() + 1)).to_be_attached()
        return captions.evaluate(BELOW)

    expect(lines.nth(9)).to_be_attached()
    press(page.locator("#tracking"), "Stop")
    assert below_after_more() <= 0 < captions.evaluate("(node) => node.scrollHeight - node.clientHeight")
    captions.press("PageUp")
    eventually(lambda: captions.evaluate(BELOW) > 0)

    def stays_put():
        top = lines.first.bounding_box()["y"]
        return below_after_more() > 0 and lines.first.bounding_box()["y"] == pytest.approx(top, abs=1)

    eventually(stays_put)
