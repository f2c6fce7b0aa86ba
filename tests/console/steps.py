"""What the page's tests do and look for."""

import re
from urllib.parse import urlencode

import pytest

expect = pytest.importorskip("playwright.sync_api").expect

# Where the white square and the coloured box begin and end, in the picture's pixels, on one row of a canvas.
EDGES = """(canvas, [width, height, row]) => {
  const scale = Math.min(canvas.width / width, canvas.height / height);
  const [left, top] = [(canvas.width - width * scale) / 2, (canvas.height - height * scale) / 2];
  const {data} = canvas.getContext("2d").getImageData(left, top + row * scale, width * scale, 1);
  const pixels = Array.from({length: data.length / 4}, (_, at) => data.subarray(4 * at, 4 * at + 3));
  const isWhite = (pixel) => Math.min(...pixel) > 220;
  const isColoured = (pixel) => Math.max(...pixel) - Math.min(...pixel) > 60;
  return [isWhite, isColoured].map((is) =>
    pixels.some(is) ? [pixels.findIndex(is) / scale, pixels.findLastIndex(is) / scale] : null);
}"""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def handler_card(page, name):
    return page.locator(".handler", has=page.get_by_role("heading", name=name, exact=True))


def assert_no_markup(page):
    expect(page.locator("main img")).to_have_count(0)


def type_in(field, text, *keys):
    """With real key presses, which Playwright's own way of filling a field skips."""
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)
    expect(field).to_have_value(text)
    for key in keys:
        field.press(key)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def send(page, frame):
    type_in(page.get_by_label("Frame, as JSON"), frame, "Enter")


def give_key(page, key):
    type_in(page.get_by_label("Key", exact=True), key, "Enter")


def watch(page, server, handler, name):
    """Returns the card, once the server has the viewer."""
    page.goto(f"{server.http}/#{urlencode({'handler': handler, 'id': name})}")
    card = page.locator("#watch")
    expect(card.locator(".state")).to_have_text(re.compile("^(Live|No |Failing|Recent)"))
    return card


def saved(page, where, name):
    """The name and the path of the file that a button saves."""
    with page.expect_download() as download:
        press(where, name)
    return download.value.suggested_filename, download.value.path()


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
