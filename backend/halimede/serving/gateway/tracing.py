"""Exports a span for each request, and one for each of its phases, under OpenTelemetry's conventions for generative AI.

They are made once the request has ended, from the times that its log line has. They hold no prompt and no output.
"""

import os
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from halimede.protocol import schema
from halimede.serving.gateway.access import Access
from halimede.version import __version__

_SAMPLING = {name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")} | {"n": "choice.count"}


class Tracing:
    def __init__(self, endpoint: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "halimede", "service.version": __version__}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=2)  # so that a lost collector does not hold up the exit
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("halimede", __version__)

    def record(self, access: Access, ended: float) -> None:
        if not isinstance(request := access.request, schema.QueuedRequest):
            return
        epoch = time.time() - time.monotonic()

        def clock(moment: float) -> int:
            return int((epoch + min(moment, ended)) * 1e9)

        operation = "embeddings" if request.op == "pool" else "chat" if request.messages else "text_completion"
        parent = TraceContextTextMapPropagator().extract(dict(access.caller.trace))
        attributes = _attributes(access, request) | {"gen_ai.operation.name": operation}
        name, kind = f"{operation} {access.model}", trace.SpanKind.SERVER
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=clock(access.began))
        if access.status >= 400:
            span.set_attribute("error.type", (access.reason or str(access.status)).partition(":")[0])
            span.set_status(trace.StatusCode.ERROR, access.reason)
        start, within = access.sent_at, trace.set_span_in_context(span)
        for phase, seconds in access.phases(ended).items():
            if seconds:
                self._tracer.start_span(phase, within, start_time=clock(start)).end(clock(start + seconds))
            start += seconds
        span.end(clock(ended))

    def close(self) -> None:
        self._provider.shutdown()


def _attributes(access: Access, request: schema.QueuedRequest) -> dict[str, Any]:
    found: dict[str, Any] = {"gen_ai.provider.name": "halimede", "http.response.status_code": access.status}
    found |= {"gen_ai.request.model": access.model, "gen_ai.response.model": access.model}
    found |= {"halimede.request.id": access.caller.request_id, "halimede.tenant": access.tenant_name}
    if isinstance(request, schema.GenerateRequest):
        given = _SAMPLING.keys() & request.sampling.model_fields_set
        found |= {f"gen_ai.request.{_SAMPLING[name]}": getattr(request.sampling, name) for name in given}
        found["gen_ai.response.finish_reasons"] = access.finish_reasons or None
    if access.usage:
        found["gen_ai.usage.input_tokens"] = access.usage["prompt_tokens"]
        found["gen_ai.usage.output_tokens"] = access.usage["completion_tokens"]
        found["gen_ai.usage.cache_read.input_tokens"] = access.usage["cached_tokens"]
    if access.progress:
        found["halimede.preemptions"] = access.progress["preemptions"]
    return {name: value for name, value in found.items() if value is not None}
