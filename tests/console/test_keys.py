"""Changing, losing and guessing the API key."""

import re

import pytest

import streamproc
from streamproc._gateway.access import WRONG_KEYS_PER_MINUTE
from tests.console.handlers import TOTAL
from tests.console.steps import expect, give_key, press, saved, send
from tests.servers import Server

FIRST, OTHER, ADMIN = (f"{name}-key-of-some-length" for name in ("first", "other", "admin"))


@pytest.fixture(scope="module")
def locked(browser):
    keys = {"STREAMPROC_API_KEYS": f"{FIRST},{OTHER}", "STREAMPROC_ADMIN_KEYS": ADMIN}
    server = Server("speech=tests.console.handlers:Tones", TOTAL, env=keys)
    yield server
    server.kill()


def everything_kept(page):
    return page.content() + page.url + page.evaluate("JSON.stringify(sessionStorage)")


@pytest.mark.parametrize("how", ["revoked", pytest.param("forgotten", marks=pytest.mark.slow)])
def test_the_next_key_finds_nothing_of_the_last(page, locked, how):
    with streamproc.connect(locked.url, api_key=FIRST) as client, client.session("total", "hidden-door"):
        page.goto(locked.http)
        give_key(page, FIRST)
        press(page, "Speak")
        send(page, '{"echo": "secret"}')
        page.get_by_role("link", name="hidden-door").click()
        press(page, "Export")
        expect(page.locator(".exported")).to_contain_text("needs an admin key")
        expect(page.locator("#speech .finals span").first).to_be_visible()
        if how == "forgotten":
            press(page, "Forget key")
        else:
            page.route("**/v1/status", lambda route: route.fulfill(status=401), times=1)
            name, path = saved(page, page.locator("#key-form"), "Save text")
            assert name == "transcript.txt" and "Hz" in path.read_text()
        give_key(page, OTHER)
        expect(page.get_by_text("No streams yet")).to_be_visible()
        assert not re.search(f"secret|Hz|microphone-|hidden-door|{FIRST}", everything_kept(page))
        assert "stream" not in page.locator("#totals").inner_text()
        expect(page.get_by_label("Frame, as JSON")).to_have_value("")


def test_too_many_tries_are_told_and_an_admin_then_exports_from_a_link(page, locked):
    page.goto(locked.http)
    with streamproc.connect(locked.url, api_key=FIRST) as client, client.session("total", "door") as session:
        session.submit(1).result()
        with streamproc.connect(locked.url, api_key=ADMIN) as admin:
            (stream,) = admin.streams("total", search="door")
        page.goto(f"{locked.http}/#handler=total&id=door&space={stream['space']}")
        while "Too many tries" not in page.locator("#key-problem").inner_text():
            # The count starts again each minute, which may be between these tries and the page's.
            for _ in range(WRONG_KEYS_PER_MINUTE):
                locked.get("/v1/status", headers={"Authorization": "Bearer wrong"})
            with page.expect_response("**/v1/status"):
                give_key(page, "wrong")
            expect(page.locator("#key-problem")).not_to_be_empty()
        expect(page.locator("#health")).to_have_text("Locked")
        page.reload()
        give_key(page, ADMIN)
        name, path = saved(page, page, "Export")
    assert name == "door.export" and stream["uid"].encode() in path.read_bytes()
