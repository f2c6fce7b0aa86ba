"""The simulation's own test: each of these bugs, planted in the real code, must make it fail."""

import pytest

from streamproc._client.core import SessionCore
from streamproc._engine.stores.backend import Wake
from streamproc._protocol import link, wire
from streamproc._router import router
from streamproc._router.attachment import Attachment
from streamproc._router.blame import Blame
from streamproc._router.ledger import Ledger
from streamproc._router.log import Entry
from streamproc._router.outcomes import Outcomes
from streamproc._router.persistence import Persistence
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.session import ServerSession
from streamproc._router.sleep import IdleAction
from streamproc._worker.batcher import Batch, Call
from streamproc._worker.snapshots import NewParts
from streamproc._worker.task import StreamTask
from streamproc._worker.worker import Worker
from tests.simulation.machine import repeat
from tests.simulation.store import Store

WRONG = "has a wrong (final )?result"
BUGS = []


def bug(owner, name, rule, caught_by):
    """The decorated function takes the place of a method, and is given the real one first.

    The machine is left with one `rule`, only so that it finds the bug sooner.
    """

    def register(faulty):
        BUGS.append(pytest.param(owner, name, faulty, rule, caught_by, id=faulty.__name__))

    return register


@bug(Entry, "command", "crash", WRONG)
def no_replay(real, entry, key, replay):
    command = real(entry, key, replay)
    if replay and not command.abort:
        entry.abort = command.abort = "void"
    return command


@bug(ServerSession, "submit", "duplicate", f"{WRONG}|came after close|is void|answered frame|got Dropped")
def no_duplicate_filter(real, session, frame, stopping):
    frame.seq = max(frame.seq, session._log.next_seq)
    return real(session, frame, stopping)


@bug(ServerSession, "place", "crash", WRONG)
def a_snapshot_one_frame_off(real, session, *slots):
    """It is taken to hold one frame more than it does."""
    if (log := session._log).snapshot and log.position < log.settled:
        log.cut(log.snapshot, log.position + 1, log.skipped)
    real(session, *slots)


@bug(StreamTask, "_apply", "cancel", WRONG)
async def no_roll_back(real, task, job):
    if isinstance(outcome := await real(task, job), link.FrameFailed):
        outcome.spoiled = False
    return outcome


@bug(Entry, "command", "crash", WRONG)
def a_replay_sees_another_backlog(real, entry, key, replay):
    entry.backlog = 0
    return real(entry, key, replay)


@bug(Batch, "_share", "open", WRONG)
def outputs_go_to_the_wrong_streams(real, batch, slots, outputs):
    real(batch, slots, outputs[::-1])


@bug(Outcomes, "add", "kill_the_server_behind_a_slow_disk", WRONG)
def a_checkpointed_result_leaves_before_its_commit(real, outcomes, outcome, hold=False):
    real(outcomes, outcome, False)


@bug(Attachment, "attach", "cut", "the server (answered|closed)|no progress|are no longer kept|for no reason")
def a_resume_sends_no_outcome_again(real, sender, client, ack):
    real(sender, client, max(ack, sender.cursor.position))


@bug(Outcomes, "encoded_before", "kill_the_server", "are no longer kept|for no reason")
def a_commit_leaves_the_unread_outcomes_out(real, outcomes, position):
    return []


@bug(Ledger, "partial", "crash", "spliced together|partials out of order")
def partials_from_before_and_after_a_crash_are_spliced(real, ledger, event):
    partial = real(ledger, event)
    partial.attempt = 0
    return partial


@bug(Slot, "send", "abort", "a slot is not idle|no progress")
def an_ended_session_keeps_its_state(real, slot, command):
    if not isinstance(command, link.Release):
        real(slot, command)


@bug(
    router,
    "idle_action",
    "wait",
    "a session expired with frames queued|idleness ended a state|ended with Idle",
)
def idleness_ends_the_state(real, session, pool, limits):
    return IdleAction.EXPIRE if session.quiet_seconds > limits.idle_seconds else real(session, pool, limits)


@bug(Entry, "suspect", "send_fatal_frames", "got WorkerCrashed|ended with (SessionLost|HandlerError)")
def whoever_runs_beside_a_killer_shares_the_blame(real, entry, was_alone):
    entry.crashes += 1
    entry.strikes += 1


@bug(ServerSession, "_done", "freeze", f"{WRONG}|failed in a replay")
def a_frame_that_the_router_has_answered_leaves_its_trace(real, session, stay, event, now):
    session._log[event.seq].abort = ""
    real(session, stay, event, now)


@bug(Blame, "overrun", "send_fatal_frames", "no progress")
def a_hung_thread_goes_unnoticed(real, judge, case, step, now):
    return None


@bug(Worker, "_resume", "abort", "a batch used a state after its release")
def a_state_is_released_under_a_background_batch(real, worker, task):
    if isinstance(task.waits_for, Call):
        task.waits_for.running = 0
    real(worker, task)


@bug(SessionCore, "disconnected", "cut_during_close", "no progress")
def a_close_that_was_cut_is_not_sent_again(real, core):
    was_sent = core._close_sent
    real(core)
    core._close_sent = was_sent


@bug(ServerSession, "begin_detach", "hand_over", "missing after a detach|lacks answered frames")
def a_detach_returns_before_its_commit(real, session, ack):
    session._attachment.dismiss(wire.Detached())


@bug(Persistence, "note_unsaved", "hand_over", "lacks answered frames|used twice|only \\d+ outcomes")
def a_crash_is_taken_for_sleep(real, persistence, used_below, answered_below):
    pass


@bug(Store, "write", "hand_over", "lacks answered frames|used twice|only \\d+ outcomes")
def a_session_wakes_without_telling_the_store(real, store, changes):
    return real(store, [change for change in changes if not isinstance(change.to, Wake)])


@bug(NewParts, "__init__", "crash", "a part that the store lacks|SessionLost")
def a_part_that_was_collected_is_not_sent_again(real, parts, key, known, send):
    real(parts, key, known, send)
    parts.digests = set(known)


@bug(WorkerPool, "may_run", "edit_the_code", WRONG)
def answered_frames_are_replayed_through_other_code(real, pool, code):
    for slot in pool.slots:
        slot.runs = lambda code: True
    return True


@pytest.mark.parametrize(("owner", "name", "faulty", "rule", "caught_by"), BUGS)
def test_the_simulation_catches(monkeypatch, owner, name, faulty, rule, caught_by):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: faulty(real, *args, **kwargs))
    with pytest.raises(AssertionError, match=caught_by):
        repeat(rule)
