"""This module gives a decoder its backend and KV cache, and so makes a fused runner of it."""

from typing import NamedTuple

from worker.engine.runner import Runner
from worker.kv_cache.spec import CacheSpec, KVCacheLayout, plan_layout, single_group_layout
from worker.loading.model import LoadedModel
from worker.model.spec import Decoder
from worker.runners.backends.native.backend import NativeBackend
from worker.runners.backends.native.caches import native_cache_specs
from worker.runners.backends.torch.builder import build_torch_backend
from worker.runners.backends.torch.caches import torch_cache_specs
from worker.runners.capacity import Capacity, Footprint, MemoryBudget
from worker.runners.checks import Check
from worker.runners.fused import FusedRunner
from worker.sampling.gpu import LogitsFactory


class BuiltRunner(NamedTuple):
    """This is a new fused runner, with its capacity and the checks of its backend's kernels."""

    runner: Runner
    capacity: Capacity
    checks: list[Check]


def backend_cache_specs(decoder: Decoder, loaded: LoadedModel) -> list[CacheSpec]:
    if loaded.kernels:
        return native_cache_specs(decoder, loaded.plan.kv_cache_dtype)
    return torch_cache_specs(decoder, loaded.plan.has_int8_kv_cache)


def build_fused_runner(
    decoder: Decoder, loaded: LoadedModel, budget: MemoryBudget, make_logits: LogitsFactory
) -> BuiltRunner:
    layout = _cache_layout(backend_cache_specs(decoder, loaded), budget)
    if not loaded.kernels:
        backend, capacity, checks = build_torch_backend(decoder, layout, budget, make_logits)
        return BuiltRunner(
            FusedRunner(decoder, backend, capacity.num_state_slots), capacity, checks
        )
    capacity = budget.capacity(Footprint.of_layout(layout))
    num_pages, num_state_slots = budget.allocation(capacity, layout)
    native = NativeBackend(decoder, loaded.kernels, layout, num_pages, num_state_slots, loaded.plan)
    return BuiltRunner(FusedRunner(decoder, native, capacity.num_state_slots), capacity, [])


def _cache_layout(specs: list[CacheSpec], budget: MemoryBudget) -> KVCacheLayout:
    options = budget.options
    if budget.draft_token_bytes:
        # The two models share one page table, so it has to cover every position.
        return single_group_layout(specs)
    return plan_layout(specs, budget.context_length, options.max_step_tokens)
