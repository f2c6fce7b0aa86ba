"""The seven promises, through every mix of faults that hypothesis makes up."""

from tests.simulation.ledger import BAD, GOOD
from tests.simulation.machine import LONG, simulate
from tests.simulation.process import POINTS

#: A simulation that passes without reaching these has proved nothing about them.
PATHS = [
    *(f"a result for {kind}" for kind in GOOD),
    *(f"{code} for {kind}" for kind, code in BAD.items()),
    *(f"a roll-back after {code}" for code in ("bad_frame", "handler_error", "cancelled", "deadline")),
    *(f"a crash {point}" for point in POINTS),
    *(f"a connection ended with {code}" for code in ("superseded", "stream_busy", "overloaded", "idle")),
    *(f"a connection ended with {code}" for code in ("unavailable", "shutting_down", "session_lost")),
    "cancelled",
    "deadline",
    "dropped",
    "the client dropped a frame",
    "a poisoned batch was halved",
    "partials were voided by a later attempt",
    "a time slice ran out",
    *(f"the router answered {code} for a worker" for code in ("cancelled", "deadline", "worker_crashed")),
    "a stream left its state to a thread",
    "a frozen worker was replaced",
    "a worker had no room for a state",
    "a stream that kept killing workers was ended",
    "a message came twice",
    "a peer was not writable",
    "the server stopped reading",
    "a report died with its worker",
    "a snapshot in pieces was restored",
    "parts were read from the store",
    "a stream moved off a living worker",
    "a commit failed",
    "a commit landed in a restart",
    "a commit was lost in a restart",
    "a client had frames to send again after a restart",
    "a client had void frames to send again after a restart",
    "a shutdown finished its work",
    "a shutdown was forced",
    "a session closed",
    "the final result was lost in a cut",
    "a session expired",
    "a session woke",
    "an idle connection was closed",
    "a sleeping session expired",
    "a session was detached",
    "a session was adopted",
    "an adopter was told of missing frames",
    "a client was told that other code would have replayed its frames",
    "a lost session was reopened",
]


def test_the_promises_hold_and_the_rare_paths_are_reached():
    reached = simulate(examples=2000, events=80, seeded=False) if LONG else simulate(examples=250)
    for path, count in reached.most_common():
        print(f"{count:>9} {path}")
    assert [path for path in PATHS if not reached[path]] == []
