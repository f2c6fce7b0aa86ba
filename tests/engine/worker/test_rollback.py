import pytest

import streamproc
from tests.engine.tools import SCRIPTED, deliver, open_all


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        ("raise", streamproc.HandlerError, "^ValueError: broken"),
        ("batch", streamproc.HandlerError, "^ArithmeticError: poisoned$"),
        ("unsendable", streamproc.HandlerError, "object cannot be sent"),
        ("refuse", streamproc.BadFrame, "^not this one$"),
    ],
)
def test_a_failed_frame_leaves_no_trace(client, fail, error, message):
    with client.session("scripted") as session:
        futures = [session.submit(frame) for frame in (1, {"add": 100, "fail": fail}, 2)]
        with pytest.raises(error, match=message):
            futures[1].result()
        assert (futures[2].result()["total"], futures[2].result()["seen"]) == (3, [0, 2])


def test_a_cancel_undoes_a_frame_that_has_changed_the_state(client):
    with client.session("scripted") as session:
        session.submit(1)
        future = session.submit({"add": 100, "emit": ["started"], "spin": True})
        next(future.partials())
        future.cancel()
        with pytest.raises(streamproc.Cancelled):
            future.result()
        assert session.submit(2).result()["total"] == 3


def test_a_deadline_undoes_a_frame_and_passes_for_one_that_waits(client):
    with client.session("scripted") as session:
        running = session.submit({"add": 100, "spin": True}, timeout=0.1)
        waiting = session.submit(10, timeout=0.01)
        for future in (running, waiting):
            with pytest.raises(streamproc.DeadlineExceeded):
                future.result()
        assert session.submit(2, timeout=1000).result()["total"] == 2


def test_a_cancel_after_the_answer_changes_nothing(client):
    with client.session("scripted") as session:
        future = session.submit(1)
        future.result()
        future.cancel()
        assert session.submit(1).result()["total"] == 2


def test_cancels_leak_no_state_and_free_none_twice(client, stack):
    session, neighbour = open_all(stack, client, 2, options={"tag": "rows"})
    for _ in range(20):
        future = session.submit({"emit": [0], "spin": True})
        next(future.partials())
        future.cancel()
    session.submit(0).result()
    assert neighbour.submit({"count": "rows"}).result()["held"] == 2
    session.close()
    assert neighbour.submit({"count": "rows"}).result()["held"] == 1


def test_a_state_is_not_released_while_a_thread_uses_it(client, stack, gate):
    session, neighbour = open_all(stack, client, 2, options={"tag": "busy"})
    future = session.submit({"thread_gate": gate.path, "spin": True})
    gate.wait_until_reached()
    future.cancel()
    assert [result["held"] for result in neighbour.map([{"count": "busy"}] * 20)] == [2] * 20
    assert not future.done()
    gate.open()
    with pytest.raises(streamproc.Cancelled):
        future.result()


def test_a_replayed_frame_sees_the_same_seed_skipped_and_backlog(client, gate, new_gate):
    with client.session("scripted", mode="live") as session:
        session.submit({"gate": gate.path})
        gate.wait_until_reached()
        for number in range(9):
            session.submit(0, keep=number % 3 == 0)
        last = deliver(session, {}, new_gate(), keep=True)
        gate.open()
        before = last.result()["loads"]
        session.submit({"fail": "raise"}, keep=True)
        after = session.submit(0).result()["loads"]
    assert after[:-1] == before[-9:]
    assert any(load["skipped"] for load in before)
    assert any(load["backlog"] for load in before)
    assert len({load["seed"] for load in after}) == len(after)


def test_a_cancelled_coroutine_runs_its_finally_before_release():
    events = []

    class Generate(streamproc.Handler):
        async def process(self, stream, frame):
            try:
                stream.emit(0)
                while True:
                    await self.step(0)
            finally:
                events.append("finally")

        @streamproc.batched
        def step(self, items):
            return items

        def release(self, state):
            events.append("release")

    with streamproc.local(Generate) as client, client.session("generate") as session:
        future = session.submit(0)
        next(future.partials())
        future.cancel()
    assert events == ["finally", "release", "release"]


@pytest.fixture
def unrecoverable():
    with streamproc.local(SCRIPTED, settings={"recoverable": False}) as client:
        yield client


def test_without_snapshots_any_state_will_do_and_a_started_frame_runs_on(unrecoverable, gate, new_gate):
    with unrecoverable.session("scripted", options={"fail": "save"}) as session:
        future = session.submit({"gate": gate.path, "add": 1, "echo": "finished"})
        queued = session.submit(10)
        gate.wait_until_reached()
        future.cancel()
        queued.cancel()
        deliver(session, {"echo": None}, new_gate())
        gate.open()
        assert future.result() == "finished"
        with pytest.raises(streamproc.Cancelled):
            queued.result()
    assert session.final == {"total": 1}


@pytest.mark.parametrize("fail", ["raise", "crash"])
def test_without_snapshots_an_exception_or_a_crash_loses_the_session(unrecoverable, fail):
    with (
        unrecoverable.session("scripted") as session,
        pytest.raises(streamproc.SessionLost, match="not recov"),
    ):
        list(session.outcomes([1, {"fail": fail}, 1]))


def test_a_camera_may_ask_to_reopen_a_lost_session(unrecoverable):
    with unrecoverable.session("scripted", on_lost="reopen") as session:
        first_uid = session.uid
        assert session.submit(5).result()["total"] == 5
        with pytest.raises(streamproc.Dropped):
            session.submit({"fail": "crash"}).result()
        assert session.submit(1).result()["total"] == 1
        assert session.uid != first_uid
