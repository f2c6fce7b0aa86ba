"""Measures where a worker's time goes, and for which streams. The router turns that into load."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from streamproc._protocol import link
from streamproc._worker.batcher import Batch, Method
from streamproc._worker.task import StreamTask

REPORT_SECONDS = 0.5
#: Model calls that use the processor for this share of their time are taken to run on it.
_ON_CPU = 0.25
_UNSEEN = 0.0, 0.0, 0.0, False


@dataclass
class _MethodUsage:
    #: By batch size, the quickest call so far, which leaves out warm-ups and other processes' turns.
    quickest: dict[int, float] = field(default_factory=dict)
    #: Since the last report.
    batches: int = 0
    items: int = 0
    seconds: float = 0.0

    def fixed_cost(self) -> float:
        """What a call costs whatever its size, in items' worth. It is vast until a second size has run."""
        if len(self.quickest) < 2:
            return 1e9
        slope, intercept = statistics.linear_regression(list(self.quickest), list(self.quickest.values()))
        return max(intercept, 0.0) / max(slope, 1e-12)

    def seconds_in_full_batches(self, max_size: int) -> float:
        """A device that is always busy with small batches may have room for many more streams."""
        fixed = self.fixed_cost()
        return self.seconds * min(1.0, (fixed / max_size + 1) / (fixed * self.batches / self.items + 1))


class UsageMeter:
    def __init__(self, tasks: Mapping[int, StreamTask], now: float) -> None:
        self.due_at = now + REPORT_SECONDS
        #: The loop's time without work, since the last report. Whoever makes it wait adds to this.
        self.waited = 0.0
        self._tasks, self._began = tasks, now
        self._cpu_before: float | None = None
        self._methods: defaultdict[Method, _MethodUsage] = defaultdict(_MethodUsage)
        #: Each task's totals at the last report, and whether it was warm by then.
        self._before: dict[StreamTask, tuple[float, float, float, bool]] = {}
        #: The work of the tasks that have ended since, and how much of it was on threads.
        self._ended_work = self._ended_threads = 0.0
        #: The batch size from which the model spends most of its time on the items.
        self.efficient_size = 1

    def note_batch(self, batch: Batch[StreamTask]) -> None:
        usage = self._methods[batch.method]
        for ran in batch.ran:
            usage.batches += 1
            usage.items += ran.size
            usage.seconds += ran.seconds
            if ran.seconds < usage.quickest.get(ran.size, 1e9):
                usage.quickest[ran.size] = ran.seconds

    def note_ended(self, task: StreamTask) -> None:
        work, _, cpu, _ = self._before.pop(task, _UNSEEN)
        self._ended_threads += (cpu := task.tenant.cpu_seconds - cpu)
        self._ended_work += task.work - work + cpu

    def report(self, now: float, cpu_seconds: float, device: str) -> link.UsageMeasured:
        """Ends the present interval. `cpu_seconds` is the process's total."""
        seconds, threads, totals = now - self._began, self._ended_threads, {}
        streams = [link.StreamUsage(link.SEVERAL, False, 0.0, self._ended_work, 0.0)]
        for task in self._tasks.values():
            totals[task] = task.work, task.optional_work, task.tenant.cpu_seconds, task.is_warm
            work, optional, cpu, was_warm = self._before.get(task, _UNSEEN)
            threads += (cpu := totals[task][2] - cpu)
            work, optional = task.work - work + cpu, task.optional_work - optional
            streams.append(link.StreamUsage(task.key, task.real_time, seconds * was_warm, work, optional))

        used = {method: usage for method, usage in self._methods.items() if usage.items}
        model = sum(usage.seconds for usage in used.values())
        background = sum(usage.seconds for method, usage in used.items() if method.background)
        python = max(0.0, seconds - self.waited - (model - background))
        cpu = 0.0 if self._cpu_before is None else cpu_seconds - self._cpu_before
        on_cpu = device == "cpu" and cpu - threads - min(python, cpu) > _ON_CPU * model > 0
        in_full = sum(usage.seconds_in_full_batches(method.max_size) for method, usage in used.items())
        result = link.Usage(
            python=python / seconds,
            foreground=(model - background) / seconds,
            background=background / seconds,
            model_on_cpu=on_cpu,
            in_full_batches=in_full / model if model and not on_cpu else 1.0,
            threads=threads / seconds,
            cpu=cpu / seconds,
        )

        sizes = [min(method.max_size, 1 + int(3 * usage.fixed_cost())) for method, usage in used.items()]
        self.efficient_size = max(sizes, default=self.efficient_size)
        for usage in used.values():
            usage.batches, usage.items, usage.seconds = 0, 0, 0.0
        self._before, self._ended_work, self._ended_threads = totals, 0.0, 0.0
        self._began, self.due_at, self.waited, self._cpu_before = now, now + REPORT_SECONDS, 0.0, cpu_seconds
        return link.UsageMeasured(result, streams)
