"""Prometheus metrics. Labels hold only routes, codes and names that the operator chose."""

import time
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from manymodal.core.engine import EngineLoad
from manymodal.server.records import Record
from manymodal.serving.catalog import Catalog
from manymodal.serving.hosted import Hosted, HostedModel

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_STEPS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_GAUGES = {
    "model_loaded": "1 while the model's weights are in memory.",
    "model_memory_bytes": "What the model holds of the memory budget: its weights and its whole KV cache.",
    "requests_in_flight": "Requests admitted and not yet answered.",
    "requests_waiting_for_model": "Requests waiting for the model to load.",
    "sequences_running": "Sequences in the engine's batch.",
    "sequences_waiting": "Sequences queued for a place in the batch.",
    "kv_cache_blocks": "The KV cache's size, in blocks of 16 tokens.",
    "kv_cache_blocks_used": "Blocks that unfinished sequences hold.",
}


def _gauges(hosted: Hosted) -> tuple[float, ...]:
    """Each request counts once, under the name that it asked for. An adapter's sequences are its base's."""
    load, in_flight = EngineLoad(), hosted.requests_in_flight
    if isinstance(hosted, HostedModel):
        load = hosted.model.engine.load() if hosted.model else load
        in_flight -= sum(adapter.requests_in_flight for adapter in hosted.adapters.values())
    return (hosted.state == "loaded", hosted.memory, in_flight, len(hosted.waiters), *load)


class _ModelStates(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        gauges = [GaugeMetricFamily(f"manymodal_{name}", text, labels=["model"]) for name, text in _GAUGES.items()]
        loads = CounterMetricFamily("manymodal_model_loads", "Loads, by outcome.", labels=["model", "outcome"])
        unloads = CounterMetricFamily("manymodal_model_unloads", "Unloads, by reason.", labels=["model", "reason"])
        seconds = CounterMetricFamily("manymodal_model_load_seconds", "Time spent loading weights.", labels=["model"])
        by_name = defaultdict(list)  # an entry that was replaced may still be finishing its requests
        for hosted in dict.fromkeys((*self._catalog.served, *self._catalog.residency.active)):
            by_name[hosted.name].append(_gauges(hosted))
        for name, rows in by_name.items():
            is_loaded, *amounts = map(sum, zip(*rows, strict=True))
            for gauge, value in zip(gauges, (min(is_loaded, 1), *amounts), strict=True):
                gauge.add_metric([name], value)
        for hosted in self._catalog.served:
            for outcome in ("ok", "failed"):
                loads.add_metric([hosted.name, outcome], hosted.loads[outcome])
            for reason in ("evicted", "idle", "admin", "died"):
                unloads.add_metric([hosted.name, reason], hosted.unloads[reason])
            seconds.add_metric([hosted.name], hosted.load_seconds)
        yield from (*gauges, loads, unloads, seconds)


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_ModelStates(catalog))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"manymodal_{name}", text, ["model", *labels], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"manymodal_{name}_seconds", text, ["model"], buckets=buckets, registry=registry)

        self._requests = counter("requests", "Requests that have ended.", "route", "status", "error")
        self._usage = {
            "prompt_tokens": counter("prompt_tokens", "Prompt tokens, cached ones included."),
            "cached_tokens": counter("cached_tokens", "Prompt tokens that hit the prefix cache."),
            "completion_tokens": counter("completion_tokens", "Tokens generated."),
            "audio_seconds": counter("audio_seconds", "Audio transcribed or translated."),
        }
        self._first_token = histogram("time_to_first_token", "From arrival, with queueing and loading.", _WAITS)
        self._per_token = histogram("time_per_output_token", "A request's mean, after its first token.", _STEPS)
        self._duration = histogram("request_duration", "Of requests that generated anything.", _WAITS)
        for hosted in catalog.served:
            for metric in (*self._usage.values(), self._first_token, self._per_token, self._duration):
                metric.labels(hosted.name)

    def observe(self, record: Record, route: str) -> None:
        self._requests.labels(record.model, route, record.status, record.error).inc()
        if record.first_token is None:
            return
        usage = record.usage
        for name, counter in self._usage.items():
            counter.labels(record.model).inc(getattr(usage, name))
        self._first_token.labels(record.model).observe(record.first_token - record.started)
        self._duration.labels(record.model).observe(time.monotonic() - record.started)
        steps = max(0, *(usage.completion_tokens - 1 for usage in record.choices.values()))
        if steps and record.comes_by_token:
            self._per_token.labels(record.model).observe((record.last_token - record.first_token) / steps)

    def render(self) -> bytes:
        return generate_latest(self._registry)
