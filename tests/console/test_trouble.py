"""The console is never green over trouble, and helps to find its cause."""

import contextlib
import re
import signal

import pytest

import streamproc
from tests.console import clips
from tests.console.handlers import TOTAL
from tests.console.steps import EDGES, expect, handler_card, press_keys, saved, watch
from tests.servers import cli

WELL = {"state": "placed", "worker": "w", "attached": True, "lag": 0, "latency": 0.1, "results": 5}
WELL |= {"idle_seconds": 0.1, "failing": False, "last_error_seconds": None}
READY = {"healthy": True, "workers": [{"id": "w", "state": "ready"}], "handlers": {"h": {"waiting": 0}}}
JUDGE = """async ([judge, ...reports]) => {
  const {text, tone} = (await import("./console/health.js"))[judge](...reports);
  return [text, tone === "good"];
}"""


def test_only_evidence_of_results_is_green(page, server):
    page.goto(f"{server.http}/healthz")
    for change, text in [
        ({}, "Live"),
        ({"last_error_seconds": 3600}, "Live"),
        ({"last_error_seconds": 20}, "Recent errors"),
        ({"failing": True, "state": "asleep"}, "Failing"),
        ({"idle_seconds": 9.9}, "Live"),
        ({"idle_seconds": 10.4}, "No frames for 10 s"),
        ({"idle_seconds": 7300}, "No frames for 2 h"),
        ({"results": 0, "latency": None}, "No result yet"),
        ({"lag": 4}, "No result for 4 s"),
        ({"attached": False}, "Client away"),
        ({"state": "waiting", "worker": None}, "Waiting for a worker"),
    ]:
        assert page.evaluate(JUDGE, ["streamHealth", WELL | change, READY]) == [text, text == "Live"]
    for change, errored, text in [
        ({}, {"streams": [{"last_error_seconds": 3600}]}, "Healthy"),
        ({}, {"streams": [{"last_error_seconds": 20}]}, "1 stream had errors"),
        ({}, {"next": "more", "total": 120}, "120 streams had errors"),
        ({"workers": [{"state": "ready"}, {"state": "frozen"}]}, {}, "1 worker frozen"),
        ({"workers": [{"state": "ready"}, {"state": "starting"}]}, {}, "1 worker not ready"),
        ({"handlers": {"h": {"waiting": 2}}}, {}, "2 streams waiting"),
        ({"handlers": {"h": {"waiting": 0, "start_error": "no"}}}, {}, "1 worker cannot start"),
        ({"gateways": [{"state": "ready"}, {"state": "silent"}]}, {}, "1 gateway not ready"),
        ({"healthy": False}, {}, "Not ready"),
    ]:
        reports = READY | change, {"streams": []} | errored
        assert page.evaluate(JUDGE, ["serverHealth", *reports]) == [text, text == "Healthy"]


def test_a_camera_whose_frames_fail_shows_the_reason_and_the_frame(page, server, client):
    with client.session("tracking", "faulty") as session:
        card = watch(page, server, "tracking", "faulty")
        state = card.locator(".state")
        session.submit(clips.boxed(0)).result()
        expect(state).to_have_text("Live")
        with pytest.raises(streamproc.BadFrame):
            session.submit(clips.boxed(300) | {"detections": [[9, 9, 1, 1, 0.5, 0]]}).result()
        expect(state).to_have_text("Failing")
        expect(card.locator(".last-error")).to_have_text(re.compile(r"\d+ s ago · frame 1 .* is inverted"))
        session.submit(clips.boxed(10)).result()
        expect(state).to_have_text("Recent errors")
        failed = card.locator(".failed-frame")
        expect(failed).to_contain_text(re.compile(r"Frame 1 failed.*\[\[9,9,1,1,0.5,0\]\]", re.DOTALL))
        square, _ = failed.locator("canvas").evaluate(EDGES, [clips.WIDTH, clips.HEIGHT, 140])
        assert square == pytest.approx([300, 380], abs=3)

        # The viewer's connection is still open, but that says nothing about the stream.
        page.route(re.compile(r"/v1/streams\?(?!errors)"), lambda route: route.abort())
        expect(state).to_have_text("Unknown")
        expect(page.locator("tbody tr", has_text="faulty").locator(".state")).to_have_text("Unknown")


def test_the_one_failing_stream_of_a_hundred_is_found_timed_and_exported(page, server, client):
    name = "zz/../a b"
    with contextlib.ExitStack() as stack:
        for number in range(99):
            stack.enter_context(client.session("total", f"well-{number}"))
        with client.session("total", name) as session:
            session.submit({"sleep": 0.2}).result()
            with pytest.raises(streamproc.BadFrame):
                session.submit("bad").result()
        page.goto(server.http)
        expect(page.locator("#health")).to_have_text(re.compile(r"\d streams? failing"))
        expect(page.locator(".range")).to_contain_text("50 of")
        press_keys(page, "/", "Tab", "Tab", "Space")
        row = page.locator("tbody tr", has_text=name)
        expect(row).to_have_text(re.compile(r"Failedbad_frame: not a number.*\d+ s ago"))
        expect(page.locator("tbody a", has_text="well-")).to_have_count(0)
    row.get_by_role("link").press("Enter")
    card = page.locator("#watch")
    expect(card.locator(".state")).to_have_text("Failed")
    expect(card.locator(".problem:not(:empty)")).to_have_text([re.compile("^Last error.*not a number")])
    for where in card, handler_card(page, "total"):
        expect(where.locator(".timing li")).to_contain_text(["queue", "decode", "process", "model"])
    expect(card.locator("li.of-model")).to_have_text(re.compile(r"model (\d{2,3} ms|[\d.]+ s)"))
    file_name, path = saved(page, card, "Export")
    assert file_name == "zz_.._a_b.export"
    expect(card.locator(".exported")).to_contain_text(f"streamproc replay {file_name} total=")
    assert "not a number" in (done := cli("replay", path, TOTAL)).stdout + done.stderr


@pytest.mark.slow
def test_a_silent_sender_and_a_frozen_server_are_not_live(page, serve):
    server = serve(TOTAL)
    with streamproc.connect(server.url) as client, client.session("total", "quiet") as session:
        session.submit(1).result()
        card = watch(page, server, "total", "quiet")
        expect(page.locator("main .state", has_text=re.compile(r"No frames for \d+ s"))).to_have_count(2)
        expect(card).to_contain_class("stalled")
        session.submit(1).result()
        expect(card.locator(".state")).to_have_text("Live")
        expect(page.locator("#health")).to_have_text("Healthy")
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#server-problem")).to_contain_text("does not answer")
            expect(page.locator(":is(.top, .operations) [data-tone=good]")).to_have_count(0)
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#health")).to_have_text("Healthy")
