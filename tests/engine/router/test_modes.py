import itertools
import threading

import streamproc
from tests.engine.tools import SCRIPTED, deliver


def test_a_camera_five_times_faster_than_the_model_stays_two_steps_behind(client, new_gate):
    """Each step lasts for five frames."""
    futures = []

    def capture(step):
        futures.append(deliver(session, {"gate": step.path}, new_gate()))

    steps = [new_gate() for _ in range(11)]
    with client.session("scripted", mode="live") as session:
        capture(steps[0])
        for step, following in itertools.pairwise(steps):
            step.wait_until_reached()
            for _ in range(5):
                capture(following)
            step.open()
        steps[-1].open()

    results, dropped = {}, 0
    for future in futures:
        try:
            results[future.seq] = future.result()
        except streamproc.Dropped:
            dropped += 1
    assert list(results) == list(range(0, 51, 5))  # always the newest frame when a step begins
    assert len(results) + dropped == 51
    assert [result["skipped"] for result in results.values()] == [0] + [4] * 10


def test_lossless_mode_answers_all_300_frames_and_slows_the_sender(client, gate):
    pulled, window_is_full = [], threading.Event()

    def camera():
        for number in range(300):
            pulled.append(number)
            if len(pulled) == 64:
                window_is_full.set()
            yield {"add": 1, "gate": gate.path}

    def hold_the_model():
        gate.wait_until_reached()
        window_is_full.wait()
        client.status()
        ahead.append(len(pulled))
        gate.open()

    ahead = []
    threading.Thread(target=hold_the_model).start()
    with client.session("scripted") as session:
        for number, result in enumerate(session.map(camera())):
            assert result["total"] == number + 1
            assert len(pulled) <= number + 1 + 64
    assert (ahead, session.final) == ([64], {"total": 300})


def test_outcomes_pair_each_result_with_its_own_frame_through_drops(client, gate):
    def camera():
        yield {"echo": 0, "gate": gate.path}
        gate.wait_until_reached()
        yield from ({"echo": number} for number in range(1, 100))
        gate.open()

    with client.session("scripted", mode="live") as session:
        outcomes = list(session.outcomes(camera()))
    assert [outcome.frame["echo"] for outcome in outcomes] == list(range(100))
    assert all(outcome.dropped or outcome.result == outcome.frame["echo"] for outcome in outcomes)
    assert outcomes[-1].result == 99
    assert any(
        outcome.dropped and outcome.seq is None for outcome in outcomes
    )  # by the client, at its window


def test_a_live_sender_never_blocks_and_its_drops_are_counted(gate):
    client = streamproc.local(SCRIPTED, settings={"window": 1})
    with client, client.session("scripted", mode="live") as session:
        session.send({"gate": gate.path})
        gate.wait_until_reached()
        for _ in range(1000):
            session.send(1)
        gate.open()
        session.end()
        _, last, final = session.results()
    assert (last["skipped"], last["seen"], final) == (999, [0, 1], {"total": 1})


def test_a_kept_frame_is_never_dropped(client, gate):
    with client.session("scripted", mode="live") as session:
        session.submit({"gate": gate.path})
        gate.wait_until_reached()
        click = session.submit(1000, keep=True)
        for _ in range(200):
            session.submit(0)
        gate.open()
        assert click.result()["total"] == 1000
