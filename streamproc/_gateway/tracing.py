"""Sends OpenTelemetry spans of the traced frames. It is imported only if the operator gives an endpoint."""

import time
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from streamproc._protocol import link
from streamproc._router.timing import TimedFrame

#: A batch's span is remembered for the batch's other frames, which a long frame reports much later.
_KEPT_BATCHES = 4096
#: Also bounds how long a receiver that is down delays a shutdown.
_EXPORT_SECONDS = 3


class Tracing:
    """Spans are made once their frame is over, and sent from a thread. Past a full queue they are dropped."""

    def __init__(self, url: str) -> None:
        resource = Resource.create({"service.version": version("streamproc")})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "streamproc"}))
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)))
        self._tracer = self._provider.get_tracer("streamproc")
        #: By worker and end.
        self._batches: dict[tuple[str, float], trace.SpanContext] = {}

    def close(self) -> None:
        """Blocks until the last spans are sent."""
        self._provider.shutdown()

    def observe(self, frame: TimedFrame) -> None:
        event, name, now = frame.event, frame.identity.name, time.time_ns()
        if not event.sample.traced:
            return

        def at(worker_time: float) -> int:
            # The worker may be on another machine, so its clock is lined up with ours at the frame's end.
            return now - round((event.ended - worker_time) * 1e9)

        batches = {
            each: self._batch(frame, each, at(each.start), at(each.end))
            for each in event.intervals
            if each.method
        }
        attributes: dict[str, str | int | float] = {
            "streamproc.handler": name.handler,
            "streamproc.stream": name.id,
            "streamproc.uid": frame.identity.uid,
            "streamproc.seq": event.seq,
            "streamproc.worker": frame.worker,
        }
        attributes |= {f"streamproc.seconds.{stage}": seconds for stage, seconds in frame.seconds.items()}
        span = self._tracer.start_span(
            f"frame {name.handler}",
            TraceContextTextMapPropagator().extract({"traceparent": event.sample.traceparent}, Context()),
            trace.SpanKind.SERVER,
            attributes | ({"error.type": event.code} if event.code else {}),
            links=list(batches.values()),
            start_time=now - round(sum(frame.seconds.values()) * 1e9),
        )
        inside = trace.set_span_in_context(span, Context())
        for each in event.intervals:
            links = [batches[each]] if each.method else []
            self._tracer.start_span(each.stage, inside, links=links, start_time=at(each.start)).end(
                at(each.end)
            )
        if event.code:
            # The error's message is left out, since it may quote the frame.
            span.set_status(trace.StatusCode.ERROR, event.code)
        span.end(now)

    def _batch(self, frame: TimedFrame, call: link.Interval, start: int, end: int) -> trace.Link:
        """A batch serves many traces, so it is a trace of its own."""
        if (key := (frame.worker, call.end)) not in self._batches:
            attributes: dict[str, str | int] = {
                "streamproc.handler": frame.identity.name.handler,
                "streamproc.worker": frame.worker,
                "streamproc.batch_size": call.batch_size,
            }
            span = self._tracer.start_span(
                f"batch {call.method}", Context(), attributes=attributes, start_time=start
            )
            span.end(end)
            if len(self._batches) >= _KEPT_BATCHES:
                del self._batches[next(iter(self._batches))]
            self._batches[key] = span.get_span_context()
        return trace.Link(self._batches[key])
