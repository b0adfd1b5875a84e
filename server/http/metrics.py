"""Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from worker.door import Load, Observer, Outcome

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Observer):
    def __init__(self, load: Callable[[], Load], model: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        # vLLM's names, because inference gateways and autoscalers look for them.
        for name, text, read in (
            ("num_requests_waiting", "Queued or being prepared", lambda: load().waiting),
            ("num_requests_running", "Sequences in the batch", lambda: load().running),
            ("kv_cache_usage_perc", "Share of the cache held", lambda: load().cache_usage),
        ):
            gauge = Gauge(f"vllm:{name}", text, ["model_name"], registry=registry)
            gauge.labels(model).set_function(read)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"tokenwell_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tokenwell_{name}", text, labels, registry=registry)

        self._queue = seconds("queue", "From submission to a place in the batch")
        self._first_token = seconds("first_token", "From submission to the first token")
        self._inter_token = seconds("inter_token", "Between a sequence's tokens")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached_tokens = counter("prefix_hit_tokens", "Prompt tokens found in the cache")
        self._generated_tokens = counter("generated_tokens", "Tokens generated")
        self._drafted_tokens = counter("drafted_tokens", "Guesses that were computed")
        self._accepted_tokens = counter("accepted_tokens", "Those of them that were right")
        self._preemptions = counter("preemptions", "Sequences sent back to the queue")
        self._sequences = counter("sequences", "Sequences ended", "outcome")
        self.requests = counter("requests", "HTTP requests ended", "status", "outcome")

    def started(self, queued_seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._queue.observe(queued_seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(cached_tokens)

    def token(self, seconds: float, first: bool) -> None:
        (self._first_token if first else self._inter_token).observe(seconds)
        self._generated_tokens.inc()

    def drafted(self, tokens: int, accepted: int) -> None:
        self._drafted_tokens.inc(tokens)
        self._accepted_tokens.inc(accepted)

    def preempted(self) -> None:
        self._preemptions.inc()

    def ended(self, outcome: Outcome) -> None:
        self._sequences.labels(outcome).inc()
