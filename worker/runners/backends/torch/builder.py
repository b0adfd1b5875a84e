"""This module builds the torch backend for the devices at hand, and fits it in their memory."""

from array import array
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from worker.engine.batch import Chunk, ForwardBatch
from worker.engine.speculative.planner import max_decode_rows
from worker.errors import is_out_of_memory
from worker.kv_cache.page_pool import pages_for
from worker.kv_cache.spec import KVCacheLayout
from worker.model.spec import Decoder
from worker.runners.backends.torch.backend import TorchBackend, with_constants_on_devices
from worker.runners.backends.torch.kernel_selection import SelectedKernels, select_kernels
from worker.runners.capacity import Capacity, Footprint, MemoryBudget
from worker.runners.checks import Check
from worker.sampling.gpu import LogitsFactory
from worker.sampling.metadata import SamplingMetadata, TokenParams
from worker.sampling.params import PROMPT_LOGPROBS_ROWS
from worker.sequence import SequenceInfo

_FRAGMENTATION = 1.25  # torch's allocator takes this much for each byte that tensors take.


def build_torch_backend(
    decoder: Decoder, layout: KVCacheLayout, budget: MemoryBudget, make_logits: LogitsFactory
) -> tuple[TorchBackend, Capacity, list[Check]]:
    """On CUDA, also select the Triton kernels, profile the memory and capture the graphs."""
    decoder = with_constants_on_devices(decoder)
    is_cuda = budget.devices[0].type == "cuda"
    kernels = SelectedKernels()
    checks: list[Check] = []
    if is_cuda:
        kernels, checks = select_kernels(decoder, max_step_rows(budget), layout.is_int8)
        if not budget.fixed_capacity:
            without_cache = TorchBackend(decoder, layout, 0, 1, kernels, make_logits)
            budget = _profile_memory(without_cache, budget)
            del without_cache
        torch.cuda.empty_cache()

    capacity = budget.capacity(Footprint.of_layout(layout))
    num_pages, num_state_slots = budget.allocation(capacity, layout)
    backend = TorchBackend(decoder, layout, num_pages, num_state_slots, kernels, make_logits)
    if not is_cuda:
        return backend, capacity, checks

    checks.append(backend.capture_graphs(_max_decode_rows(budget), capacity.context_length))
    return backend, capacity, checks


def max_step_rows(budget: MemoryBudget) -> int:
    return budget.options.max_step_tokens + _max_decode_rows(budget)


def _max_decode_rows(budget: MemoryBudget) -> int:
    options = budget.options
    if options.speculation:
        return max_decode_rows(options.max_batch_size)
    return options.max_batch_size


def _profile_memory(backend: TorchBackend, budget: MemoryBudget) -> MemoryBudget:
    """Return the budget with the measured peak of a step's activations on each GPU."""
    most_pages = pages_for(budget.room_beside_weights // max(1, backend.layout.bytes_per_slot))
    longest = backend.layout.longest_sequence(most_pages, budget.context_length)
    try:
        peaks = _activation_peaks(backend, budget, max(2, longest))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return budget  # The engine will shrink any step that does not fit.
    return replace(budget, activation_peaks=peaks)


def _activation_peaks(backend: TorchBackend, budget: MemoryBudget, length: int) -> tuple[int, ...]:
    """Measure the largest step. All of its pages are page 0, so it needs no cache."""
    num_rows = _max_decode_rows(budget)
    sequence = SequenceInfo([0] * length)
    tables = (array("i", [0] * pages_for(length)),) * len(backend.layout.groups)
    decodes = (Chunk.of(sequence, length - 1, page_tables=tables),) * num_rows
    prefill_start = max(0, length - budget.options.max_step_tokens)
    prefill = Chunk.of(sequence, prefill_start, page_tables=tables)
    # This takes the most memory to sample: it has top-p, a penalty and log-probabilities.
    penalty = (np.zeros(1, np.intp), 2.0)
    sampling = SamplingMetadata(TokenParams(temperature=1, top_p=0.5), penalty, num_top_logprobs=1)

    def largest_step() -> None:
        hidden = backend.hidden_states(ForwardBatch((*decodes, prefill)))
        backend.logits(hidden[:PROMPT_LOGPROBS_ROWS])
        backend.logits(hidden[:num_rows]).sample(list(range(num_rows)), [sampling] * num_rows)

    step_peaks = _peak_bytes(largest_step, budget.devices)
    # The CUDA graphs keep a decode's memory to themselves, so that counts beside the step's.
    decode_peaks = _peak_bytes(lambda: backend.hidden_states(ForwardBatch(decodes)), budget.devices)
    totals = [step + decode for step, decode in zip(step_peaks, decode_peaks, strict=True)]
    return tuple(int(_FRAGMENTATION * total) for total in totals)


def _peak_bytes(action: Callable[[], object], devices: tuple[torch.device, ...]) -> list[int]:
    """Return how far the memory of each device rose during the action."""
    before = {}
    for device in devices:
        before[device] = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    action()
    return [torch.cuda.max_memory_allocated(device) - before[device] for device in devices]
