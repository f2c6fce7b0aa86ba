"""Gradients are off wherever a handler's code runs, unless it turns them on."""

import subprocess
import sys
import textwrap

import pytest
import torch

import streamproc
from streamproc.testing import check_handler

PLACES = {"init", "open", "decode", "process", "batch", "background", "thread", "snapshot"}


class Modes(streamproc.Handler):
    def __init__(self, learns=False):
        self.seen = {"init": torch.is_grad_enabled()}
        if learns:
            torch.set_grad_enabled(True)

    def note(self, place):
        self.seen[place] = torch.is_grad_enabled()

    def open(self):
        self.note("open")

    def decode(self, data):
        self.note("decode")

    def snapshot(self, state):
        self.note("snapshot")

    def restore(self, snapshot):
        pass

    async def process(self, stream, frame):
        self.note("process")
        await stream.run_in_thread(self.note, "thread")
        return {"slope": await self.slope(3.0), "seen": await self.aside(None)}

    @streamproc.batched
    def slope(self, items):
        with torch.enable_grad():
            inputs = torch.tensor(items, requires_grad=True)
            inputs.square().sum().backward()
        self.note("batch")
        return inputs.grad.tolist()

    @streamproc.batched(background=True)
    def aside(self, items):
        self.note("background")
        return [dict(self.seen) for _ in items]


@pytest.mark.parametrize("learns", [False, True])
def test_every_thread_has_the_handlers_mode_and_the_callers_keeps_its_own(learns):
    with streamproc.local(Modes, settings={"learns": learns}) as client:
        result = client.call("modes", 0)
        assert torch.is_grad_enabled()
    assert result == {"slope": 6.0, "seen": dict.fromkeys(PLACES, learns) | {"init": False}}


@pytest.mark.filterwarnings("ignore:.*top level")
@pytest.mark.parametrize(("learns", "callers"), [(False, True), (True, False)])
def test_a_check_on_the_callers_thread_has_the_handlers_mode_and_puts_the_callers_back(learns, callers):
    class Strict(Modes):
        async def process(self, stream, frame):
            await super().process(stream, frame)
            assert {mode for place, mode in self.seen.items() if place != "init"} == {learns}

    with torch.set_grad_enabled(callers):
        check_handler(Strict, [1, 2], settings={"learns": learns})
        assert torch.is_grad_enabled() == callers


def test_a_late_import_counts_in_the_call_that_makes_it_and_on_threads_that_began_before():
    program = """
        import sys
        import streamproc

        def mode():
            import torch
            return torch.is_grad_enabled()

        class Late(streamproc.Handler):
            async def process(self, stream, imports):
                if not imports:
                    return await self.aside(lambda: "torch" in sys.modules)
                return [await stream.run_in_thread(mode), mode(), await self.aside(mode)]

            @streamproc.batched(background=True)
            def aside(self, items):
                return [item() for item in items]

        with streamproc.local(Late, device="cpu") as client:
            print(client.call("late", False), client.call("late", True), mode())
        print(type(sys.modules["torch"].__spec__.loader).__name__)
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert printed.splitlines() == ["False [False, False, False] True", "SourceFileLoader"]
