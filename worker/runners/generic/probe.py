"""The capability probe finds out, by trying, what a model's own forward can do."""

import inspect
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch
from worker.errors import is_device_lost, summarize_error
from worker.loading.introspection import config_value, original_context
from worker.model.cache_tree import FlatCache, LeafPath
from worker.model.hf_forward import PADDING_STYLES, HfForward
from worker.quantization.linear.bnb import int8_outliers_disabled
from worker.rope_regime import RopeRegimes
from worker.runners.capacity import Capacity, Footprint
from worker.runners.checks import Check, Checker
from worker.runners.generic.cache_layout import CacheLayout
from worker.runners.generic.capabilities import Capabilities
from worker.runners.generic.footprint import measure_peak_bytes
from worker.runners.generic.prefix_cache import SNAPSHOT_MARGIN
from worker.runners.generic.runner import GenericRunner
from worker.runners.generic.sharing_limits import SharingLimits, find_sharing_limits
from worker.runners.probes import ProbePrompts
from worker.sequence import SequenceInfo

log = logging.getLogger(__name__)

_CACHED = "cached = own forward"
_BATCHED = "batched = own forward"
_CHUNKED = "chunked = own forward"
_REUSED = "reused prefix = own forward"

_UNLIMITED = Capacity(
    context_length=1 << 20,
    max_batch_size=2,
    num_pages=1 << 40,
    footprint=Footprint(per_token=1),
    activation_bytes=1 << 60,
)
_WINDOW_MASK_FUNCTIONS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
# No width of any model is 19, so an axis of this size must be one of tokens.
_TELLTALE_LENGTH = 19


