"""Adopting, watching and listing streams, through the SDK."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

import streamproc
from streamproc._client import viewer
from tests.engine.tools import SCRIPTED
from tests.servers import cli, eventually


def test_a_detached_stream_is_adopted_with_its_state_and_options(client):
    with client.session("scripted", "door", options={"start": 10}, adopt=True) as first:
        assert (first.adopted, first.options) == (False, {"start": 10})
        futures = [first.submit(1) for _ in range(3)]
        with pytest.raises(streamproc.StreamBusy):
            client.session("scripted", "door", adopt=True)
        first.detach()
        assert [future.result(0)["total"] for future in futures] == [11, 12, 13]
    with client.session("scripted", "door", options={"start": 0}, adopt=True) as second:
        assert (second.adopted, second.options, second.uid) == (True, {"start": 10}, first.uid)
        future = second.submit(1)
        assert (future.seq, future.result()["total"]) == (3, 14)
    assert second.final == {"total": 14}


def test_a_detach_that_times_out_leaves_its_frames_to_the_server(client, gate):
    with client.session("scripted", "slow") as first:
        future = first.submit({"add": 5, "gate": gate.path})
        gate.wait_until_reached()
        first.detach(timeout=0)
        with pytest.raises(streamproc.Cancelled, match="detached"):
            future.result()
    gate.open()
    assert client.session("scripted", "slow", adopt=True).close() == {"total": 5}


def test_adopting_needs_an_id(client):
    with pytest.raises(streamproc.BadOptions, match="needs the ID"):
        client.session("scripted", adopt=True)


def test_a_viewer_gets_each_outcome_with_its_frame_and_then_the_final_result(client):
    with client.session("scripted", "a/b é", options={"start": 1}) as session:
        session.submit(1).result()
        watch = client.watch("scripted", "a/b é", frames=True)
        assert (watch.uid, watch.options) == (session.uid, {"start": 1})
        session.submit(2)
        session.submit({"fail": "refuse"})
    good, bad = watch
    assert (good.seq, good.frame, good.result["total"], good.skipped) == (1, 2, 4, 0)
    assert (bad.seq, type(bad.error), watch.final) == (2, streamproc.BadFrame, {"total": 4})


def test_a_slow_viewer_keeps_the_newest_and_says_what_it_skipped(client, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_UNREAD_BYTES", 50_000)
    with client.session("scripted", "busy") as session:
        watch = client.watch("scripted", "busy", frames=True)
        for _ in range(30):
            session.submit({"padding": bytes(10_000)}).result()
    eventually(lambda: watch.final)
    seen = [(outcome.seq, outcome.skipped) for outcome in watch]
    assert seen == [(26, 26), (27, 0), (28, 0), (29, 0)] and watch.skipped == 26


def test_a_viewer_is_refused_or_ended_with_the_reason(client):
    with pytest.raises(streamproc.UnknownStream):
        client.watch("scripted", "nobody")
    with pytest.raises(ZeroDivisionError), client.session("scripted", "doomed"):
        watch = client.watch("scripted", "doomed")
        raise ZeroDivisionError
    with pytest.raises(streamproc.SessionLost, match="aborted"):
        next(watch)


def test_another_thread_can_close_a_viewer(client):
    with client.session("scripted", "quiet"):
        watch = client.watch("scripted", "quiet")
        threading.Thread(target=watch.close).start()
        assert list(watch) == []
        eventually(lambda: client.streams(search="quiet")[0]["viewers"] == 0)


def test_a_viewer_counts_what_it_missed_during_a_cut(server, proxy):
    with streamproc.connect(server.url) as sender, streamproc.connect(proxy.url) as client:
        session, watch = sender.session("scripted", "cut"), client.watch("scripted", "cut")
        session.submit(1).result()
        assert next(watch).seq == 0
        proxy.mute()
        session.submit(1).result()
        eventually(lambda: sender.streams(search="cut")[0]["viewers"] == 2)
        session.submit(1).result()
        outcome = next(watch)
        assert (outcome.seq, outcome.skipped) in ((2, 1), (1, 0))


def test_a_viewer_goes_on_through_a_restart(serve, tmp_path):
    server = serve(SCRIPTED, "--state-dir", tmp_path)
    with streamproc.connect(server.url) as client, client.session("scripted", "kept") as session:
        watch = client.watch("scripted", "kept")
        session.submit(1).result()
        assert next(watch).result["total"] == 1
        server.kill()
        server.start()
        eventually(lambda: client.streams()[0]["viewers"])
        session.submit(1).result()
        outcome = next(watch)
        assert (outcome.seq, outcome.skipped, outcome.result["total"]) == (1, 0, 2)


def test_streams_are_listed_across_pages(server, monkeypatch):
    monkeypatch.setattr("streamproc._client.remote._PAGE", 2)
    with streamproc.connect(server.url) as client:
        sessions = [client.session("scripted", f"Gate {number}&") for number in range(5)]
        assert [each["uid"] for each in client.streams("scripted", "gate ")] == [
            each.uid for each in sessions
        ]
        assert [each["id"] for each in client.streams(search="3&")] == ["Gate 3&"]
        assert client.streams("another") == []


@pytest.mark.parametrize("remote", [True, False])
def test_the_async_front(server, remote):
    async def main():
        async with (
            streamproc.connect_async(server.url) if remote else streamproc.local_async(SCRIPTED) as client
        ):
            first = await client.session("scripted", "async")
            async with client.watch("scripted", "async") as watch:
                await first.send(1)
                await first.detach()
                assert [each["attached"] for each in await client.streams(search="async")] == [False]
                async with client.session("scripted", "async", adopt=True) as second:
                    await second.send(2)
                return second.adopted, [outcome.result["total"] async for outcome in watch]

    assert asyncio.run(main()) == (True, [1, 3])


def test_the_command_lists_streams_and_prints_json_lines(server):
    command = [sys.executable, "-m", "streamproc", "watch", "scripted", "cli\x1b", "--frames"]
    with streamproc.connect(server.url) as client, client.session("scripted", "cli\x1b") as session:
        process = subprocess.Popen([*command, "--server", server.url], stdout=subprocess.PIPE)
        eventually(lambda: client.streams(search="cli")[0]["viewers"])
        rows = [line.split()[:3] for line in cli("watch", "--server", server.url).stdout.splitlines()]
        assert ["scripted", "cli\\x1b", "attached"] in rows
        session.submit(7)
        session.submit({"fail": "refuse"})
    result, error, closed = map(json.loads, process.communicate()[0].splitlines())
    assert (result["seq"], result["frame"], result["data"]["total"]) == (0, 7, 7)
    assert (error["code"], closed, process.returncode) == (
        "bad_frame",
        {"type": "closed", "data": {"total": 7}},
        0,
    )
