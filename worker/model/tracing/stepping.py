"""Running the twin's own code: on a short prompt, or one step after a synthetic past."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor
from transformers import Cache

from worker.model.cache_tree import CacheParts
from worker.model.dataflow.taint import Observations, Source
from worker.model.hf_forward import HfForward
from worker.model.spec import Decoder, UnsupportedError
from worker.model.tracing.synthetic_cache import SyntheticPast
from worker.model.tracing.trace import Routing, Trace
from worker.model.tracing.tracing_model import Analysis, TracingModel

PROMPT = 7  # tokens
_SHORTER_PROMPT = 3  # less than half, so that even a rounded logarithm of the length differs
_LARGEST_HEAD = 512


class Stepper:
    def __init__(
        self, twin: TracingModel, new_cache: Callable[[], object], text: list[int]
    ) -> None:
        self.twin = twin
        self.cache_window: int | None = None  # the smallest of the model's own cache
        self.edges: set[int] = set()  # distances from a query at which a mask changes
        self._calls = HfForward(twin.model, new_cache)
        self._text = text[:PROMPT]
        self._caches: list[object] = []
        self._head_counts: set[int] = set()

    def learn_heads(self, decoder: Decoder) -> None:
        for layer in decoder.layers:
            self._head_counts |= {layer.mixer.heads.num_heads, layer.mixer.heads.group_size}

    def tokens(self, start: int, end: int) -> list[int]:
        return [self._text[position % len(self._text)] for position in range(start, end)]

    def short(self, gain: float, length: int, routing: Routing, analysis: Analysis) -> Trace:
        forward = partial(self._calls.reference, self.tokens(0, length))
        return self.twin.run_own_code(forward, gain, routing, analysis)[0]

    @cached_property
    def prefills(self) -> dict[int, Observations]:
        """What the code showed on prompts of two lengths. Their caches are kept for `step`."""
        first = self._prefill(PROMPT, None)
        own = self._caches[0]
        if isinstance(own, Cache):
            windows = [getattr(layer, "sliding_window", None) for layer in own.layers]
            self.cache_window = min(filter(None, windows), default=None)
        if own is not None and not self.cache_window:
            return {PROMPT: first, _SHORTER_PROMPT: self._prefill(_SHORTER_PROMPT, None)}
        # In a cache that forgets nothing, a window must show in the mask.
        self._caches.clear()
        cache_class = type(self._calls.new_cache())
        return {n: self._prefill(n, cache_class()) for n in (PROMPT, _SHORTER_PROMPT)}

    def is_distinct(self, length: int, new: int) -> bool:
        """True if an axis of that many keys cannot be taken for one of heads or of channels."""
        return not {length, length - new} & self._other_sizes

    def lengths_below(self, limit: int, new: int) -> Iterator[int]:
        return (n for n in range(limit, PROMPT + new, -1) if self.is_distinct(n, new))

    def step(
        self, length: int, new: int, analysis: Analysis
    ) -> tuple[Trace, SyntheticPast, Observations]:
        """Compute the last `new` of `length` tokens, again if a mask had an edge out of sight."""
        assert self.prefills
        ids = torch.tensor(self._text).repeat(length // len(self._text) + 1)[None, :length]
        self.twin.dataflow.mark(ids, Source.TOKEN_IDS)
        for attempt in itertools.count():
            past = SyntheticPast(length, new, self.edges)
            cache = past.as_cache(self._caches[0], self._caches[1], (PROMPT, _SHORTER_PROMPT))

            def forward(cache: object = cache) -> Tensor:
                return self._calls.step(ids, new, cache, [length])[0]

            trace, seen = self.twin.run_own_code(forward, 1.0, "fixed", analysis)
            self.edges |= past.edges
            if past.has_every_edge:
                break
            if attempt:
                raise UnsupportedError(f"it has no part for its attention mask at {length} tokens")
        return trace, past, seen

    @cached_property
    def _other_sizes(self) -> set[int]:
        assert self.prefills
        tensors = CacheParts.of(self._caches[0]).tensors.values()
        sizes = {size for tensor in tensors for size in tensor.shape if size <= _LARGEST_HEAD}
        return sizes | self._head_counts

    def _prefill(self, length: int, cache: object) -> Observations:
        ids = torch.tensor([self.tokens(0, length)])
        self.twin.dataflow.mark(ids, Source.TOKEN_IDS)

        def forward() -> Tensor:
            logits, filled = self._calls.step(ids, length, cache, [length])
            self._caches.append(filled)
            return logits

        return self.twin.run_own_code(forward, 1.0, "fixed", "operands")[1]
