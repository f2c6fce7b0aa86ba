"""Results of a long lossless queue leave together, without losing their order or waiting long."""

from concurrent.futures import ThreadPoolExecutor

from streamproc import Handler
from streamproc._protocol import codec, link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.worker import Worker


class Threaded(Handler):
    recoverable = False

    async def process(self, stream, frame):
        await stream.run_in_thread(int)


class Rig:
    """A worker whose clock and threads move only when told to. It is its own `Pool`."""

    busy = False

    def __init__(self, frames, live=False):
        self.now, self.waiting, self.messages, self.row = 0.0, [], [], ActivityTable().new_row()
        spec = link.Spec("threaded", Threaded, {}, "cpu")
        self.context = WorkerContext(
            Threaded(), spec, self.messages.append, self.row, lambda name, size: self
        )
        self.worker = Worker(self.context, lambda: self.now, lambda: None)
        data = memoryview(codec.encode(None))
        self.worker.receive([link.OpenStream(0, "a", "a", codec.encode({}), False, live, [], 0, 0, 0, 0)])
        self.worker.receive([link.RunFrame(0, seq, data, 0, True, "", None, 0) for seq in range(frames)])
        self.worker.advance()

    def submit(self, work):
        self.waiting.append(work)

    def finish(self, frames):
        for _ in range(frames):
            self.waiting.pop().run(self.row, lambda: None, lambda: None)
            self.worker.advance()

    def results(self):
        each = [[event.seq for event in events if type(event) is link.FrameDone] for events in self.messages]
        return [seqs for seqs in each if seqs]


def test_they_wait_a_moment_for_each_other_even_if_the_next_frame_never_ends():
    rig = Rig(frames=40)
    rig.finish(3)
    due = rig.worker.seconds_until_due()
    assert rig.results() == [] and 0 < due <= 0.05
    rig.now += due
    rig.worker.advance()
    assert rig.results() == [[0, 1, 2]] and rig.worker.seconds_until_due() is None


def test_a_live_stream_or_a_short_queue_does_not_wait():
    for rig in Rig(frames=40, live=True), Rig(frames=10):
        rig.finish(3)
        assert rig.results() == [[0], [1], [2]]


def test_a_partial_from_a_thread_does_not_overtake_them():
    rig = Rig(frames=40)
    rig.finish(2)
    with ThreadPoolExecutor() as thread:
        thread.submit(rig.context.post, link.FramePartial(0, 2, 0, b""))
    assert [type(event) for event in rig.messages[-1]] == [link.FrameDone, link.FrameDone, link.FramePartial]
