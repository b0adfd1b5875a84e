"""This module runs all the experts of a layer in two grouped matmuls, without asking the host.

A pair is a token and one of its experts, and has the number `token * top_k + choice`. One kernel
sorts the pairs into blocks that each have one expert. The launches depend only on the number of
tokens, so a CUDA graph can replay them.
"""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.model import reference
from worker.model.spec import MLP, MoE, Projection
from worker.quantization.linear.device_weight import DeviceWeight
from worker.runners.backends.torch.device_weights import device_weight_of
from worker.runners.backends.triton.matmul import ExpertBlocks, Matmul
from worker.runners.backends.triton.matmul_kernel import NO_EXPERT

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_SCAN_BLOCK = 256  # A program looks at so many pairs at a time.
_MIN_HISTOGRAM_BINS = 32


class GroupedExperts:
    """This computes the weighted sum of each token's experts, for one layer."""

    def __init__(self, moe: MoE, dtype: torch.dtype, activate: reference.Activate) -> None:
        if len({_arithmetic(expert) for expert in moe.experts}) > 1:
            raise ValueError("the experts of a layer differ in their activations")
        self._moe = moe
        self._activate = activate
        up = _weights(projection for expert in moe.experts for projection in expert.up)
        down = _weights(expert.down for expert in moe.experts)
        self._up = Matmul(up, dtype, len(moe.experts))
        self._down = Matmul(down, dtype, len(moe.experts))
        self.layout = (up[0].layout, down[0].layout)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        num_tokens, top_k = expert_ids.shape
        num_experts = len(self._moe.experts)
        num_busy_experts = min(num_experts, num_tokens * top_k)
        rows_per_expert = triton.cdiv(num_tokens * top_k, num_busy_experts)
        up_launch = self._up.launches(rows_per_expert, num_busy_experts)[0]
        down_launch = self._down.launches(rows_per_expert, num_busy_experts)[0]

        blocks = sort_pairs(expert_ids, num_experts, up_launch.tile.rows)
        activated = self._activate(self._moe.experts[0], [self._up(x, up_launch, blocks)])
        outputs = self._down(activated, down_launch, blocks).view(num_tokens, top_k, -1)
        return torch.bmm(weights.to(x.dtype)[:, None], outputs)[:, 0]


def _arithmetic(expert: MLP) -> object:
    return expert.activation, expert.gate_half, expert.interleaved, expert.clamped, len(expert.up)


def _weights(projections: Iterable[Projection]) -> list[DeviceWeight]:
    weights = []
    for projection in projections:
        weight = device_weight_of(projection)
        if weight is None:
            raise ValueError(f"the Triton matmul does not read the format of {projection.name}")
        weights.append(weight)
    return weights


def sort_pairs(expert_ids: Tensor, num_experts: int, block_rows: int) -> ExpertBlocks:
    """Sort the pairs by expert, and pad each expert's pairs to whole blocks."""
    num_pairs = expert_ids.numel()
    # Each expert may leave one block partly empty, but no block is used without a pair.
    num_blocks = min(num_pairs, num_pairs // block_rows + num_experts)
    block_experts = expert_ids.new_empty(num_blocks, dtype=torch.int32)
    sorted_pairs = expert_ids.new_empty(num_blocks * block_rows, dtype=torch.int32)
    with torch.cuda.device_of(expert_ids):
        _sort_pairs[num_experts,](
            expert_ids.contiguous(),
            block_experts,
            sorted_pairs,
            num_pairs,
            num_blocks,
            num_bins=max(_MIN_HISTOGRAM_BINS, triton.next_power_of_2(num_experts)),
            block_rows=block_rows,
            scan_block=_SCAN_BLOCK,
        )
    return ExpertBlocks(block_experts, sorted_pairs, num_pairs)


@triton.jit(do_not_specialize=["num_pairs", "num_blocks"])
def _sort_pairs(
    expert_ids_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    num_pairs: tl.tensor,
    num_blocks: tl.tensor,
    num_bins: tl.constexpr,
    block_rows: tl.constexpr,
    scan_block: tl.constexpr,
) -> None:
    """Write the blocks of one expert. Each program counts all pairs, so none waits for another."""
    expert = tl.program_id(0)
    offsets = tl.arange(0, scan_block)
    counts = tl.zeros([num_bins], tl.int32)
    for first_pair in range(0, num_pairs, scan_block):
        is_pair = first_pair + offsets < num_pairs
        ids = tl.load(expert_ids_ptr + first_pair + offsets, mask=is_pair, other=0)
        counts += tl.histogram(ids.to(tl.int32), num_bins, mask=is_pair)
    bins = tl.arange(0, num_bins)
    block_counts = tl.cdiv(counts, block_rows)
    first_block = tl.sum(tl.where(bins < expert, block_counts, 0))
    end_block = tl.sum(tl.where(bins <= expert, block_counts, 0))

    next_row = first_block * block_rows
    for first_pair in range(0, num_pairs, scan_block):
        pair = first_pair + offsets
        ids = tl.load(expert_ids_ptr + pair, mask=pair < num_pairs, other=_NO_EXPERT)
        is_own = (ids == expert).to(tl.int32)
        tl.store(sorted_pairs_ptr + next_row + tl.cumsum(is_own, 0) - 1, pair, mask=is_own == 1)
        next_row += tl.sum(is_own)
    padding = next_row + tl.arange(0, block_rows)
    tl.store(sorted_pairs_ptr + padding, _NO_EXPERT, mask=padding < end_block * block_rows)

    # The last expert's program also marks the blocks that nobody uses.
    end = tl.where(expert == tl.num_programs(0) - 1, num_blocks, end_block)
    for start in range(first_block, end, scan_block):
        block = start + offsets
        owner = tl.where(block < end_block, expert, _NO_EXPERT)
        tl.store(block_experts_ptr + block, owner, mask=block < end)
