"""This module finds what a checkpoint's custom code depends on that a short probe cannot show.

The start-up checks try batching, chunked prefill and prefix caching on a few dozen ordinary
tokens. Code that looks at a length, at certain token ids or at the size of an activation passes
those checks. Yet it gives another result when its tokens are grouped otherwise than `generate`
groups them. So the real model runs under the taint analysis, and the generic runner shares
forward passes and caches only where the analysis finds that safe.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor, nn

from worker.compat.operands import OperandLog, Threshold
from worker.errors import is_device_lost
from worker.loading.introspection import find_embedding, has_custom_code
from worker.model.cache_tree import FlatCache, clone_leaf
from worker.model.dataflow.findings import Observations, Origin
from worker.model.dataflow.taint import TaintTracker
from worker.model.hf_forward import HfForward

log = logging.getLogger(__name__)

# There are three lengths, because the number of tokens that an expert gets may happen to differ
# between two, and would then look like a length.
_PROMPT_LENGTHS = (3, 6, 12)
# The start-up checks try both sides of a threshold of fewer tokens than this.
_MIN_THRESHOLD = 8
_MODULE_SETATTR = nn.Module.__setattr__.__code__


@dataclass(frozen=True)
class SharingLimits:
    """These are the limits that a model's code sets on batching, chunking and prefix caching."""

    # This is the length of the longest sequence that the code treats like a short one.
    max_shared_length: int | None = None
    # This says why no sequence may share a forward pass, a cache or module state with another.
    hazard: str | None = None
    # This says why a prompt must be prefilled whole, although decodes may be batched.
    prefill_hazard: str | None = None


def find_sharing_limits(
    hf_forward: HfForward, make_prompt: Callable[[int], list[int]], context: int
) -> SharingLimits:
    """Run a model's custom code under the taint analysis, and return the limits that it sets.

    `make_prompt` returns a prompt of a given length, and `context` is the longest sequence served.
    The models in transformers declare such things in their configs, so they are not examined.
    """
    if not has_custom_code(hf_forward.model):
        return SharingLimits()
    probe = _TaintProbe(hf_forward)
    try:
        for length in _PROMPT_LENGTHS:
            probe.run(make_prompt(length))
    except Exception as error:
        if is_device_lost(error):
            raise
        log.debug("The forward cannot be analysed", exc_info=True)

    prefill_hazards = _violations(probe.prefills.values())
    hazards = _violations(probe.decodes.values()) + probe.state_hazards
    if probe.sets_attributes:
        # What the code saw in one sequence's prompt may then act on another sequence's decodes.
        hazards += prefill_hazards
    return SharingLimits(
        max_shared_length=_longest_safe_length(probe, context),
        hazard=hazards[0] if hazards else None,
        prefill_hazard=prefill_hazards[0] if prefill_hazards else None,
    )


