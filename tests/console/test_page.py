"""The console in a real browser, with a fake camera and microphone."""

import re

import pytest

import streamproc
from tests.console import clips
from tests.console.handlers import MARKUP, TOTAL
from tests.console.steps import (
    assert_no_markup,
    expect,
    give_key,
    handler_card,
    press,
    press_keys,
    type_in,
    watch,
)
from tests.servers import ROOT, eventually


def test_the_camera_is_tracked_through_a_cut(page, proxy_to, server):
    proxy = proxy_to(server)
    page.goto(proxy.url)
    press(page, "Use camera")
    expect(page.locator("canvas")).to_have_attribute("aria-label", re.compile(rf"{re.escape(MARKUP)} #\d"))
    card, state = handler_card(page, "tracking"), page.locator("#tracking .state")
    expect(card.locator(".chip", has_text=page.locator("#tracking .chip").inner_text())).to_be_visible()

    proxy.refusing = True
    proxy.cut()
    expect(state).to_have_text("Reconnecting")
    expect(page.locator("#health")).to_have_text("Unreachable")
    before = server.status()["handlers"]["tracking"]["outcomes"]["result"]
    proxy.refusing = False
    expect(state).to_have_text("Live")
    eventually(lambda: server.status()["handlers"]["tracking"]["outcomes"]["result"] > before + 2)

    # The detector's own pause sets what the charts must show.
    expect(card.locator(".latency strong")).to_have_text(re.compile(r"^([2-9]\d\d|\d,\d{3})$"))
    expect(card.locator(".results strong")).to_have_text(re.compile(r"^[1-4](\.\d)?$"))
    expect(card.locator(".batch strong")).to_have_text("1")
    expect(card.locator(".drops strong")).to_have_text(re.compile("[1-9]"))
    assert_no_markup(page)

    page.evaluate("void (window.camera = document.querySelector('video').srcObject)")
    press(page, "Stop")
    assert not page.evaluate("camera.active")
    expect(page.locator("tbody a", has_text="camera-")).to_have_count(0)


def test_speech_arrives_as_pcm_and_is_captioned_through_a_cut(page, proxy_to, server):
    proxy = proxy_to(server)
    page.goto(proxy.url)
    page.get_by_role("button", name="Speak").focus()
    page.keyboard.press("Enter")
    finals = page.locator(".finals span")
    expect(page.locator(".interim")).to_have_text(f"so far {MARKUP}")
    expect(finals.get_by_text(f"{clips.PITCH} Hz {MARKUP}").first).to_be_visible()
    proxy.cut()
    expect(finals.nth(max(4, finals.count() + 1))).to_be_attached()
    page.keyboard.press("Enter")  # the focus has moved to Stop
    expect(finals.last).to_have_text("last words")
    expect(page.get_by_role("button", name="Speak")).to_be_focused()
    assert page.locator(".finals time").all_inner_texts()[:5] == ["0:00", "0:00", "0:01", "0:01", "0:02"]
    assert proxy.dials >= 2
    assert_no_markup(page)


FOCUSED = """() => {
  const node = document.activeElement;
  const texts = [...(node.labels?.[0] ?? node).childNodes].map((child) => child.data ?? "");
  return node.ariaLabel ?? (texts.join("").trim() || node.textContent);
}"""


def test_tab_reaches_every_control_and_every_field_takes_keys(page, server, client):
    with client.session("tracking", "tabbed") as session:
        card = watch(page, server, "tracking", "tabbed")
        session.submit(clips.boxed(0)).result()
        card.get_by_role("button", name="Draw line").press("Enter")
        press_keys(page, "Space", "ArrowUp", "Space", "/")
        stops = []
        while "Send" not in stops:
            assert len(stops) < 40, stops
            stops.append(page.evaluate(FOCUSED))
            if (field := page.locator("input:focus:not([type=checkbox])")).count():
                type_in(field, "tab")
                if field.get_attribute("type") == "search":
                    expect(page.locator("tbody a")).to_have_text(["tabbed"])
            page.keyboard.press("Tab")
    assert stops == [
        *["Search streams", "Streams of", "With errors", "tabbed", "Raw results", "Export", "Close"],
        *["Name", "Reverse", "Remove", "Copy as TOML", "Draw line", "Draw zone", "For the site file"],
        *["Classes", "Use camera", "Open video", "Language", "Speak", "Captions"],
        *["Handler", "Options", "Frame, as JSON", "Send"],
    ]


