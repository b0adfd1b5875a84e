"""What a checkpoint's own code depends on that a short probe cannot show.

The start-up checks try batching, chunked prefill and prefix caching on a few dozen plain tokens.
Code that looks at a length, at certain token ids or at the size of an activation passes them, and
still gives another result when its tokens arrive in other groups than under `generate`.
"""

import itertools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor, nn

from worker.compat.operands import OperandLog, Threshold
from worker.errors import is_device_lost
from worker.loading.introspection import find_embedding, has_custom_code
from worker.model.cache_tree import CacheParts, cloned
from worker.model.dataflow.taint import Dataflow, Observations, Source
from worker.model.hf_forward import HfForward

log = logging.getLogger(__name__)

# Three, since the number of tokens that an expert gets may happen to differ between two.
_TEXT_LENGTHS = (3, 6, 12)
_LEAST_THRESHOLD = 8  # tokens; the start-up checks try both sides of a smaller one
_SETATTR = nn.Module.__setattr__.__code__


@dataclass(frozen=True)
class Dependence:
    threshold: int | None = None  # the longest sequence that the code treats like a short one
    hazard: str | None = None  # why no sequence may share a forward, a cache or module state
    prefill_hazard: str | None = None  # why a prompt must be whole, though decodes may be batched


def find_dependence(
    calls: HfForward, prompt: Callable[[int], list[int]], context: int
) -> Dependence:
    """transformers' own models declare such things in their configs, so they are not examined."""
    if not has_custom_code(calls.model):
        return Dependence()
    probe = _Probe(calls)
    try:
        for length in _TEXT_LENGTHS:
            probe.run(prompt(length))
    except Exception as error:
        if is_device_lost(error):
            raise
        log.debug("The forward cannot be analysed", exc_info=True)

    thresholds: set[Threshold] = set()
    in_tensors = []
    for forwards in (probe.prefills, probe.decodes):
        thresholds |= _confirmed({n: seen.in_python for n, seen in forwards.items()})
        in_tensors.append(_confirmed({n: seen.in_tensors for n, seen in forwards.items()}))
    # A window that prefill and decode both apply gives one result however the tokens arrive.
    shared = set.intersection(*({found.site for found in each} for each in in_tensors))
    thresholds |= {found for each in in_tensors for found in each if found.site not in shared}
    # `>=` acts at the threshold itself, so the last safe length is the one before.
    lengths = [found.length - 1 for found in thresholds if found.length < context - 1]
    in_prefill = [reason for seen in probe.prefills.values() for reason in seen.violations]
    hazards = [reason for seen in probe.decodes.values() for reason in seen.violations]
    hazards += probe.counters
    if probe.sets_attributes:  # what it saw in one prompt may then act on another's decodes
        hazards += in_prefill
    threshold = min(lengths, default=None)
    return Dependence(threshold, next(iter(hazards), None), next(iter(in_prefill), None))


def _confirmed(logs: dict[int, OperandLog]) -> set[Threshold]:
    """Return the thresholds at the sites whose operand changed with each change of length."""
    steps = [
        own.thresholds(length, other, other_length)
        for (length, own), (other_length, other) in itertools.pairwise(logs.items())
    ]
    if len(steps) < len(_TEXT_LENGTHS) - 1:
        return set()
    ahead = [{found for found in step if found.length >= _LEAST_THRESHOLD} for step in steps]
    sites = set.intersection(*({found.site for found in step} for step in ahead))
    return {found for found in ahead[-1] if found.site in sites}


class _Probe:
    """Runs the real model under the taint analysis."""

    def __init__(self, calls: HfForward) -> None:
        self.prefills: dict[int, Observations] = {}
        self.decodes: dict[int, Observations] = {}
        self.counters: list[str] = []
        self.sets_attributes = False
        self._calls = calls
        self._dataflow = Dataflow(idealise=False)
        self._dataflow.vocabulary = len(find_embedding(calls.model).weight)
        self._dataflow.experts = sys.maxsize  # any ranking is taken for a router's

    def run(self, tokens: list[int]) -> None:
        length = len(tokens)
        self.prefills[length], cache = self._step(tokens, length, None)
        if cache is None:
            return
        states = []
        for _ in range(2):
            copy = CacheParts.of(cache).joined(cloned)
            self.decodes[length + 1], _ = self._step([*tokens, tokens[0]], 1, copy)
            states.append(_plain_attributes(self._calls.model))
        changed = [name for name, value in states[1].items() if states[0].get(name) != value]
        if changed:
            self.counters.append(f"its code keeps state between forwards ({changed[0]})")

    def _step(self, tokens: list[int], new: int, cache: object) -> tuple[Observations, object]:
        ids = torch.tensor([tokens], device=self._calls.device)
        # `prepare_inputs_for_generation` always gets all of a row's ids, so it may look at them.
        hook = self._calls.model.register_forward_pre_hook(self._mark_ids, with_kwargs=True)
        profiler = sys.getprofile()
        sys.setprofile(self._note_call)
        try:
            with hook, self._dataflow.observing(log_operands=True) as seen:
                cache = self._calls.step(ids, new, cache, [len(tokens)])[1]
        finally:
            sys.setprofile(profiler)
        return seen, cache

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        """An assignment shows here even when it gives an attribute the value that it had."""
        if frame.f_code is _SETATTR:
            self.sets_attributes = True

    def _mark_ids(self, _: nn.Module, args: object, kwargs: dict[str, Tensor]) -> None:
        self._dataflow.mark(kwargs["input_ids"], Source.TOKEN_IDS)


def _plain_attributes(model: nn.Module) -> dict[str, object]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str)
    }