class _TaintProbe:
    """The probe runs prefills and decodes of the real model under the taint analysis."""

    def __init__(self, hf_forward: HfForward) -> None:
        # The observations are keyed by the length of the sequence.
        self.prefills: dict[int, Observations] = {}
        self.decodes: dict[int, Observations] = {}
        self.state_hazards: list[str] = []
        self.sets_attributes = False
        self._hf_forward = hf_forward
        self._tracker = TaintTracker(idealize=False)
        self._tracker.vocab_size = len(find_embedding(hf_forward.model).weight)
        self._tracker.max_experts = sys.maxsize  # Any ranking is taken for a router's.

    def run(self, prompt: list[int]) -> None:
        """Prefill a prompt, and then run the same decode step twice to see if state is kept."""
        length = len(prompt)
        self.prefills[length], cache = self._observe_step(prompt, length, cache=None)
        if cache is None:
            return
        after_first = self._decode(prompt, cache)
        after_second = self._decode(prompt, cache)
        for name, value in after_second.items():
            if after_first.get(name) != value:
                self.state_hazards.append(f"its code keeps state between forwards ({name})")
                return

    def _decode(self, prompt: list[int], cache: object) -> dict[str, object]:
        """Decode one token on a copy of the cache, and return the modules' attributes after it."""
        cache_copy = FlatCache.flatten(cache).unflatten(clone_leaf)
        tokens = [*prompt, prompt[0]]
        self.decodes[len(tokens)], _ = self._observe_step(tokens, 1, cache_copy)
        return _scalar_attributes(self._hf_forward.model)

    def _observe_step(
        self, tokens: list[int], num_new: int, cache: object
    ) -> tuple[Observations, object]:
        """Compute the last `num_new` tokens. Return what was observed, and the updated cache."""
        input_ids = torch.tensor([tokens], device=self._hf_forward.device)
        # The ids are marked only as they enter the forward pass. `prepare_inputs_for_generation`
        # always gets all of a sequence's ids, so it is free to look at them.
        model = self._hf_forward.model
        hook = model.register_forward_pre_hook(self._mark_token_ids, with_kwargs=True)
        previous_profiler = sys.getprofile()
        sys.setprofile(self._watch_for_setattr)
        try:
            with hook, self._tracker.observing(log_comparisons=True) as observations:
                _, cache = self._hf_forward.step(input_ids, num_new, cache, [len(tokens)])
        finally:
            sys.setprofile(previous_profiler)
        return observations, cache

    def _watch_for_setattr(self, frame: FrameType, event: str, arg: object) -> None:
        """Notice any assignment to a module's attribute, even of the value that it already had."""
        if frame.f_code is _MODULE_SETATTR:
            self.sets_attributes = True

    def _mark_token_ids(self, model: nn.Module, args: object, kwargs: dict[str, Tensor]) -> None:
        self._tracker.mark(kwargs["input_ids"], Origin.TOKEN_IDS)


def _violations(forwards: Iterable[Observations]) -> list[str]:
    violations = []
    for observations in forwards:
        violations += observations.violations
    return violations


def _longest_safe_length(probe: _TaintProbe, context: int) -> int | None:
    """Return the length before the code's first threshold, or None if the context has none."""
    thresholds = _python_thresholds(probe.prefills) | _python_thresholds(probe.decodes)

    # A window that both prefill and decode apply gives one result however tokens are grouped.
    in_prefill = _tensor_thresholds(probe.prefills)
    in_decode = _tensor_thresholds(probe.decodes)
    sites_in_both = _sites(in_prefill) & _sites(in_decode)
    for threshold in in_prefill | in_decode:
        if threshold.site not in sites_in_both:
            thresholds.add(threshold)

    # A test with `>=` acts at the threshold itself, so the last safe length is the one before.
    lengths = [threshold.length - 1 for threshold in thresholds if threshold.length < context - 1]
    return min(lengths, default=None)


def _python_thresholds(forwards: dict[int, Observations]) -> set[Threshold]:
    logs = {length: seen.python_comparisons for length, seen in forwards.items()}
    return _confirmed_thresholds(logs)


def _tensor_thresholds(forwards: dict[int, Observations]) -> set[Threshold]:
    logs = {length: seen.tensor_comparisons for length, seen in forwards.items()}
    return _confirmed_thresholds(logs)


def _confirmed_thresholds(logs: dict[int, OperandLog]) -> set[Threshold]:
    """Return the thresholds at those sites whose operand changed with every change of length."""
    if len(logs) < len(_PROMPT_LENGTHS):
        return set()
    estimates = []
    for shorter, longer in itertools.pairwise(logs):
        thresholds = logs[shorter].thresholds(shorter, logs[longer], longer)
        estimates.append({found for found in thresholds if found.length >= _MIN_THRESHOLD})
    confirmed_sites = set.intersection(*map(_sites, estimates))
    return {found for found in estimates[-1] if found.site in confirmed_sites}


def _sites(thresholds: set[Threshold]) -> set[str]:
    return {threshold.site for threshold in thresholds}


def _scalar_attributes(model: nn.Module) -> dict[str, object]:
    """Return the numbers and strings that the model's modules hold, by their qualified names."""
    attributes: dict[str, object] = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float | str):
                attributes[f"{path}.{name}".lstrip(".")] = value
    return attributes