def test_no_handler_can_cancel_an_event_by_what_it_returns():
    pattern = r"\bon(click|key\w+|pointer\w+|touch\w+|mouse\w+|change|input|submit|drag\w*|drop)\s*[=:,}]"
    scripts = list((ROOT / "streamproc/_gateway/console").glob("*.js"))
    assert scripts and [each.name for each in scripts if re.search(pattern, each.read_text())] == []


def test_problems_are_shown_and_leave_the_page_usable(page, server, tmp_path):
    page.goto(server.http)
    type_in(page.get_by_label("Language"), "xx")
    press(page, "Speak")
    expect(page.locator("#speech .problem")).to_contain_text(f"no such language {MARKUP}")

    problem = page.locator("#tracking .problem")
    (tmp_path / "notes.mp4").write_text("no video")
    page.locator("[type=file]").set_input_files(tmp_path / "notes.mp4")
    expect(problem).to_contain_text("cannot play notes.mp4")
    type_in(page.get_by_label("Classes"), "unicorn")
    press(page, "Use camera")
    expect(problem).to_contain_text("there is no class 'unicorn'")
    page.context.clear_permissions()
    page.context.grant_permissions([])
    press(page, "Use camera")
    expect(problem).to_contain_text("The camera is blocked")
    assert_no_markup(page)


@pytest.mark.slow
def test_workers_show_their_streams_as_text_at_phone_width(page, serve):
    server = serve(TOTAL)
    page.set_viewport_size({"width": 340, "height": 700})
    names = [MARKUP, "long" * 60]
    with (
        streamproc.connect(server.url) as client,
        client.session("total", names[0]),
        client.session("total", names[1]),
    ):
        page.goto(server.http)
        card = handler_card(page, "total")
        expect(card.locator(".chip")).to_have_text(names)
        page.get_by_role("link", name=names[1]).click()
        expect(page.locator("#watch .state")).to_have_text("No frames yet")
        overflowing = """[...document.querySelectorAll("body :not(bdi)")]
          .filter((node) => node.getBoundingClientRect().right > innerWidth).map((node) => node.outerHTML)"""
        assert page.evaluate(overflowing) == []
        assert_no_markup(page)
        server.kill_worker("total-0")
        expect(card.get_by_role("listitem")).to_contain_text("1 restart")
    expect(card.get_by_role("listitem")).to_contain_text("no streams")


def test_a_server_with_a_key_and_only_a_handler_of_its_own(page, proxy_to, serve):
    key = "???>>>~~~a-long-enough-key"  # in base64 it has +, / and padding
    proxy = proxy_to(serve(TOTAL, env={"STREAMPROC_API_KEYS": key}))
    page.goto(proxy.url)
    field = page.get_by_label("Key", exact=True)
    for wrong, problem in [("wrong", "refused"), ("clé", "ASCII")]:
        give_key(page, wrong)
        expect(page.locator("#key-problem")).to_contain_text(problem)
    give_key(page, key)
    expect(page.locator("#health")).to_have_text("Healthy")
    page.reload()
    for name in ("tracking", "speech"):
        expect(page.get_by_text(f"streamproc serve {name}")).to_be_visible()
    expect(page.get_by_role("button", name="Use camera")).to_be_hidden()

    type_in(page.get_by_label("Options"), '{"start": 10}')
    frame, last = page.get_by_label("Frame, as JSON"), page.locator(".answers span").last
    for text, answer in [("1", "11"), ('"x"', "not a number"), (f'{{"echo": "{MARKUP}"}}', f'"{MARKUP}"')]:
        type_in(frame, text, "Enter")
        expect(last).to_have_text(answer)
    type_in(frame, "{", "Enter")
    expect(page.locator("#call .problem")).to_contain_text("not JSON")
    press(page, "Close stream")
    expect(last).to_have_text('{"total":11}')
    assert_no_markup(page)

    refusal = """import("./console/streamproc.js").then(({connect}) =>
      connect(undefined, {apiKey: "wrong"}).session("total", "a")).catch((error) => error.code)"""
    assert page.evaluate(refusal) == "unauthorized"
    assert not [request for request in proxy.requests if "key" in request]
    press(page, "Forget key")
    expect(field).to_be_focused()
    page.reload()
    expect(field).to_be_visible()


def test_the_manuals_example_runs_from_an_allowed_origin(browser, server, proxy_to):
    example = re.search(r"```js\n(.*?)```", (ROOT / "docs/other-clients.md").read_text(), re.DOTALL)[1]
    page = browser.new_page()
    page.goto(f"{proxy_to(server).url}healthz")  # any page on another port will do
    with page.expect_console_message(lambda line: line.text.startswith("person 1 ")):
        page.add_script_tag(content=example.replace("http://127.0.0.1:8765", server.http), type="module")
    page.close()
