"""Prometheus metrics. Each count has our name, or the one that vLLM's dashboards read, or both."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from server import VERSION
from worker.api import EngineStats, Outcome, RequestStats, StatLogger

Record = Callable[..., None]  # a value, and then those of the labels

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


@dataclass(frozen=True)
class Series:
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    text: str
    labels: tuple[str, ...]
    buckets: Sequence[float] = ()


class Metrics(StatLogger):
    def __init__(
        self,
        load: Callable[[], EngineStats],
        model: str,
        build: dict[str, str],
        mirror: Callable[[Series], Record] | None = None,
    ) -> None:
        """A `mirror` records everything in another system too."""
        self.registry, self._load, self._model = CollectorRegistry(), load, model
        self._makers = [self._own, *filter(None, [mirror])]
        ProcessCollector(registry=self.registry)

        def seconds(names: str, text: str) -> Record:
            return self._record(Series("histogram", names, text, (), _SECONDS))

        def tokens(names: str, text: str) -> Record:
            return self._record(Series("histogram", names, text, (), _TOKENS))

        def counter(names: str, text: str, *labels: str) -> Record:
            return self._record(Series("counter", names, text, labels))

        def gauge(names: str, text: str, *labels: str) -> Record:
            return self._record(Series("gauge", names, text, labels))

        self._build = {"version": VERSION, "python": platform.python_version(), **build}
        self._built = gauge("build_info", "Always 1", *self._build)
        self._waiting = gauge("vllm:num_requests_waiting", "Queued or being prepared")
        self._running = gauge("vllm:num_requests_running", "Sequences in the batch")
        self._usage = gauge("vllm:kv_cache_usage_perc", "Share of the cache held")
        self._queue = seconds(
            "queue_seconds vllm:request_queue_time_seconds",
            "From submission to a place in the batch",
        )
        self._first_token = seconds(
            "first_token_seconds vllm:time_to_first_token_seconds",
            "From submission to the first token",
        )
        self._inter_token = seconds(
            "inter_token_seconds vllm:inter_token_latency_seconds", "Between a sequence's tokens"
        )
        self._whole = seconds(
            "vllm:e2e_request_latency_seconds", "From submission to the last token"
        )
        self._prefill = seconds(
            "vllm:request_prefill_time_seconds", "From a place to the first token"
        )
        self._decode = seconds(
            "vllm:request_decode_time_seconds", "From the first token to the last"
        )
        self._prompt_length = tokens("vllm:request_prompt_tokens", "Of each finished sequence")
        self._length = tokens("vllm:request_generation_tokens", "Of each finished sequence")
        self.longest = tokens("vllm:request_max_num_generation_tokens", "Of a request's longest")
        self._prompt_tokens = counter(
            "prompt_tokens vllm:prompt_tokens vllm:prefix_cache_queries", "Cached ones included"
        )
        self._cached_tokens = counter(
            "prefix_hit_tokens vllm:prefix_cache_hits", "Prompt tokens found in the cache"
        )
        self._generated_tokens = counter(
            "generated_tokens vllm:generation_tokens", "Tokens generated"
        )
        self._drafted_tokens = counter("drafted_tokens", "Guesses that were computed")
        self._accepted_tokens = counter("accepted_tokens", "Those of them that were right")
        self._preemptions = counter(
            "preemptions vllm:num_preemptions", "Sequences sent back to the queue"
        )
        self._successes = counter("vllm:request_success", "Sequences finished", "finished_reason")
        self._sequences = counter("sequences", "Sequences ended", "outcome")
        self.requests = counter("requests", "HTTP requests ended", "status", "outcome")

    def refresh(self) -> None:
        """The gauges."""
        load = self._load()
        self._built(1, *self._build.values())
        self._waiting(load.waiting)
        self._running(load.running)
        self._usage(load.cache_usage)

    def started(self, queued_seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._queue(queued_seconds)
        self._prompt_tokens(prompt_tokens)
        self._cached_tokens(cached_tokens)

    def token(self, seconds: float, first: bool) -> None:
        (self._first_token if first else self._inter_token)(seconds)
        self._generated_tokens(1)

    def drafted(self, tokens: int, accepted: int) -> None:
        self._drafted_tokens(tokens)
        self._accepted_tokens(accepted)

    def preempted(self) -> None:
        self._preemptions(1)

    def finished(self, outcome: Outcome, life: RequestStats) -> None:
        self._successes(1, outcome)
        self._whole(life.queued_seconds + life.prefill_seconds + life.decode_seconds)
        self._prefill(life.prefill_seconds)
        self._decode(life.decode_seconds)
        self._prompt_length(life.prompt_tokens)
        self._length(life.generated_tokens)

    def ended(self, outcome: Outcome) -> None:
        self._sequences(1, outcome)

    def _record(self, series: Series) -> Record:
        each = []
        for name in series.name.split():
            if name.startswith("vllm:"):
                own, more = (
                    replace(series, name=name, labels=(*series.labels, "model_name")),
                    [self._model],
                )
            else:
                own, more = replace(series, name=f"tokenwell_{name}"), []
            each += [(make(own), more) for make in self._makers]

        def record(value: float, *labels: str) -> None:
            for one, more in each:
                one(value, *labels, *more)

        return record

    def _own(self, s: Series) -> Record:
        kinds: dict[str, tuple[Any, str]] = {
            "counter": (Counter, "inc"),
            "gauge": (Gauge, "set"),
            "histogram": (Histogram, "observe"),
        }
        (cls, method), buckets = kinds[s.kind], {"buckets": s.buckets} if s.buckets else {}
        metric = cls(s.name, s.text, s.labels, registry=self.registry, **buckets)
        if s.labels == ("model_name",):  # so that it is there before its first count
            metric.labels(self._model)
        recorder = cache(
            lambda *labels: getattr(metric.labels(*labels) if labels else metric, method)
        )
        return lambda value, *labels: recorder(*labels)(value)


def exposition(registry: CollectorRegistry, labels: dict[str, str]) -> bytes:
    """With `labels` on every sample."""
    families = list(registry.collect())
    for family in families:
        family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
    return generate_latest(SimpleNamespace(collect=lambda: families))
