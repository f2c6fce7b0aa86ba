"""Several handlers as one."""

import pytest

import streamproc
from streamproc._protocol.link import Spec
from streamproc._worker.loading import load, split_target, target_of
from streamproc.testing import CheckFailed, check_handler

released = []


class Total(streamproc.Handler):
    window = 8

    def open(self, start: int = 0):
        return start

    def decode(self, data):
        return {"decoded": data}

    @streamproc.batched(max_wait=600)
    def step(self, items):
        return items

    async def process(self, stream, frame):
        stream.state += frame["decoded"]
        return await self.step(stream.state) if frame["decoded"] > 100 else stream.state

    async def close(self, stream):
        return stream.state + 1

    def release(self, state):
        released.append(state)


class History(streamproc.Handler):
    def __init__(self, device, mark: str = ""):
        self.mark = mark

    def open(self, start: int = 0, keep: int = 10):
        if keep < 1:
            raise streamproc.BadOptions("keep is too small")
        return {"totals": [start], "keep": keep}

    @streamproc.batched(max_wait=600)
    def step(self, items):
        return items

    async def process(self, stream, total):
        if total == 13:
            raise streamproc.BadFrame("unlucky")
        if total == 14:
            raise KeyError("a bug")
        if total > 100:
            await self.step(total)
        stream.state["totals"] = [*stream.state["totals"], total][-stream.state["keep"] :]
        return [self.mark, stream.state["totals"], stream.input]


class Forgetful(History):
    def snapshot(self, state):
        return None

    def restore(self, snapshot):
        return self.open()


Both = streamproc.chain(Total, History)


@pytest.fixture(scope="module")
def client():
    with streamproc.local(Both, settings={"mark": "m"}) as client:
        yield client


def test_each_stage_has_its_state_and_gets_the_result_before_it_and_the_input(client):
    with client.session("both", options={"start": 1, "history.start": 7, "history": {"keep": 3}}) as session:
        assert list(session.map([2, 3])) == [["m", [7, 3], {"decoded": 2}], ["m", [7, 3, 6], {"decoded": 3}]]
    assert session.final == ["m", [3, 6, 7], None]


def test_a_frame_that_fails_in_a_later_stage_leaves_no_trace_in_an_earlier_one(client):
    with client.session("both") as session:
        outcomes = list(session.outcomes([1, 12, 13, 1]))
    assert [each.error and each.error.code for each in outcomes] == [None, "bad_frame", "handler_error", None]
    assert outcomes[-1].result[1] == [0, 1, 2]


def test_every_stage_is_batched_across_streams(client):
    sessions = [client.session("both") for _ in range(3)]
    for future in [session.submit(200) for session in sessions]:
        future.result()
    methods = client.status()["workers"][0]["methods"]
    assert {name: (each["batches"], each["items"]) for name, each in methods.items()} == {
        "total.step": (1, 3),
        "history.step": (1, 3),
    }
    for session in sessions:
        session.submit(-200)
    for session in sessions:
        session.close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kep": 1}, "did you mean 'keep'"),
        ({"histori.keep": 1}, "did you mean 'history.keep'"),
        ({"history.kep": 1}, "history: unknown option 'kep'"),
        ({"keep": "many"}, "history: the option 'keep'"),
        ({"keep": 1, "history.keep": 2}, "given twice"),
    ],
)
def test_a_wrong_option_is_named(client, options, words):
    with pytest.raises(streamproc.BadOptions, match=words):
        client.session("both", options=options)


def test_a_refusal_by_a_later_stage_releases_the_earlier(client):
    with pytest.raises(streamproc.BadOptions, match="history: keep is too small"):
        client.session("both", options={"start": 4242, "keep": 0})
    assert released.count(4242) == 1


def test_the_command_serves_a_chain_that_survives_kills(serve, tmp_path):
    chain = f"{__file__}:Total+{__file__}:History"
    server = serve(
        chain, "--state-dir", tmp_path, "--set", "total.history.mark=set", "--set", "total.snapshot_frames=2"
    )
    with streamproc.connect(server.url) as client, client.session("total") as session:
        list(session.map([1, 1, 1]))
        server.kill_worker()
        session.submit(1).result()
        server.kill()
        server.start()
        assert session.submit(1).result()[:2] == ["set", [0, 1, 2, 3, 4, 5]]


def test_serve_takes_a_chain_of_classes():
    handlers = {"twice": streamproc.chain(Total, again=Total)}
    with streamproc.serve(handlers, port=0) as server, streamproc.connect(server.url) as client:
        assert client.call("twice", 2, options={"start": 1, "again.start": 10}) == 13


def test_check_handler_covers_every_stage():
    check_handler(Both, [1, 2, 3])
    with pytest.raises(CheckFailed, match="snapshot leaves something out"):
        check_handler(streamproc.chain(Total, Forgetful), [1, 2, 3])


def test_targets_are_told_from_paths_with_a_plus(tmp_path):
    assert split_target("tracking+a.py:B") == ("tracking", "tracking+a.py:B")
    assert split_target("tracking+b=c++/a.py:B") == ("tracking", "tracking+b=c++/a.py:B")
    (path := tmp_path / "c++" / "a.py").parent.mkdir()
    path.touch()
    assert split_target(f"{path}:B") == ("b", f"{path}:B")
    assert split_target(f"x={path}:B") == ("x", f"{path}:B")
    assert list(streamproc.chain(f"{path}:B+speech", Both).stages) == ["b", "speech", "total", "history"]
    for text, words in [
        ("x=traking+speech", "did you mean 'tracking'"),
        ("speech+speech", "two stages are named"),
    ]:
        with pytest.raises(streamproc.SetupError, match=words):
            split_target(text)


class Wrapper(History):
    def __init__(self, device, **settings):
        super().__init__(device, **settings)

    def open(self, **options):
        options.pop("own", None)
        return super().open(**options)


def test_an_override_with_keywords_keeps_the_checks_and_may_take_names_of_its_own():
    with streamproc.local(Wrapper, settings={"mark": "12"}) as client:
        assert client.call("wrapper", 1, options={"own": 1, "keep": 1})[:2] == ["12", [1]]
        for options, words in [({"kep": 1}, "did you mean 'keep'"), ({"keep": "x"}, "the option 'keep'")]:
            with pytest.raises(streamproc.BadOptions, match=words):
                client.call("wrapper", 1, options=options)
    with pytest.raises(streamproc.SetupError, match="did you mean 'mark'"):
        streamproc.local(Wrapper, settings={"marc": "x"})


def test_a_trait_without_a_stages_name_is_the_whole_chains():
    assert load(Spec("both", Both, {"window": "256"})).window == 256
    assert load(Spec("both", Both, {"window": "256", "history.window": "100"})).window == 100


def test_a_stages_name_may_have_a_hyphen_as_a_handlers_may():
    chain = streamproc.chain("my-detector", "a.py:B")
    assert streamproc.chain(target_of(chain)).stages == chain.stages


def test_a_base_class_behind_handler_has_no_say_in_the_options():
    class File:
        def open(self, path): ...

    class Mixed(streamproc.Handler, File):
        async def process(self, stream, frame):
            return frame

    with streamproc.local(Mixed) as client:
        assert client.call("mixed", 1) == 1
