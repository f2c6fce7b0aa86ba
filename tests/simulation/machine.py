"""The hypothesis state machine: each rule is one event, and then some steps of the world."""

import contextlib
import inspect
import os
import random
from collections import Counter

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from streamproc._router.limits import Limits
from tests.simulation.ledger import BAD, GOOD
from tests.simulation.process import POINTS
from tests.simulation.world import Setup, World

LONG = os.environ.get("STREAMPROC_SIMULATION") == "long"
MAX_CLIENTS = 6

_MOSTLY = [True, True, True, True, False]
_SETUPS = {
    "workers": [1, 2, 3],
    "stored": _MOSTLY,
    "decodes": [False, True],
    "background": [False, True],
    "recoverable": [True] * 9 + [False],
    "window": [4, 1, 2, 8],
    "max_streams": [6, 2],
    "snapshot_frames": [5, 1, 3, 50],
    "sleep_seconds": [60, 0.01],
    "limits": [Limits(), Limits(window_bytes=2 * World.FRAME_BYTES)],
}
#: The values of the rules' arguments, by name.
_ARGUMENTS = {
    "steps": [30, 0, 3, 10, 100],
    "count": [1, 3, 6],
    "timeout": [0.003, 0.0, 0.01, 5.0],
    "server_dies": ["after", "before", None, None],
    "pause": [0, 3],
    "noticed_by": ["client", "server"],
    "frozen_seconds": [0.6, 2, 11],
    "seconds": [0.5, 61, 601],
    "window": _SETUPS["window"],
    "recoverable": _MOSTLY,
    "patience": [500, 5],
} | {name: [False, True] for name in ("dies", "lingers", "library", "lands")}
setups = st.builds(
    Setup, st.integers(0, 2**32), **{key: st.sampled_from(each) for key, each in _SETUPS.items()}
)


def event(method):
    names = list(inspect.signature(method).parameters)[1:]
    return rule(**{name: st.sampled_from(_ARGUMENTS[name]) for name in names})(method)


