import asyncio
import itertools
import random

import numpy as np
import pytest

import streamproc
from tests.engine.tools import SCRIPTED, open_all


def test_64_streams_with_random_decode_delays_stay_in_order_and_on_their_workers(pair):
    async def stream(client, number):
        delays = random.Random(number)
        frames = [{"decode_seconds": delays.choice([0] * 15 + [0.001])} for _ in range(200)]
        async with client.session("scripted", f"camera-{number}") as session:
            return [result async for result in session.map(frames)]

    async def main():
        async with streamproc.connect_async(pair.url) as client:
            return await asyncio.gather(*(stream(client, number) for number in range(64)))

    streams = asyncio.run(main())
    for results in streams:
        assert results[-1]["seen"] == list(range(200))
        # A worker that has finished its own streams may be given some of the other's.
        assert len(list(itertools.groupby(result["pid"] for result in results))) <= 3
    assert len({results[0]["pid"] for results in streams}) == 2


def test_a_result_of_an_array_an_integer_and_text_arrives_intact(client):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4).T
    array, number, text, keyed = client.call("scripted", {"echo": [matrix, 2**40, "naïve 字", {1: b"\0"}]})
    assert array.dtype == np.float32
    assert np.array_equal(array, matrix)
    assert (number, text, keyed) == (2**40, "naïve 字", {1: b"\0"})


def test_frames_of_megabytes_arrive_intact(client):
    images = np.random.default_rng(0).integers(0, 256, (40, 480, 640, 3), np.uint8)
    with client.session("scripted") as session:
        assert np.array_equal(list(session.map({"echo": image} for image in images)), images)


def test_options_reach_open_and_close_gives_the_final_result(client):
    with client.session("scripted", "a/b c?ü", options={"start": 10}) as session:
        assert session.submit(5).result()["total"] == 15
        assert client.status()["workers"][0]["stream_ids"] == ["a/b c?ü"]
    assert session.final == {"total": 15}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strat": 1}, streamproc.BadOptions, "unknown option 'strat'; did you mean 'start'"),
        ({"start": "one"}, streamproc.BadOptions, "'start': Expected `int`, got `str`"),
        ({"fail": "open"}, streamproc.HandlerError, "KeyError: 'no such camera'"),
        ({"fail": "save"}, streamproc.HandlerError, "cannot be saved .*lock.*recoverable = False"),
    ],
)
def test_a_refused_open_names_the_cause(client, options, error, message):
    with pytest.raises(error, match=message):
        client.session("scripted", options=options)


def test_an_unknown_handler_lists_those_there_are(client):
    with pytest.raises(streamproc.UnknownHandler, match="scripted"):
        client.session("scripts")


def test_an_exception_in_close_arrives_after_the_last_result(client):
    session = client.session("scripted", options={"fail": "close"})
    future = session.submit(1)
    with pytest.raises(streamproc.HandlerError, match="OSError: cannot flush"):
        session.close()
    assert future.result()["total"] == 1


def test_partials_come_in_order_before_the_result(client, gate):
    with client.session("scripted") as session:
        future = session.submit({"emit": ["a", "b"], "gate": gate.path})
        partials = future.partials()
        assert [next(partials), next(partials)] == [
            streamproc.Partial(0, 0, "a"),
            streamproc.Partial(1, 0, "b"),
        ]
        assert not future.done()
        gate.open()
        assert list(partials) == []


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_awaiting_asyncio_is_an_error_that_says_so(client, seconds):
    with pytest.raises(streamproc.HandlerError, match="may await only its @batched methods"):
        client.call("scripted", {"foreign": seconds})


def test_work_on_a_thread_holds_up_no_other_stream(client, stack, gate):
    slow, other = open_all(stack, client, 2)
    future = slow.submit({"thread_gate": gate.path})
    gate.wait_until_reached()
    assert other.submit(3).result()["total"] == 3
    assert not future.done()
    gate.open()


def test_frames_are_decoded_while_the_model_runs(client, stack, new_gate):
    first, second = open_all(stack, client, 2)
    model, decoder = new_gate(), new_gate()
    running = first.submit({"gate": model.path})
    model.wait_until_reached()
    second.submit({"decode_gate": decoder.path})
    decoder.wait_until_reached()
    assert not running.done()
    model.open()
    decoder.open()


def test_a_client_that_leaves_during_a_model_call_disturbs_nobody(client, gate):
    with client.session("scripted") as stays:
        with pytest.raises(KeyboardInterrupt), client.session("scripted", options={"tag": "left"}) as leaves:
            future = stays.submit({"patient": 1, "add": 1})
            leaves.submit({"patient": 1, "gate": gate.path})
            gate.wait_until_reached()
            raise KeyboardInterrupt
        gate.open()
        assert (future.result()["total"], future.result()["batch"]) == (1, 2)
        assert stays.submit({"patient": 1, "count": "left"}).result()["held"] == 0


def test_only_its_own_stream_notices_a_frame_that_cannot_be_decoded(client, stack):
    unlucky, other = open_all(stack, client, 2)
    future = other.submit(7)
    outcomes = list(unlucky.outcomes([1, {"fail": "decode"}, 1]))
    assert [outcome.result and outcome.result["total"] for outcome in outcomes] == [1, None, 2]
    assert isinstance(outcomes[1].error, streamproc.BadFrame)
    assert (str(outcomes[1].error), outcomes[1].error.seq) == ("the image is cut off", 1)
    assert future.result()["total"] == 7


def test_a_second_client_cannot_take_an_attached_stream(client):
    with client.session("scripted", "gate-3") as session:
        with pytest.raises(streamproc.StreamBusy):
            client.session("scripted", "gate-3")
        assert session.submit(1).result()["total"] == 1


def test_a_lossless_handler_refuses_live_mode():
    client = streamproc.local(SCRIPTED, settings={"lossless": True})
    with client, pytest.raises(streamproc.BadOptions, match="refuses live mode"):
        client.session("scripted", mode="live")


def test_closing_the_embedded_client_releases_every_state():
    released = []

    class Holder(streamproc.Handler):
        def open(self, name):
            return name

        async def process(self, stream, frame):
            return frame

        def release(self, state):
            released.append(state)

    with pytest.raises(KeyError), streamproc.local(Holder) as client:
        client.session("holder", options={"name": "closed"}).close()
        client.session("holder", options={"name": "left open"})
        raise KeyError
    assert released == ["closed", "left open"]
