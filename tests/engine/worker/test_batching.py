import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamproc
from tests.engine.tools import SCRIPTED, open_all


@pytest.mark.parametrize("jobs", [4, 16])
def test_every_lazy_caller_returns_with_fewer_threads_than_jobs(jobs):
    def job(length):
        with client.session("scripted") as session:
            return [result["total"] for result in session.map(1 for _ in range(length))]

    lengths = [random.Random(index).randrange(100) for index in range(jobs - 1)] + [0]
    settings = {"model.max_size": 4, "model.max_wait": 0.001}
    with streamproc.local(SCRIPTED, settings=settings) as client, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(job, lengths)) == [list(range(1, length + 1)) for length in lengths]


def test_ten_requests_of_eight_images_make_one_call_of_eighty(client, stack):
    requests = [[f"{request}-{image}" for image in range(8)] for request in range(10)]
    sessions = open_all(stack, client, 10)
    futures = [session.submit({"images": images}) for session, images in zip(sessions, requests, strict=True)]
    for future, images in zip(futures, requests, strict=True):
        assert future.result()["images"] == [[image, 80] for image in images]


def test_a_large_map_is_split_over_batches_and_rejoined(client):
    outputs = client.call("scripted", {"images": list(range(200))})["images"]
    assert outputs == [[image, 80 if image < 160 else 40] for image in range(200)]
    assert client.call("scripted", {"images": []})["images"] == []


def test_twelve_staggered_cameras_fill_one_batch(client, stack):
    futures = []
    for session in open_all(stack, client, 12):
        futures.append(session.submit({"patient": 1, "emit": ["arrived"]}))
        next(futures[-1].partials())  # so each is queued before the next is sent
    assert [future.result()["batch"] for future in futures] == [12] * 12


def test_a_stalled_camera_holds_a_batch_no_longer_than_max_wait(stack):
    client = stack.enter_context(streamproc.local(SCRIPTED, settings={"patient.max_wait": 0.01}))
    moving, _stalled = open_all(stack, client, 2)
    assert moving.submit({"patient": 1}).result()["batch"] == 1


def test_items_of_different_keys_never_share_a_batch(client, stack):
    sessions = open_all(stack, client, 5)
    futures = [session.submit({"patient": key}) for session, key in zip(sessions, "aabab", strict=True)]
    for session in sessions:
        session.end()
    assert [future.result()["batch"] for future in futures] == [3, 3, 2, 3, 2]


def test_a_poisoned_item_fails_alone(client, stack):
    sessions = open_all(stack, client, 8)
    frames = [{"patient": 1, "add": 1, "fail": "batch" if index == 5 else None} for index in range(8)]
    futures = [session.submit(frame) for session, frame in zip(sessions, frames, strict=True)]
    with pytest.raises(streamproc.HandlerError, match="ArithmeticError: poisoned"):
        futures.pop(5).result()
    assert [future.result()["total"] for future in futures] == [1] * 7
    assert sessions[5].submit(0).result()["total"] == 0


def test_halving_absorbs_out_of_memory(client, stack):
    futures = [session.submit({"patient": 1, "fits": 3}) for session in open_all(stack, client, 8)]
    assert [future.result()["batch"] for future in futures] == [2] * 8


def test_a_wrong_number_of_outputs_names_the_method_and_both_counts(client):
    with pytest.raises(streamproc.HandlerError, match="miscount returned 2 outputs for 3 items"):
        client.call("scripted", {"miscount": [1, 2, 3]})


def test_a_fault_in_a_generator_of_outputs_is_that_items_alone():
    class Lazy(streamproc.Handler):
        async def process(self, stream, frame):
            return await self.invert(frame)

        @streamproc.batched(max_size=3, max_wait=600)
        def invert(self, items):
            return (1 / item for item in items)

    with streamproc.local(Lazy) as client:
        sessions = [client.session("lazy") for _ in range(3)]
        one, zero, two = [session.submit(item) for session, item in zip(sessions, [1, 0, 2], strict=True)]
        assert (one.result(), two.result()) == (1, 0.5)
        with pytest.raises(streamproc.HandlerError, match="ZeroDivisionError"):
            zero.result()


def test_endless_streams_starve_nobody(stack):
    client = stack.enter_context(streamproc.local(SCRIPTED, settings={"model.max_size": 2}))
    *hogs, late = open_all(stack, client, 5)
    spinning = [hog.submit({"spin": True, "emit": [0]}) for hog in hogs]
    for future in spinning:
        next(future.partials())
    assert [result["total"] for result in late.map([1, 1, 1])] == [1, 2, 3]
    for future in spinning:
        future.cancel()


def test_batches_stay_full_while_500_clients_come_and_go(stack):
    client = stack.enter_context(streamproc.local(SCRIPTED))
    sessions = [client.session("scripted") for _ in range(25)]
    sizes = []
    for _ in range(95):
        futures = [session.submit({"patient": 1}) for session in sessions]
        sizes += [future.result()["batch"] for future in futures]
        for _ in range(5):
            sessions.pop(0).close()
            sessions.append(client.session("scripted"))
    assert set(sizes) == {25}