class Machine(RuleBasedStateMachine):
    """Hypothesis picks the events. Whom they befall is left to the world's seeded generator."""

    def __init__(self, reached=None):
        super().__init__()
        self.reached = reached
        self._exits = contextlib.ExitStack()
        #: False while a rule runs, so that a failure is not buried under a second one.
        self.sound = False

    @initialize(setup=setups)
    def start(self, setup):
        self.world = self._exits.enter_context(World(setup, self.reached))
        for _ in range(2):
            self._open()
        self._then(40)

    def teardown(self):
        with self._exits:
            if self.sound:
                self.world.finish()

    def _then(self, steps):
        """Every open stream has traffic, so that faults meet frames in flight."""
        world, self.sound = self.world, False
        if not world.active():
            self._open()
        for client in world.active():
            while len(client.script) < 3 and not client.wants_to_end:
                kinds = GOOD if world.random.random() < 0.93 else list(BAD)
                client.script.append((world.random.choice(kinds), None, world.random.random() < 0.2))
        world.run(steps)
        self.sound = True

    def _open(self, id=None):
        chance = self.world.random.random
        if len(self.world.active()) < MAX_CLIENTS:
            self.world.open(id, live=chance() < 0.35, reopen=chance() < 0.3, ballast=300 * (chance() < 0.3))

    def _some(self, things):
        """One of them, or none if there are none."""
        return self.world.random.sample(list(things), min(1, len(things)))

    def _send(self, kinds, timeout=None):
        for client in self._some([each for each in self.world.active() if not each.wants_to_end]):
            client.script.extendleft((kind, timeout, False) for kind in reversed(kinds))

    # Users

    @event
    def open(self, steps):
        self._open()
        self._then(steps)

    @event
    def open_the_same_id(self, steps):
        for client in self._some(self.world.clients):
            self._open(client.id)
        self._then(steps)

    @event
    def send(self, count, steps):
        self._send(self.world.random.choices([*GOOD, *BAD], k=count))
        self._then(steps)

    @event
    def send_with_a_timeout(self, timeout, steps):
        for client in self.world.active():
            if not client.wants_to_end:
                client.script.appendleft((self.world.random.choice(GOOD), timeout, False))
        self._then(steps)

    @event
    def cancel(self, steps):
        for _ in range(3):
            self.world.cancel()
            self._then(steps // 3)

    @event
    def close(self, steps):
        for client in self._some(self.world.active()):
            client.script.clear()
            client.wants_to_end = True
        self._then(steps)

    @event
    def abort(self, steps):
        for client in self._some(self.world.active()):
            self.world.abort(client)
        self._then(steps)

    @event
    def hand_over(self, dies, server_dies, pause, steps):
        world = self.world
        for client in self._some(world.active()):
            if server_dies == "before":
                world.restart(lands=False)
                self._then(world.random.randrange(60))
            client.script.clear()
            if client.done:
                break
            if dies:
                client.die()
            elif not client.wants_to_end:
                client.wants_to_end = client.wants_to_detach = True
            self._then(steps)
            world.now += pause
            self._then(steps)
            if server_dies == "after":
                world.restart(lands=world.random.random() < 0.5)
        self._adopt(steps)

    @event
    def adopt(self, steps):
        self._adopt(steps)

    def _adopt(self, steps):
        world = self.world
        in_use = {client.id for client in world.active()}
        for client in self._some([each for each in world.clients if each.id not in in_use][-2:]):
            if len(in_use) < MAX_CLIENTS:
                world.adopt(client, live=world.random.random() < 0.35)
        self._then(steps)

    @event
    def fall_quiet(self, steps):
        """For long enough to sleep. The next frames come at any point of that."""
        self.sound = False
        for client in self.world.active():
            client.script.clear()
        self.world.run(150)
        self.world.now += self.world.random.choice([61, 601])
        for _ in range(2):
            self.world.run(steps)
            self.world.now += 1
        self._then(steps)

    # The network

    @event
    def duplicate(self, steps):
        for link in self.world.links:
            self.world.duplicate(link)
        self._then(steps)

    @event
    def cut(self, noticed_by, lingers, steps):
        for _ in range(2):
            for link in self._some(self.world.links):
                link.uplink_stalled |= lingers and noticed_by == "client"
                self.world.cut(link, noticed_by)
            self._then(steps // 2)

    @event
    def cut_during_close(self, noticed_by, steps):
        for client in self._some(self.world.active()):
            client.script.clear()
            client.wants_to_end = True
            self._then(steps)
            if client.link is not None:
                self.world.cut(client.link, noticed_by)
        self._then(steps)

    @event
    def stop_reading(self, steps):
        for link in self._some(self.world.links):
            link.downlink_stalled = True
        self._then(steps)

    # Workers

    @event
    def crash(self, steps):
        for process in self._some(self.world.server.living()):
            self.world.crash(process)
        self._then(steps)

    @event
    def crash_within_a_step(self, steps):
        for process in self.world.server.living():
            process.dies = self.world.random.choice(POINTS)
        self._then(steps)

    @event
    def freeze(self, frozen_seconds, steps):
        for process in self._some(self.world.server.living()):
            process.frozen_at, process.may_lose_streams = self.world.now, True
            self._send(["batch", "thread"], timeout=0.01)
            self._then(30)
            self.world.cancel()
            self._then(10)
            self.world.now += frozen_seconds
            self._then(steps)
            process.frozen_at = None
        self._then(steps)

    @event
    def run_out_of_rows(self, steps):
        for process in self.world.server.living():
            process.is_full = process.may_lose_streams = True
        self._send(["raising"])
        self._then(steps)
        for process in self.world.server.living():
            process.is_full = False

    @event
    def send_fatal_frames(self, steps):
        fatal = [kind for kind, code in BAD.items() if code == "worker_crashed"]
        self._send(self.world.random.choices(fatal, k=self.world.random.randint(1, 4)))
        self._then(steps)

    @event
    def drain_with_no_patience(self, steps):
        for slot in self._some(self.world.server.processes):
            self.world.drain(slot)
        self._then(3)
        self.world.hurry()
        self._then(steps)

    @event
    def crash_and_fail_to_start(self, steps):
        self.world.server.failing_starts = 4
        for process in self.world.server.living():
            self.world.crash(process)
        self._then(steps)

    @event
    def drain(self, steps):
        for slot in self._some(self.world.server.processes):
            self.world.drain(slot)
        self._then(steps)

    @event
    def roll_out_new_code(self, window, recoverable, steps):
        self.world.upgrade(window=window, recoverable=recoverable)
        self.drain(steps)

    @event
    def edit_the_code(self, library, steps):
        self.world.edit_code(library)
        for process in self._some(self.world.server.living()):
            self.world.crash(process)
        self._then(steps)

    @event
    def balance(self, steps):
        self.world.balance()
        self._then(steps)

    # The server

    @event
    def kill_the_server(self, lands, steps):
        self.world.restart(lands)
        self._then(steps)

    @event
    def kill_the_server_behind_a_slow_disk(self, lands, steps):
        self.world.store.stalled = True
        self._then(100)
        self.world.store.stalled = False
        self.world.restart(lands)
        self._then(steps)

    @event
    def stop_the_server(self, patience, steps):
        self.sound = False
        self.world.terminate(patience)
        self._then(steps)

    @event
    def fill_the_disk(self, steps):
        self.world.store.full = True
        self._then(steps)
        self.world.store.full = False

    @event
    def wait(self, seconds, steps):
        if self.world.random.random() < 0.5:
            self.world.run(200)  # until there is nothing left to answer, or no session would be idle
        self.world.now += seconds
        self._then(steps)

    @event
    def heal(self, steps):
        self.world.heal()
        self._then(steps)


def repeat(name, seeds=1000, events=12):
    """Raises the first promise that this one rule breaks. Unlike hypothesis, it tries the same every time."""
    for seed in range(seeds):
        choose, machine = random.Random(seed).choice, Machine()
        setup = Setup(seed, **{key: choose(values) for key, values in _SETUPS.items()})
        machine.start(setup)
        try:
            for _ in range(events):
                method = getattr(machine, name)
                method(**{key: choose(_ARGUMENTS[key]) for key in inspect.signature(method).parameters})
        finally:
            machine.teardown()


def simulate(examples, events=40, seeded=True):
    """Raises the first broken promise. Returns how often each path was reached."""
    reached = Counter()
    run_state_machine_as_test(
        lambda: Machine(reached),
        settings=settings(
            max_examples=examples,
            stateful_step_count=events,
            derandomize=seeded,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    return reached
