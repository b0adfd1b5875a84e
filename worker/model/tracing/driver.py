"""The driver runs a tracing model on a short prompt, or for one step after a synthetic KV cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from transformers import Cache

from worker.model.cache_tree import FlatCache
from worker.model.dataflow.findings import Observations, Origin
from worker.model.hf_forward import HfForward
from worker.model.spec import Decoder, UnsupportedError
from worker.model.tracing.synthetic_cache import SyntheticKVCache
from worker.model.tracing.trace import Routing, Trace
from worker.model.tracing.tracing_model import Analysis, TracingModel

PROMPT_LENGTH = 7
# This is less than half of the other length, so that even their rounded logarithms differ.
_SHORTER_PROMPT_LENGTH = 3
_MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class Prefill:
    """A prefill is a short prompt that was run as `generate` would run it."""

    length: int
    cache: object  # This is the model's own cache after the prompt.
    observations: Observations


@dataclass(frozen=True)
class Step:
    """A step is a forward pass of a few new tokens after a synthetic KV cache."""

    trace: Trace
    cache: SyntheticKVCache
    observations: Observations


class ForwardDriver:
    """The driver makes the inputs and the caches for a tracing model's forward passes."""

    def __init__(
        self, tracing_model: TracingModel, new_cache: Callable[[], object], token_ids: list[int]
    ) -> None:
        """Every sequence is made by repeating the first few of `token_ids`."""
        self.tracing_model = tracing_model
        # This is the smallest sliding window of the model's own cache. `prefills` sets it.
        self.cache_window: int | None = None
        self._hf_forward = HfForward(tracing_model.model, new_cache)
        self._token_ids = token_ids[:PROMPT_LENGTH]
        self._known_edges: set[int] = set()
        self._head_counts: set[int] = set()

    def avoid_head_counts(self, decoder: Decoder) -> None:
        """Make `is_unambiguous_length` reject lengths that equal a number of heads."""
        for attention in decoder.attentions:
            heads = attention.heads
            self._head_counts |= {heads.num_heads, heads.group_size}

    def token_ids(self, start: int, end: int) -> list[int]:
        """Return the token ids at a range of positions."""
        period = len(self._token_ids)
        return [self._token_ids[position % period] for position in range(start, end)]

    def run_prompt(self, length: int, gain: float, routing: Routing, analysis: Analysis) -> Trace:
        """Trace a plain forward pass of a short prompt, with logits for every position."""
        forward = partial(self._hf_forward.reference_logits, self.token_ids(0, length))
        trace, _ = self.tracing_model.run(forward, gain, routing, analysis)
        return trace

    @cached_property
    def prefills(self) -> tuple[Prefill, Prefill]:
        """These are prefills of a prompt and of a shorter one, which `run_step` builds upon."""
        first = self._prefill(PROMPT_LENGTH, cache=None)
        if isinstance(first.cache, Cache):
            windows = [getattr(layer, "sliding_window", None) for layer in first.cache.layers]
            self.cache_window = min(filter(None, windows), default=None)
        if first.cache is not None and not self.cache_window:
            return first, self._prefill(_SHORTER_PROMPT_LENGTH, cache=None)
        # A cache that is made without a config evicts nothing, so a window must show in the mask.
        cache_class = type(self._hf_forward.new_cache())
        longer = self._prefill(PROMPT_LENGTH, cache_class())
        shorter = self._prefill(_SHORTER_PROMPT_LENGTH, cache_class())
        return longer, shorter

    def is_unambiguous_length(self, length: int, num_new: int) -> bool:
        """Return True if a step's axis of keys cannot be mistaken for one of heads or channels.

        A synthetic KV cache recognizes that axis only by its size.
        """
        return self._other_axis_sizes.isdisjoint({length, length - num_new})

    def step_lengths(self, limit: int, num_new: int) -> Iterator[int]:
        """Yield the sequence lengths that `run_step` can take, from `limit` downward."""
        for length in range(limit, PROMPT_LENGTH + num_new, -1):
            if self.is_unambiguous_length(length, num_new):
                yield length

    def run_step(self, length: int, num_new: int, analysis: Analysis) -> Step:
        """Trace the last `num_new` tokens of a sequence of `length`, after a synthetic KV cache.

        If a mask has an edge at a key that was not sampled, the step runs again with that key.
        """
        num_repeats = length // len(self._token_ids) + 1
        input_ids = torch.tensor(self._token_ids).repeat(num_repeats)[None, :length]
        self.tracing_model.tracker.mark(input_ids, Origin.TOKEN_IDS)
        for _ in range(2):
            step = self._attempt_step(input_ids, num_new, analysis)
            self._known_edges |= step.cache.observed_edges
            if step.cache.samples_every_edge:
                return step
        raise UnsupportedError(f"its attention mask at {length} tokens is not supported")

    def _attempt_step(self, input_ids: Tensor, num_new: int, analysis: Analysis) -> Step:
        longer, shorter = self.prefills
        length = input_ids.shape[1]
        synthetic = SyntheticKVCache(length, num_new, self._known_edges)
        cache = synthetic.as_model_cache(longer.cache, longer.length, shorter.cache, shorter.length)

        def forward() -> Tensor:
            logits, _ = self._hf_forward.step(input_ids, num_new, cache, [length])
            return logits

        trace, observations = self.tracing_model.run(
            forward, gain=1.0, routing="fixed", analysis=analysis
        )
        return Step(trace, synthetic, observations)

    @cached_property
    def _other_axis_sizes(self) -> set[int]:
        """These are the sizes that an axis of heads or of channels may have."""
        prefill, _ = self.prefills
        sizes = set(self._head_counts)
        for tensor in FlatCache.flatten(prefill.cache).tensors.values():
            sizes.update(size for size in tensor.shape if size <= _MAX_HEAD_DIM)
        return sizes

    def _prefill(self, length: int, cache: object) -> Prefill:
        input_ids = torch.tensor([self.token_ids(0, length)])
        self.tracing_model.tracker.mark(input_ids, Origin.TOKEN_IDS)
        filled_cache: object = None

        def forward() -> Tensor:
            nonlocal filled_cache
            logits, filled_cache = self._hf_forward.step(input_ids, length, cache, [length])
            return logits

        _, observations = self.tracing_model.run(
            forward, gain=1.0, routing="fixed", analysis="comparisons"
        )
        return Prefill(length, filled_cache, observations)
