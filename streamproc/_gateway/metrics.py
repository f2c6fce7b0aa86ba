"""Prometheus metrics, read from the router's totals when they are asked for. No label names a stream."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sized
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from streamproc._engine.cluster.cluster import Cluster
from streamproc._engine.engine import Engine
from streamproc._engine.stores.backend import Reason
from streamproc._protocol import link
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.timing import TimedFrame

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
#: Listed from the start, so that a rate over the first one is right.
_OUTCOMES = ("result", "dropped", "bad_frame", "handler_error", "cancelled", "deadline", "worker_crashed")

_HISTOGRAMS = {
    "batch_size": "Items in a batched call.",
    "queue_seconds": "How long a batch's oldest item waited for it.",
    "model_seconds": "How long a batched call ran.",
}
_COUNTERS: dict[str, tuple[str, Callable[[WorkerPool], float]]] = {
    "result_seconds": ("Time from a frame's receipt to its result.", lambda pool: pool.totals.result_seconds),
    "worker_restarts": ("Workers restarted after a crash or a drain.", lambda pool: pool.restarts),
    "refused_streams": ("Real-time streams that were refused for load.", lambda pool: pool.refused),
    "replayed_frames": ("Frames run again to rebuild a state.", lambda pool: pool.totals.replayed),
}


class _Histogram:
    """Observed on every batch, so without the library's locks."""

    __slots__ = ("_bounds", "_counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = tuple(map(float, bounds))
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, weight: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += weight
        self.total += value * weight

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Metrics:
    def __init__(self, engine: Engine, sockets: Sized) -> None:
        self._engine = engine
        self._sockets = sockets
        #: By handler and method, in the order of `_HISTOGRAMS`.
        self._batches: defaultdict[tuple[str, str], list[_Histogram]] = defaultdict(
            lambda: [_Histogram(_SIZES), _Histogram(_SECONDS), _Histogram(_SECONDS)]
        )
        #: By handler and stage.
        self._stages: defaultdict[tuple[str, str], _Histogram] = defaultdict(lambda: _Histogram(_SECONDS))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        engine.router.observe_batches(self._observe)
        engine.router.sampler.observers.append(self._observe_frame)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _observe(self, slot: Slot, ran: link.BatchRan) -> None:
        size, queue, model = self._batches[slot.pool.name, ran.method]
        size.observe(ran.size)
        queue.observe(ran.waited)
        model.observe(ran.seconds)

    def _observe_frame(self, frame: TimedFrame) -> None:
        if weight := frame.event.sample.weight:
            for stage, seconds in frame.seconds.items():
                self._stages[frame.identity.name.handler, stage].observe(seconds, weight)

    def collect(self) -> Iterator[Metric]:
        yield from self._by_method()
        yield self._by_stage()
        yield from self._by_handler()
        yield from self._by_worker()
        yield from self._of_the_store()
        router = self._engine.router
        for name, meaning, value in [
            ("connections", "Open sockets.", len(self._sockets)),
            (
                "log_bytes",
                "Frames, snapshots and results kept for replays and resumes.",
                router.admission.logs.total,
            ),
            ("history_bytes", "Frames and snapshots kept for exports.", router.history.size),
            ("store_failing", "1 while the store cannot be used.", bool(router.store_error)),
        ]:
            yield GaugeMetricFamily(f"streamproc_{name}", meaning, value)

    def _of_the_store(self) -> Iterator[Metric]:
        storage, directory = self._engine.storage, self._engine.directory
        size = storage.writer.usage.bytes.total()
        yield GaugeMetricFamily("streamproc_store_bytes", "The sessions in the store.", size)
        error = directory.health.error
        trouble = GaugeMetricFamily("streamproc_store_trouble", "1 for why it fails.", labels=["reason"])
        for reason in get_args(Reason):
            trouble.add_metric([reason], error is not None and error.reason == reason)
        yield trouble
        counts = [
            ("store_commits", "Commits, each of any number of sessions.", storage.writer.commits),
            (
                "store_written_bytes",
                "Bytes of snapshots and outcomes committed.",
                storage.writer.written_bytes,
            ),
            ("expired_sessions", "Sleeping sessions that were deleted for their age.", directory.expired),
        ]
        if isinstance(directory, Cluster):
            taken = directory.claims.taken
            counts.append(("claimed_sessions", "Sessions taken from the store, to carry on here.", taken))
        for name, meaning, value in counts:
            yield CounterMetricFamily(f"streamproc_{name}", meaning, value)

    def _by_method(self) -> Iterator[Metric]:
        for index, (name, meaning) in enumerate(_HISTOGRAMS.items()):
            family = HistogramMetricFamily(f"streamproc_{name}", meaning, labels=["handler", "method"])
            for labels, histograms in self._batches.items():
                family.add_metric(labels, histograms[index].buckets(), histograms[index].total)
            yield family

    def _by_worker(self) -> Iterator[Metric]:
        labels = ["handler", "worker"]
        load = GaugeMetricFamily("streamproc_worker_load", "How busy it is, from 0 to 1.", labels=labels)
        meaning = "The share of it that real-time streams need."
        needed = GaugeMetricFamily("streamproc_worker_real_time_load", meaning, labels=labels)
        # While a worker drains, its successor has the same ID.
        for slot in {each.slot.id: each.slot for each in self._engine.fleet}.values():
            load.add_metric([slot.pool.name, slot.id], slot.load.shown)
            needed.add_metric([slot.pool.name, slot.id], min(slot.load.needed, 1.0))
        yield from (load, needed)

    def _by_stage(self) -> Metric:
        meaning = "Where a frame's time goes, estimated from a sample of the frames."
        family = HistogramMetricFamily("streamproc_stage_seconds", meaning, labels=["handler", "stage"])
        for labels, histogram in self._stages.items():
            family.add_metric(labels, histogram.buckets(), histogram.total)
        return family

    def _by_handler(self) -> Iterator[Metric]:
        router = self._engine.router
        pools = router.pools.values()
        gauges: dict[str, tuple[str, Callable[[WorkerPool], float]]] = {
            "streams": ("Streams that are awake.", lambda pool: len(router.registry.awake[pool.name])),
            "asleep_streams": (
                "Streams in the store.",
                lambda pool: router.store.usage.asleep_by_handler[pool.name],
            ),
            "waiting_streams": ("Streams that have no worker.", lambda pool: len(pool.waiting)),
        }
        for kind, table in [(CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, gauges)]:
            for name, (meaning, read) in table.items():
                family = kind(f"streamproc_{name}", meaning, labels=["handler"])
                for pool in pools:
                    family.add_metric([pool.name], read(pool))
                yield family
        frames = CounterMetricFamily("streamproc_frames", "Frames answered.", labels=["handler", "outcome"])
        workers = GaugeMetricFamily("streamproc_workers", "Workers.", labels=["handler", "state"])
        for pool in pools:
            for outcome in dict.fromkeys([*_OUTCOMES, *pool.totals.outcomes]):
                frames.add_metric([pool.name, outcome], pool.totals.outcomes[outcome])
            states = Counter(each.state for each in self._engine.fleet if each.slot.pool is pool)
            for state in ("starting", "ready", "draining", "frozen", "hung"):
                workers.add_metric([pool.name, state], states[state])
        yield from (frames, workers)
