"""This module launches the Triton matmul. It chooses the tiles, and how to split the inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.transfer import Array, upload
from worker.quantization.linear.device_weight import CodeKind, DeviceWeight
from worker.runners.backends.triton import cards, matmul_kernel, nibbles


class Tile(NamedTuple):
    """A tile is what one program computes at a time."""

    rows: int
    outputs: int
    inputs: int  # This is for 4-bit codes. Wider ones get fewer, in as many bytes.
    num_warps: int
    num_stages: int


# A launch takes the first tile that has enough rows, or else the last. These tiles need the fewest
# instructions for each weight without spilling, as `python -m bench.gpu.instructions` counts them.
_TENSOR_CORE_TILES = (
    Tile(8, 64, 256, num_warps=4, num_stages=3),
    Tile(16, 32, 256, num_warps=2, num_stages=3),
    Tile(32, 128, 128, num_warps=4, num_stages=3),
    Tile(64, 128, 128, num_warps=8, num_stages=3),
)
_FMA_TILES = (
    Tile(1, 128, 64, num_warps=4, num_stages=2),
    Tile(8, 64, 32, num_warps=4, num_stages=2),
    Tile(32, 64, 32, num_warps=4, num_stages=2),
)
_MIN_TILE_INPUTS = 32
_MIN_STEPS_PER_SPLIT = 2
_WARPS_PER_CORE = (16, 8, 4)  # Splits are proposed that give each core so many warps.
_SUM_BLOCK = 512


class LaunchConfig(NamedTuple):
    """This is one way to run a matmul. It is right for any number of rows, and fast for some."""

    tile: Tile
    num_splits: int  # With few rows, the inputs are split so that all cores have work (split-K).


class ExpertBlocks(NamedTuple):
    """Expert blocks hold the pairs of a token and an expert, with one expert to a block."""

    block_experts: Tensor
    sorted_pairs: Tensor  # Each block has as many entries as a tile has rows.
    num_pairs: int


class Matmul:
    """This multiplies by some matrices of one layout, and returns their outputs side by side.

    With experts, `weights` has the matrices of one expert after those of another.
    """

    def __init__(
        self, weights: Sequence[DeviceWeight], dtype: torch.dtype, num_experts: int = 1
    ) -> None:
        self._weights = weights  # The table holds only addresses, so this keeps the tensors alive.
        self._dtype = dtype
        self._format = weights[0].format
        self._sizes = [weight.num_outputs for weight in weights[: len(weights) // num_experts]]
        device = weights[0].tensors.codes.device
        self._card = cards.card_of(device)

        arrays: list[Array] = [_table(weights, self._sizes)]
        if self._format.kind is CodeKind.CODEBOOK:
            arrays.append(nibbles.codebook_words(self._format, dtype))
        self._table, *codebook = upload(arrays, device)
        self._codebook = codebook[0] if codebook else None

    def launches(self, num_rows: int, num_experts: int = 1) -> list[LaunchConfig]:
        """Propose launches for so many rows of each busy expert, with the most splits first."""
        has_mma = self._card.uses_tensor_cores(self._dtype)
        tiles = _TENSOR_CORE_TILES if has_mma else _FMA_TILES
        tile = self._fitted(next((tile for tile in tiles if tile.rows >= num_rows), tiles[-1]))
        num_programs = num_experts * triton.cdiv(num_rows, tile.rows)
        num_programs *= sum(triton.cdiv(size, tile.outputs) for size in self._sizes)
        most_splits = self._format.num_inputs // (tile.inputs * _MIN_STEPS_PER_SPLIT)

        launches = []
        for warps in _WARPS_PER_CORE:
            wanted_splits = self._card.cores * warps // (tile.num_warps * num_programs)
            launch = LaunchConfig(tile, max(1, min(wanted_splits, most_splits)))
            if launch not in launches:
                launches.append(launch)
        return launches

    def __call__(
        self, x: Tensor, launch: LaunchConfig, blocks: ExpertBlocks | None = None
    ) -> Tensor:
        """Multiply rows of `x`. With experts, the result has a row for each pair."""
        tile, num_splits = launch
        code_format = self._format
        if x.shape[1] != code_format.num_inputs:
            raise ValueError(f"a matrix of {code_format.num_inputs} inputs got {x.shape[1]}")
        num_rows = blocks.num_pairs if blocks else len(x)
        num_row_blocks = len(blocks.block_experts) if blocks else triton.cdiv(num_rows, tile.rows)
        tiles_per_matrix = triton.cdiv(max(self._sizes), tile.outputs)
        out = x.new_empty(num_rows, sum(self._sizes))
        # A single split writes straight to `out`.
        partial_shape = (num_splits, *out.shape) if num_splits > 1 else (1,)
        partial_sums = x.new_empty(partial_shape, dtype=torch.float32)
        span = tile.inputs
        if code_format.group_size < code_format.num_inputs:
            span = math.gcd(code_format.group_size, tile.inputs)

        with torch.cuda.device_of(x):
            # Programs that read the same weights are neighbours, so they meet in the L2 cache.
            matmul_kernel.multiply[num_row_blocks, len(self._sizes) * tiles_per_matrix, num_splits](
                x.contiguous(),
                self._table,
                blocks.block_experts if blocks else None,
                blocks.sorted_pairs if blocks else None,
                self._codebook,
                out,
                partial_sums,
                *self._weights[0].tensors,
                num_rows,
                num_rows // len(x),
                len(self._sizes),
                tiles_per_matrix,
                out.stride(0),
                kind=int(code_format.kind),
                num_inputs=code_format.num_inputs,
                row_stride=code_format.row_stride,
                column_stride=code_format.column_stride,
                codes_per_byte=code_format.codes_per_byte,
                ptx=nibbles.dequantizing_ptx(code_format, self._dtype),
                ptx_constraints=nibbles.constraints(code_format.kind),
                zero_point=code_format.zero_point + nibbles.level_offset(code_format, self._dtype),
                group_size=code_format.group_size,
                groups_per_block=code_format.groups_per_block,
                span=span,
                row_block=tile.rows,
                output_block=tile.outputs,
                input_block=tile.inputs,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                maxnreg=cards.MAX_REGISTERS,
            )
            if num_splits > 1:
                _sum_splits[triton.cdiv(out.numel(), _SUM_BLOCK),](
                    partial_sums, out, out.numel(), num_splits, block=_SUM_BLOCK
                )
        return out

    def _fitted(self, tile: Tile) -> Tile:
        """Narrow a tile for codes that are wider than 4 bits, and for a matrix with few inputs."""
        code_bits = 8 * self._weights[0].tensors.codes.itemsize // self._format.codes_per_byte
        inputs = min(tile.inputs * 4 // code_bits, triton.next_power_of_2(self._format.num_inputs))
        return tile._replace(inputs=max(inputs, _MIN_TILE_INPUTS))


def _table(weights: Sequence[DeviceWeight], sizes: list[int]) -> Array:
    """Return a row of `matmul_kernel.TABLE_COLUMNS` for each matrix."""
    layout = weights[0].layout
    rows = []
    for index, weight in enumerate(weights):
        position = index % len(sizes)
        if weight.layout != layout or weight.num_outputs != sizes[position]:
            raise ValueError("matrices that would share a launch differ in their format")
        if weight.tensors.codes.data_ptr() % matmul_kernel.CODES_ALIGNMENT:
            raise ValueError("a matrix is not aligned in memory")
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in weight.tensors]
        rows.append([*addresses, weight.num_outputs, sum(sizes[:position])])
    return np.array(rows, np.int64)


@triton.jit(do_not_specialize=["size", "num_splits"])
def _sum_splits(
    partial_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    num_splits: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Add the splits in a fixed order. Atomic additions would round differently on each run."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for split in range(num_splits):
        total += tl.load(partial_sums_ptr + split * size + index, mask=index < size, other=0.0)
    tl.store(out_ptr + index, total.to(out_ptr.dtype.element_ty), mask=index < size)
