"""This module keeps the Prometheus metrics.

A measurement is exported under a `tokenwell_` name, under the `vllm:` name that vLLM's dashboards
read, or under both.
"""

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Literal

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from server import VERSION
from worker.api import EngineStats, Outcome, RequestStats, StatLogger

# A recorder takes a value, and then the values of the metric's labels.
Recorder = Callable[..., None]
MetricKind = Literal["counter", "gauge", "histogram"]

_TIME_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 300),
)
_TOKEN_BUCKETS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 500),
    *(1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 200_000, 500_000),
)
_MODEL_LABEL = "model_name"  # vLLM puts this label on each of its metrics.


@dataclass(frozen=True)
class MetricSpec:
    """A spec describes one metric, independently of the system that records it."""

    kind: MetricKind
    name: str
    description: str
    labels: tuple[str, ...] = ()
    buckets: Sequence[float] = ()


# A backend creates a metric in some monitoring system, and returns the metric's recorder.
MetricsBackend = Callable[[MetricSpec], Recorder]


class Metrics(StatLogger):
    """This class records the engine's events and the server's requests as metrics."""

    def __init__(
        self,
        get_engine_stats: Callable[[], EngineStats],
        model_name: str,
        build_info: dict[str, str],
        extra_backend: MetricsBackend | None = None,
    ) -> None:
        """Create the metrics. With an `extra_backend`, each is recorded in that system too."""
        self.registry = CollectorRegistry()
        self.model_name = model_name
        self._get_engine_stats = get_engine_stats
        self._backends: list[MetricsBackend] = [self._create_prometheus_metric]
        if extra_backend:
            self._backends.append(extra_backend)

        gauge = partial(self._define, "gauge")
        counter = partial(self._define, "counter")
        seconds = partial(self._define, "histogram", buckets=_TIME_BUCKETS)
        tokens = partial(self._define, "histogram", buckets=_TOKEN_BUCKETS)

        self._build_labels = {"version": VERSION, "python": platform.python_version(), **build_info}
        self._build_info = gauge(
            ["tokenwell_build_info"],
            "Version and build, as labels of a constant 1",
            tuple(self._build_labels),
        )
        self._num_waiting = gauge(
            ["vllm:num_requests_waiting"], "Sequences that are queued or being prepared"
        )
        self._num_running = gauge(["vllm:num_requests_running"], "Sequences in the running batch")
        self._kv_cache_usage = gauge(
            ["vllm:kv_cache_usage_perc"], "Share of the KV cache that running sequences hold"
        )

        self._queue_time = seconds(
            ["tokenwell_queue_seconds", "vllm:request_queue_time_seconds"],
            "Time from submission to the start of the prefill",
        )
        self._time_to_first_token = seconds(
            ["tokenwell_first_token_seconds", "vllm:time_to_first_token_seconds"],
            "Time from submission to the first token",
        )
        self._inter_token_latency = seconds(
            ["tokenwell_inter_token_seconds", "vllm:inter_token_latency_seconds"],
            "Time between two tokens of a sequence",
        )
        self._end_to_end_latency = seconds(
            ["vllm:e2e_request_latency_seconds"], "Time from submission to the last token"
        )
        self._prefill_time = seconds(
            ["vllm:request_prefill_time_seconds"],
            "Time from the start of the prefill to the first token",
        )
        self._decode_time = seconds(
            ["vllm:request_decode_time_seconds"], "Time from the first token to the last"
        )

        self._prompt_length = tokens(
            ["vllm:request_prompt_tokens"], "Prompt tokens of each finished sequence"
        )
        self._output_length = tokens(
            ["vllm:request_generation_tokens"], "Generated tokens of each finished sequence"
        )
        self._longest_output_length = tokens(
            ["vllm:request_max_num_generation_tokens"],
            "Generated tokens in a request's longest sequence",
        )

        self._prompt_tokens = counter(
            ["tokenwell_prompt_tokens", "vllm:prompt_tokens", "vllm:prefix_cache_queries"],
            "Prompt tokens, including cached tokens",
        )
        self._cached_tokens = counter(
            ["tokenwell_prefix_hit_tokens", "vllm:prefix_cache_hits"],
            "Prompt tokens found in the prefix cache",
        )
        self._generated_tokens = counter(
            ["tokenwell_generated_tokens", "vllm:generation_tokens"], "Tokens generated"
        )
        self._drafted_tokens = counter(
            ["tokenwell_drafted_tokens"], "Draft tokens that were verified"
        )
        self._accepted_tokens = counter(
            ["tokenwell_accepted_tokens"], "Draft tokens that were accepted"
        )
        self._preemptions = counter(
            ["tokenwell_preemptions", "vllm:num_preemptions"], "Sequences sent back to the queue"
        )
        self._finished_sequences = counter(
            ["vllm:request_success"], "Sequences finished", ("finished_reason",)
        )
        self._ended_sequences = counter(["tokenwell_sequences"], "Sequences ended", ("outcome",))
        self._http_requests = counter(
            ["tokenwell_requests"], "HTTP requests ended", ("status", "outcome")
        )

    def update_gauges(self) -> None:
        stats = self._get_engine_stats()
        self._build_info(1, *self._build_labels.values())
        self._num_waiting(stats.waiting)
        self._num_running(stats.running)
        self._kv_cache_usage(stats.cache_usage)

    def record_http_request(self, status: int, outcome: str) -> None:
        self._http_requests(1, str(status), outcome)

    def record_longest_sequence(self, num_tokens: int) -> None:
        self._longest_output_length(num_tokens)

    # The engine calls the next six methods, which `StatLogger` describes.

    def started(self, queued_seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._queue_time(queued_seconds)
        self._prompt_tokens(prompt_tokens)
        self._cached_tokens(cached_tokens)

    def token(self, seconds: float, first: bool) -> None:
        if first:
            self._time_to_first_token(seconds)
        else:
            self._inter_token_latency(seconds)
        self._generated_tokens(1)

    def drafted(self, tokens: int, accepted: int) -> None:
        self._drafted_tokens(tokens)
        self._accepted_tokens(accepted)

    def preempted(self) -> None:
        self._preemptions(1)

    def finished(self, outcome: Outcome, stats: RequestStats) -> None:
        total_seconds = stats.queued_seconds + stats.prefill_seconds + stats.decode_seconds
        self._finished_sequences(1, outcome)
        self._end_to_end_latency(total_seconds)
        self._prefill_time(stats.prefill_seconds)
        self._decode_time(stats.decode_seconds)
        self._prompt_length(stats.prompt_tokens)
        self._output_length(stats.generated_tokens)

    def ended(self, outcome: Outcome) -> None:
        self._ended_sequences(1, outcome)

    def _define(
        self,
        kind: MetricKind,
        names: list[str],
        description: str,
        labels: tuple[str, ...] = (),
        buckets: Sequence[float] = (),
    ) -> Recorder:
        """Create a metric under each name in each backend. Return one recorder for all of them."""
        targets: list[tuple[Recorder, list[str]]] = []
        for name in names:
            fixed_labels = {_MODEL_LABEL: self.model_name} if name.startswith("vllm:") else {}
            spec = MetricSpec(kind, name, description, (*labels, *fixed_labels), buckets)
            for backend in self._backends:
                targets.append((backend(spec), list(fixed_labels.values())))

        def record(value: float, *label_values: str) -> None:
            for recorder, fixed_values in targets:
                recorder(value, *label_values, *fixed_values)

        return record

    def _create_prometheus_metric(self, spec: MetricSpec) -> Recorder:
        """Create a metric in this server's own registry, which /metrics serves."""
        metric: Counter | Gauge | Histogram
        if spec.kind == "counter":
            metric = Counter(spec.name, spec.description, spec.labels, registry=self.registry)
        elif spec.kind == "gauge":
            metric = Gauge(spec.name, spec.description, spec.labels, registry=self.registry)
        else:
            metric = Histogram(
                spec.name,
                spec.description,
                spec.labels,
                registry=self.registry,
                buckets=spec.buckets,
            )
        if spec.labels == (_MODEL_LABEL,):
            metric.labels(self.model_name)  # This exports the metric before its first value.

        @cache  # Looking up labels is too slow to repeat for every token.
        def update_method(*label_values: str) -> Callable[[float], None]:
            child = metric.labels(*label_values) if label_values else metric
            if isinstance(child, Counter):
                return child.inc
            if isinstance(child, Gauge):
                return child.set
            return child.observe

        def record(value: float, *label_values: str) -> None:
            update_method(*label_values)(value)

        return record


def render_metrics(all_metrics: Sequence[Metrics], extra_labels: dict[str, str]) -> bytes:
    """Return the metrics in Prometheus's text format, with `extra_labels` on every sample.

    With several models, each sample of a model also has the model's name as a label.
    """
    families: dict[str, Metric] = {}

    def add(collected: Iterable[Metric], labels: dict[str, str]) -> None:
        for family in collected:
            family.samples = [each._replace(labels=each.labels | labels) for each in family.samples]
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples

    add(ProcessCollector(registry=None).collect(), extra_labels)
    for metrics in all_metrics:
        metrics.update_gauges()
        model_label = {_MODEL_LABEL: metrics.model_name} if len(all_metrics) > 1 else {}
        add(metrics.registry.collect(), extra_labels | model_label)
    return generate_latest(SimpleNamespace(collect=families.values))