class CapabilityProbe:
    """The probe finds out what a model's own code can cache and batch.

    It enables one capability at a time, and keeps each that passes its start-up check.
    """

    def __init__(
        self, forward: HfForward, probes: ProbePrompts, checker: Checker, context_length: int
    ) -> None:
        self._forward = forward
        self._probes = probes
        self._checker = checker
        self._context_length = context_length
        self._config = forward.model.config.get_text_config()
        window = config_value(self._config, "sliding_window", "attention_chunk_size", default=0)
        self._has_window = isinstance(window, int) and 0 < window < context_length
        self._capabilities = Capabilities()
        self._why_unbatched = ""

    def run(self) -> Capabilities:
        dependence = find_sharing_limits(self._forward, self._probes.prompt, self._context_length)
        boundary = _longest_shared_length(original_context(self._config), dependence)
        self._capabilities = Capabilities(rope=RopeRegimes(boundary))
        self._probe_caching()
        self._forward.probe_lm_head(self._probes.prompt(3))

        if self._capabilities.uses_cache and dependence.hazard:
            self._checker.record(Check(_BATCHED, False, dependence.hazard))
            self._why_unbatched = dependence.hazard
        elif self._capabilities.uses_cache:
            self._probe_batching()
            self._probe_chunking_and_reuse(dependence.prefill_hazard)

        if not self._capabilities.uses_cache:
            log.warning("Serving without a cache, slowly (%s)", self._why_unbatched)
        elif self._capabilities.padding is None:
            log.warning("Serving one sequence per forward (%s)", self._why_unbatched)
        return self._capabilities

    def measure_footprint(self) -> Footprint:
        """Measure the memory of the cache and of a forward. Call this after `run`."""
        uses_cache = self._capabilities.uses_cache
        footprint = self._cache_footprint() if uses_cache else Footprint(per_token=0)
        prompt = self._probes.prompt(_TELLTALE_LENGTH - self._probes.num_special_tokens)
        try:
            per_new_token, per_token_pair = measure_peak_bytes(
                lambda: self._prefill([prompt]), len(prompt)
            )
            per_cached_token = self._decode_peak(len(prompt)) if uses_cache else 0
        except Exception:  # The model may use kernels that torch's dispatcher does not see.
            log.debug("The forward's memory cannot be measured", exc_info=True)
            return footprint
        return replace(
            footprint,
            per_cached_token=max(footprint.per_cached_token, per_cached_token),
            per_new_token=max(0, per_new_token - footprint.per_token),
            per_token_pair=per_token_pair,
        )

    def _probe_caching(self) -> None:
        """Find the way of calling the model in which its cache works, if there is one."""
        forward = self._forward
        for gives_positions, needs_cache_object in itertools.product((False, True), repeat=2):
            forward.always_passes_positions = gives_positions or forward.expects_positions
            candidate = replace(self._capabilities, needs_cache_object=needs_cache_object)
            if self._adopt_if_correct(_CACHED, self._run_cached, candidate):
                return
        forward.always_passes_positions = forward.expects_positions
        self._capabilities = replace(self._capabilities, uses_cache=False)

    def _probe_batching(self) -> None:
        """Learn the axes of the cache, and find a way of padding that gives the right logits."""
        short = self._probes.prompt(1)
        long = self._probes.prompt(3)
        try:
            one_row = self._prefill([short])
            two_rows = self._prefill([short, short])
            longer_row = self._prefill([long])
            layout = CacheLayout(one_row, two_rows, longer_row, (len(short), len(long)))
        except Exception as error:
            if is_device_lost(error):
                raise
            self._checker.record(Check(_BATCHED, False, summarize_error(error)))
            self._why_unbatched = f"{_BATCHED}: {summarize_error(error)}"
            return
        self._capabilities = replace(self._capabilities, layout=layout)

        cache_grows = len(layout.state_paths) < len(FlatCache.flatten(one_row).tensors)
        in_place_attempts = [True, False] if cache_grows else [False]
        for in_place, padding in itertools.product(in_place_attempts, PADDING_STYLES):
            candidate = replace(self._capabilities, grows_in_place=in_place, padding=padding)
            if self._adopt_if_correct(_BATCHED, self._run_batched, candidate):
                return

        # The failure that is reported should be that of the usual padding, so it is tried last.
        candidate = replace(self._capabilities, padding=PADDING_STYLES[0])
        self._adopt_if_correct(_BATCHED, self._run_batched, candidate)
        # A single sequence may still grow in place. This trial is left out of the report.
        why_unbatched = self._why_unbatched
        results = self._checker.results
        candidate = replace(self._capabilities, grows_in_place=cache_grows)
        self._adopt_if_correct(_CACHED, self._run_cached, candidate)
        self._why_unbatched = why_unbatched
        self._checker.results = results

    def _probe_chunking_and_reuse(self, prefill_hazard: str | None) -> None:
        if prefill_hazard:
            self._checker.record(Check(_CHUNKED, False, prefill_hazard))
            return
        if self._has_window_only_in_cache():
            reason = "its cache has a window that its masks lack"
            self._checker.record(Check(_CHUNKED, False, reason))
            return
        candidate = replace(self._capabilities, chunked_prefill=True)
        self._adopt_if_correct(_CHUNKED, self._run_chunked, candidate)

        layout = self._capabilities.layout
        can_truncate = layout is not None and not layout.state_paths and not self._has_window
        candidate = replace(
            self._capabilities, reuses_prefixes=True, needs_early_snapshot=not can_truncate
        )
        self._adopt_if_correct(_REUSED, self._run_reused, candidate)

    def _has_window_only_in_cache(self) -> bool:
        """Return True if the cache drops old keys, but the attention masks have no window.

        The result then depends on how the tokens arrive, at lengths that no probe reaches.
        """
        cache = self._prefill([self._probes.prompt(1)])
        if not self._has_window or not any(getattr(cache, "is_sliding", ())):
            return False
        for module in self._forward.model.modules():
            source = inspect.getmodule(module)
            if source is not None and _WINDOW_MASK_FUNCTIONS & vars(source).keys():
                return False
        return True

    def _adopt_if_correct(
        self, name: str, run_probe: Callable[[Capabilities], Tensor], candidate: Capabilities
    ) -> bool:
        check = self._checker.verify(name, lambda: run_probe(candidate))
        if check.passed:
            self._capabilities = candidate
        elif name in (_CACHED, _BATCHED):
            self._why_unbatched = f"{name}: {check.detail}"
        return check.passed

    def _run_cached(self, candidate: Capabilities) -> Tensor:
        if self._prefill([self._probes.prompt(1)], candidate) is None:
            raise ValueError("the model returns no cache")
        return self._probes.run(self._new_runner(candidate))

    def _run_batched(self, candidate: Capabilities) -> Tensor:
        return self._probes.run(self._new_runner(candidate), batched=True)

    def _run_chunked(self, candidate: Capabilities) -> Tensor:
        logits = self._probes.run(self._new_runner(candidate), chunked=True)
        cached_tokens = self._probes.prompt(3)
        self._require_causal(cached_tokens)
        self._require_state_is_read(cached_tokens)
        return logits

    def _run_reused(self, candidate: Capabilities) -> Tensor:
        """Run the first prompt after another sequence that shares all but its last few tokens."""
        self._require_causal([])
        runner = self._new_runner(candidate)
        prompt = self._probes.prompts[0]
        num_shared = len(prompt) - SNAPSHOT_MARGIN // 2
        other_tokens = [token for token in self._probes.text if token != prompt[num_shared]]
        earlier_prompt = prompt[:num_shared] + other_tokens[:SNAPSHOT_MARGIN]
        earlier = SequenceInfo(earlier_prompt, prompt_length=len(earlier_prompt))
        runner.run(ForwardBatch((Chunk.of(earlier),)))
        runner.forget(earlier)

        first = self._probes.run(runner, num_cached=num_shared)
        second = self._probes.run(runner, num_cached=num_shared)
        if not torch.allclose(second, first, rtol=1e-3, atol=1e-3):
            raise ValueError("using a kept cache changes it")
        return first

    # The tolerance of a 16-bit or quantized model could hide the next two faults, so they are
    # looked for exactly.

    def _require_causal(self, cached_tokens: list[int]) -> None:
        """Raise if a token can see later ones. Code that expects one new token may mask nothing."""
        start = self._probes.text[3:5] if cached_tokens else self._probes.prompts[0][:2]
        ending, other_ending = list(dict.fromkeys(self._probes.text))[:2]
        with int8_outliers_disabled(self._forward.model):
            logits = self._logits_after(cached_tokens, [*start, ending])
            other_logits = self._logits_after(cached_tokens, [*start, other_ending])
        changes = (logits - other_logits).nan_to_num().norm(dim=-1)
        if changes[:-1].max() > 1e-3 * changes[-1]:
            raise ValueError("a token changes the logits before it")

    def _require_state_is_read(self, cached_tokens: list[int]) -> None:
        """Raise if a recurrent layer starts afresh when it gets more than one token.

        A NaN is planted in one state tensor of each kind. It must reach the logits either way.
        """
        tensors = FlatCache.flatten(self._prefill([cached_tokens])).tensors
        layout = self._capabilities.layout
        state_paths = layout.state_paths if layout else list(tensors)
        path_by_kind = {}
        for path in state_paths:
            attribute_names = tuple(step for step in path if isinstance(step, str))
            path_by_kind[tensors[path].shape, attribute_names] = path
        for path in path_by_kind.values():
            if not tensors[path].is_floating_point():
                continue
            after_one = self._logits_after(cached_tokens, self._probes.text[:1], poisoned=path)
            after_two = self._logits_after(cached_tokens, self._probes.text[:2], poisoned=path)
            if after_one.isnan().any() and not after_two.isnan().any():
                raise ValueError("the model drops its state when it gets several tokens")

    def _logits_after(
        self, cached_tokens: list[int], new_tokens: list[int], poisoned: LeafPath | None = None
    ) -> Tensor:
        """Return the logits of the new tokens. The cache's tensor at `poisoned` is made NaN."""

        def poison(path: LeafPath, tensor: Tensor) -> Tensor:
            return tensor * torch.nan if path == poisoned else tensor

        if cached_tokens:
            cache = self._prefill([cached_tokens])
        else:
            cache = self._empty_cache(self._capabilities)
        if poisoned is not None:
            cache = FlatCache.flatten(cache).unflatten(poison)
        input_ids = torch.tensor([cached_tokens + new_tokens], device=self._forward.device)
        slices, _ = self._forward.step_with_all_logits(input_ids, len(new_tokens), cache)
        return torch.cat(list(slices))

    def _cache_footprint(self) -> Footprint:
        """Compare the caches of two prompts that differ by two tokens."""
        short_prompt = self._probes.prompt(1)
        short = FlatCache.flatten(self._prefill([short_prompt]))
        long = FlatCache.flatten(self._prefill([self._probes.prompt(3)]))
        per_token = (long.nbytes - short.nbytes) // 2
        per_sequence = max(0, short.nbytes - per_token * len(short_prompt))

        # A cache that grows in place is copied a tensor at a time. Any other is copied whole.
        per_copied_token = per_token
        if self._capabilities.grows_in_place:
            growths = []
            for path, tensor in long.tensors.items():
                growths.append(tensor.nbytes - short.tensors.get(path, tensor).nbytes)
            per_copied_token = max(growths) // 2
        return Footprint(per_token, per_sequence, per_cached_token=per_copied_token)

    def _decode_peak(self, length: int) -> int:
        """Return a decode's working memory for each cached token.

        The batch is padded if the model allows it, since a mask may make attention repeat its keys.
        """
        runner = self._new_runner(self._capabilities)
        # Two steps come before the one that is measured, so that it has `length` tokens.
        prompts = [self._probes.prompt(length - self._probes.num_special_tokens - 2)]
        if self._capabilities.padding is not None:
            prompts.append(self._probes.prompt(2))
        starts = {SequenceInfo(prompt): 0 for prompt in prompts}

        def step() -> None:
            chunks = [Chunk.of(sequence, start) for sequence, start in starts.items()]
            runner.run(ForwardBatch(tuple(chunks)))
            for sequence in starts:
                starts[sequence] = len(sequence.tokens)
                sequence.tokens.append(self._probes.text[0])

        step()
        step()
        per_token, _ = measure_peak_bytes(step, length)
        return per_token // len(prompts)

    def _prefill(self, rows: list[list[int]], capabilities: Capabilities | None = None) -> object:
        """Return the model's cache after these prompts, which all have the same length."""
        input_ids = torch.tensor(rows, device=self._forward.device)
        length = input_ids.shape[1]
        empty = self._empty_cache(capabilities or self._capabilities)
        _, cache = self._forward.step(input_ids, length, empty, [length] * len(rows))
        return cache

    def _empty_cache(self, capabilities: Capabilities) -> object:
        return self._forward.new_cache() if capabilities.needs_cache_object else None

    def _new_runner(self, capabilities: Capabilities) -> GenericRunner:
        return GenericRunner(self._forward, capabilities, _UNLIMITED)


def _longest_shared_length(declared: int | None, dependence: SharingLimits) -> int | None:
    """Return the length past which a sequence runs as under `generate`, with nothing shared."""
    if dependence.hazard:
        return 1
    found = dependence.max_shared_length
    if found is None or (declared is not None and found + 1 >= declared):
        return declared
    log.info(
        "The model's code branches on the length, so sequences over %d tokens run alone", found
    )
    return found
