"""Putting the torch back end together for the devices at hand, and fitting it in their memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.engine.step_planner import most_rows
from worker.errors import is_out_of_memory
from worker.kv_cache.page_pool import pages_for
from worker.model.spec import Attention, Decoder, MoE, find_parts
from worker.runners.backends.torch import cuda_graphs
from worker.runners.backends.torch.attention import GatheredAttention
from worker.runners.backends.torch.backend import (
    TorchBackend,
    torch_token_bytes,
    with_slopes_in_place,
)
from worker.runners.backends.torch.kernel_selection import SelectedKernels, select_kernels
from worker.runners.capacity import Capacity, Footprint, MemoryBudget
from worker.runners.checks import PROBE_PAGES, Check
from worker.sampling.gpu import LogitsFactory
from worker.sampling.metadata import SamplingMetadata, TokenParams
from worker.sampling.params import SCORE_ROWS

_FRAGMENTATION = 1.25  # what the allocator takes, for each byte that tensors do


def assemble(
    decoder: Decoder, budget: MemoryBudget, make_logits: LogitsFactory
) -> tuple[TorchBackend, Capacity, list[Check]]:
    d, footprint = with_slopes_in_place(decoder), Footprint(torch_token_bytes(decoder))
    if budget.devices[0].type != "cuda":
        capacity = budget.capacity(footprint)
        return (
            TorchBackend(d, max(capacity.pages, PROBE_PAGES), SelectedKernels(), make_logits),
            capacity,
            [],
        )
    pieces, checks = select_kernels(d)
    if not budget.settled:
        budget = _with_activations(TorchBackend(d, 0, pieces, make_logits), budget, footprint)
    torch.cuda.empty_cache()
    capacity = budget.capacity(footprint)
    backend = TorchBackend(d, max(capacity.pages, PROBE_PAGES), pieces, make_logits)
    if why := _no_graphs(d, pieces):
        return backend, capacity, [*checks, Check(cuda_graphs.CHECK, False, f"not tried: {why}")]
    captured = backend.graphs.capture(_rows(budget), PROBE_PAGES + pages_for(capacity.context))
    return backend, capacity, [*checks, captured]


def _with_activations(
    backend: TorchBackend, budget: MemoryBudget, footprint: Footprint
) -> MemoryBudget:
    longest = min(budget.context, max(2, budget.most_room // footprint.per_token))
    try:
        return replace(budget, activations=_peaks(backend, budget, longest))
    except Exception as error:  # the engine shrinks a step that does not fit
        if not is_out_of_memory(error):
            raise
        return budget


def _rows(budget: MemoryBudget) -> int:
    batch = budget.options.max_batch_size
    return most_rows(batch) if budget.options.speculation else batch


def _no_graphs(d: Decoder, pieces: SelectedKernels) -> str | None:
    if pieces.attention is GatheredAttention:
        return "plain attention has a shape for each length"
    if find_parts(d, MoE):
        return "experts are chosen on the host"
    devices = {p.weight.device for p in (d.embedding, *(a.out for a in find_parts(d, Attention)))}
    return "the layers lie on several GPUs" if len(devices) > 1 else None


def _peaks(backend: TorchBackend, budget: MemoryBudget, longest: int) -> tuple[int, ...]:
    """The memory of the dearest step on each GPU. All its pages are one, so it needs no cache."""
    rows, new = _rows(budget), min(budget.options.max_step_tokens, longest)
    sequence = Sequence([0] * longest, pages=[0] * pages_for(longest))
    decodes = [Chunk(sequence, longest - 1, longest)] * rows
    one = np.zeros(1, np.intp)
    dearest = SamplingMetadata(TokenParams(1, 0, 0.5), (one, 2.0), alternatives=1)

    def whole_step() -> None:
        hidden = backend.hidden_states([*decodes, Chunk(sequence, longest - new, longest)])
        backend.logits(hidden[:SCORE_ROWS])
        backend.logits(hidden[:rows]).draw(list(range(rows)), [dearest] * rows)

    def measured(work: Callable[[], object]) -> list[int]:
        before = [torch.cuda.memory_allocated(device) for device in budget.devices]
        for device in budget.devices:
            torch.cuda.reset_peak_memory_stats(device)
        work()
        peaks = map(torch.cuda.max_memory_allocated, budget.devices)
        return [peak - start for peak, start in zip(peaks, before, strict=True)]

    # Graphs keep a decode's memory to themselves, so it counts beside the step's.
    both = zip(measured(whole_step), measured(lambda: backend.hidden_states(decodes)), strict=True)
    return tuple(int(_FRAGMENTATION * sum(pair)) for pair in both)
