"""Prometheus metrics. The engine's own counts are read when scraped, so tokens cost nothing."""

from collections.abc import Callable, Iterator
from statistics import fmean

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mlxrt.api.loader import LoaderStatus
from mlxrt.api.reply import Reply

# Metric name: the field of Stats, and its help text.
_COUNTERS = {
    "steps": ("steps", "Forward passes"),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included"),
    "cached_tokens": ("cached_tokens", "Prompt tokens found in the prefix cache"),
    "completion_tokens": ("completion_tokens", "Tokens generated"),
    "draft_proposed_tokens": ("proposed", "Draft tokens verified"),
    "draft_accepted_tokens": ("accepted", "Draft tokens accepted"),
    "preemptions": ("preemptions", "Requests paused for lack of memory"),
    "faults": ("faults", "Forward passes that failed"),
    "expert_hits": ("expert_hits", "Experts found in their pool"),
    "expert_misses": ("expert_misses", "Experts that a pass waited for"),
    "expert_read_bytes": ("expert_bytes_read", "Bytes of experts read from disk"),
}
_GAUGES = {
    "running_requests": ("running", "Requests in prefill or decode"),
    "sessions": ("sessions", "Open sessions"),
    "memory_limit_bytes": ("memory_limit", "The memory budget"),
    "memory_target_bytes": ("memory_target", "As much of it as the system can spare"),
    "weight_bytes": ("weight_bytes", "Memory held by weights"),
    "kv_bytes": ("kv_bytes", "Memory held by live KV caches"),
    "prefix_bytes": ("prefix_bytes", "Memory held by the prefix cache"),
}
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 30, 50, 75, 100, 150, 250, 500)


class Metrics(Collector):
    def __init__(self, status: Callable[[], LoaderStatus], waiting: Callable[[], int]) -> None:
        self._status = status
        self._waiting = waiting
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._requests = Counter(
            "mlxrt_http_requests", "HTTP requests", ["route", "status"], registry=self.registry
        )
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From submission to the first token", _SECONDS
        )
        self._rate = self._histogram(
            "decode_tokens_per_second", "Each reply's rate after its first token", _RATES
        )

    def observe_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def observe_reply(self, model: str, reply: Reply) -> None:
        tokens = reply.usage.completion_tokens
        timing = reply.timing
        if tokens > 0:
            self._first_token.labels(model).observe(timing.first_token)
        if tokens > 1 and timing.total > timing.first_token:
            self._rate.labels(model).observe((tokens - 1) / (timing.total - timing.first_token))

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        models = status.models
        yield GaugeMetricFamily("mlxrt_waiting_requests", "Requests in a queue", self._waiting())
        yield GaugeMetricFamily("mlxrt_loaded_models", "Models in memory", len(models))
        yield GaugeMetricFamily("mlxrt_active_bytes", "MLX's active memory", status.active_bytes)
        yield GaugeMetricFamily("mlxrt_free_pool_bytes", "MLX's free pool", status.free_pool_bytes)
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (field, text) in table.items():
                family = kind(f"mlxrt_{name}", text, labels=["model"])
                for model, stats in models.items():
                    family.add_metric([model], getattr(stats, field))
                yield family
        rows = GaugeMetricFamily(
            "mlxrt_rows_per_step", "Mean rows in recent steps", labels=["model", "kind"]
        )
        for model, stats in models.items():
            for field in ("decode_rows", "prefill_tokens", "draft_tokens"):
                mean = fmean([getattr(step, field) for step in stats.recent] or [0])
                rows.add_metric([model, field.partition("_")[0]], mean)
        yield rows

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"mlxrt_{name}", text, ["model"], buckets=buckets, registry=self.registry)
