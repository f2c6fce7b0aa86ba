"""Lines and zones: seeing a stream's own, drawing more, and taking them to a site file."""

import signal
import tomllib

import pytest

from streamproc_tracking._site.config import read_site
from tests.console import clips
from tests.console.handlers import MARKUP
from tests.console.steps import EDGES, assert_no_markup, clipboard, expect, press, press_keys, type_in, watch
from tests.servers import eventually
from tests.tracking.conftest import camera  # noqa: F401
from tests.tracking.peers import Track

SIZE = [clips.WIDTH, clips.HEIGHT]
TILL = [[0, 0.6], [1, 0.6], [1, 1], [0, 1]]


def copied(page):
    press(page.locator("#watch"), "Copy as TOML")
    return clipboard(page)


def spot(canvas, x, y):
    """Where these fractions of the picture are on the canvas."""
    area = canvas.bounding_box()
    scale = min(area["width"] / SIZE[0], area["height"] / SIZE[1])
    return {
        "x": area["width"] / 2 + (x - 0.5) * SIZE[0] * scale,
        "y": area["height"] / 2 + (y - 0.5) * SIZE[1] * scale,
    }


def test_a_camera_s_current_places_and_the_drafts_are_copied_in_fractions(page, server, client):
    name, options = 'door "1"/é', {"lines": {MARKUP: [[400, 260], [400, 10]]}, "zones": {"till": TILL}}
    with client.session("tracking", name, options=options) as session:
        session.submit({"lines": {MARKUP: [[120, 243], [120, 27]]}}).result()
        card = watch(page, server, "tracking", name)
        for left in range(0, 160, 10):
            session.submit(clips.boxed(left)).result()
        expect(card.locator(".counts li")).to_have_text([f"{MARKUP}in 0 · out 1", "tillinside 1 · entered 1"])
        canvas = card.locator(".stage canvas")
        eventually(lambda: canvas.evaluate(EDGES, [*SIZE, 110])[0] == pytest.approx([150, 230], abs=5))
        assert canvas.evaluate(EDGES, [*SIZE, 50])[1] == pytest.approx([120, 120], abs=3)

        press(card, "Draw line")
        for point in (0.1, 0.2), (0.9, 0.8):
            canvas.click(position=spot(canvas, *point))
        type_in(page.get_by_label("Name"), "front door", "Enter")
        type_in(page.get_by_label("Name"), "a slip", "Escape", "Escape")
        expect(page.get_by_label("Name")).to_have_value("front door")
        press(card, "Draw zone")
        press_keys(page, "Space", *["ArrowLeft"] * 5, "Space", *["ArrowUp"] * 5, "Space", "Enter")
        (places,) = tomllib.loads(copied(page))["cameras"][name]["places"]
        assert_no_markup(page)

        page.keyboard.press("Escape")
        expect(card).to_be_hidden()
        page.go_back()
        expect(page.get_by_label("Name")).to_have_count(2)
    expect(card.locator(".state")).to_have_text("Ended")
    line, zone = places.pop("front door"), places.pop("zone1")
    assert places == {MARKUP: [[0.25, 0.9], [0.25, 0.1]], "till": TILL}
    assert [*line[0], *line[1]] == pytest.approx([0.1, 0.2, 0.9, 0.8], abs=0.01)
    assert [*zone[0], *zone[1], *zone[2]] == pytest.approx([0.9, 0.8, 0.8, 0.8, 0.8, 0.7], abs=0.01)


def test_a_zone_is_finished_on_a_phone_and_turns_solid_once_the_stream_has_it(page, server, client, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    with client.session("tracking", "phone") as session:
        card = watch(page, server, "tracking", "phone")
        session.submit(clips.boxed(200)).result()
        canvas = card.locator(".stage canvas")
        card.get_by_role("button", name="Draw zone").tap()
        for point in (0.1, 0.1), (0.9, 0.1), (0.5, 0.5), "Undo", "Finish", (0.9, 0.9), (0.1, 0.9), "Finish":
            if isinstance(point, str):
                card.get_by_role("button", name=point).tap()
            else:
                canvas.tap(position=spot(canvas, *point))
        expect(card.locator(".tally")).to_have_text([""])
        (site := tmp_path / "site.toml").write_text(
            '[cameras.phone]\nsource = "rtsp://127.0.0.1:1"' + copied(page) * 2
        )
        options = read_site(site).cameras["phone"].options
        assert [round(value, 1) for point in options["zones"]["zone1"] for value in point] == [
            *[0.1, 0.1, 0.9, 0.1, 0.9, 0.9, 0.1, 0.9]
        ]
        session.submit(options).result()
        expect(card.locator(".counts li")).to_contain_text(["zone1inside"])
        expect(card.get_by_label("For the site file")).to_be_hidden()


@pytest.mark.slow
def test_two_lines_are_drawn_pasted_and_counted_after_a_sighup_each(page, server, camera, tmp_path):  # noqa: F811
    camera.up.set()
    text = f'[cameras.gate]\nsource = "{camera.url}"\n[cameras.gate.lines]\nold = [[9, 0], [9, 50]]\n'
    (site := tmp_path / "site.toml").write_text(text + '[receivers.log]\nfile = "events.jsonl"\n')
    with Track(site, "--server", server.url) as track:
        card = watch(page, server, "tracking", "gate")
        for count in 1, 2:
            expect(card.locator(".tally")).to_contain_text(["in "] * count)
            expect(card.locator(".explanation")).to_be_empty()
            press(card, "Draw line")
            press_keys(page, "Space", *["ArrowUp"] * 9, "Space")
            site.write_text(site.read_text() + copied(page))
            track.send_signal(signal.SIGHUP)
            expect(card.locator(".counts li").last).to_contain_text(f"line{count}in ")
        expect(page.get_by_label("Name")).to_have_count(0)
