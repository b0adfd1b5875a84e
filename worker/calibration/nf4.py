"""This module quantizes one matrix to NF4 with GPTQ, which minimizes the error of its outputs.

First each block gets the best of several scales, of either sign. Then the columns are quantized
one at a time, those with the largest inputs first ("act-order"). The columns that are still to
come compensate for each one's error, in the proportions that the Hessian of the inputs gives.
With a Hessian of the outputs too, that is done for one group of rows after another, and the groups
that are still to come compensate in the same way.
"""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from worker.calibration.hessian import Hessian
from worker.calibration.output_hessian import OutputHessian
from worker.quantization.scales import (
    BLOCK_SIZE,
    bitsandbytes_functions,
    nf4_scales,
    rounded_to_nf4,
    slabs,
)

# The scale search starts from these multiples of a block's absmax. NF4's levels are asymmetric, so
# a negative scale may fit better.
_SCALE_FACTORS = (1.0, 0.93, 0.86, 0.78, 0.68, 1.08, -1.0, -0.93, -0.86, -0.78, -0.68, -1.08)
_EPSILON = 1e-30  # It stands in for zero in a divisor.
_COLUMN_BATCH = 128  # This many columns receive all earlier columns' errors in one matmul.
_DOUBLE_QUANT_BLOCK = 256  # Under double quantization, this many scales share a scale.
_TABLE_STEPS_PER_UNIT = 1024  # This is the resolution of the table of nearest codes.


class QuantState(Protocol):
    """This is the part of bitsandbytes' `QuantState` that is used here."""

    absmax: Tensor
    state2: object  # This is the state of the scales' own quantization.

    def as_dict(self, packed: bool) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Nf4Matrix:
    """This is a quantized matrix in bitsandbytes' layout."""

    packed_codes: Tensor  # Each byte holds two codes, the first in its high nibble.
    quant_state: QuantState

    def state_dict_entries(self, name: str) -> dict[str, Tensor]:
        """Return the tensors that transformers would save for the weight of this name."""
        entries = {name: self.packed_codes}
        for key, tensor in self.quant_state.as_dict(packed=True).items():
            entries[f"{name}.{key}"] = tensor.clone()
        return entries


def round_to_nearest(weight: Tensor) -> Tensor:
    """Return the dequantized weight under plain NF4, which is what `--dtype int4` serves."""
    if weight.shape[1] % BLOCK_SIZE:
        return rounded_to_nf4(weight)
    plain = nf4_scales(weight)
    blocks = weight.float().contiguous().view(len(weight), -1, BLOCK_SIZE)
    normalized = blocks / plain.ranges[..., None].clamp(min=_EPSILON)
    codes = torch.bucketize(normalized, _level_midpoints(), out_int32=True)
    return _nf4_levels()[codes].mul_(plain.scales[..., None]).view(weight.shape)


def quantize_matrix(
    weight: Tensor,
    hessian: Hessian | None,
    dtype: torch.dtype,
    output_hessian: OutputHessian | None = None,
) -> tuple[Nf4Matrix, Tensor]:
    """Return the quantized matrix, and its dequantized values in float32.

    Without a Hessian, the scales are still searched for, but each weight takes its nearest level.
    """
    weight = weight.float()
    importance = hessian.column_importance if hessian else torch.ones(weight.shape[1])
    quant_state = _search_quant_state(weight, importance, dtype)
    # bitsandbytes cuts the flattened matrix into blocks, so a block may cross rows.
    flat_scales = _dequantize_scales(quant_state).repeat_interleave(BLOCK_SIZE)
    scales = flat_scales[: weight.numel()].view_as(weight)
    if hessian is None:
        codes = _nearest_codes_(weight / scales)
    elif output_hessian is None:
        codes = _gptq_codes(weight, scales, hessian)
    else:
        codes = _gptq_codes_by_row_group(weight, scales, hessian, output_hessian)
    quantized = Nf4Matrix(_pack_nibbles(codes), quant_state)
    return quantized, _nf4_levels()[codes.int()].mul_(scales)


def _search_quant_state(weight: Tensor, importance: Tensor, dtype: torch.dtype) -> QuantState:
    """Return a state that holds the best scale of each block, under double quantization."""
    functional = bitsandbytes_functions()
    scales = torch.cat([_search_scales(slab, importance) for _, slab in slabs(weight)])
    scale_codes, scale_state = functional.quantize_blockwise(scales, blocksize=_DOUBLE_QUANT_BLOCK)
    quant_state: QuantState = functional.QuantState(
        absmax=scale_codes,
        shape=weight.shape,
        code=_nf4_levels(),
        blocksize=BLOCK_SIZE,
        quant_type="nf4",
        dtype=dtype,
        offset=torch.zeros(()),
        state2=scale_state,
    )
    return quant_state


def _dequantize_scales(quant_state: QuantState) -> Tensor:
    """Return the scales as a loader will see them, except that none is zero."""
    functional = bitsandbytes_functions()
    scales: Tensor = functional.dequantize_blockwise(quant_state.absmax, quant_state.state2)
    return scales.masked_fill_(scales == 0, _EPSILON)


def _search_scales(slab: Tensor, column_importance: Tensor) -> Tensor:
    """Return each block's scale with the least squared error, weighted by `column_importance`."""
    blocks = _as_blocks(slab)
    importance = _as_blocks(column_importance.expand_as(slab))
    absmax = blocks.abs().amax(1, keepdim=True).clamp(min=_EPSILON)
    blocks = blocks / absmax
    weighted_blocks = importance * blocks

    best_scales = torch.ones(len(blocks))
    best_gains = torch.zeros(len(blocks))
    for factor in _SCALE_FACTORS:
        levels = _nf4_levels()[_nearest_codes_(blocks / factor)]
        # For these codes, least squares gives the best scale and the squared error that it removes.
        correlations = (weighted_blocks * levels).sum(1)
        squared_norms = (importance * levels * levels).sum(1) + _EPSILON
        scales = correlations / squared_norms
        gains = scales * correlations
        best_scales = torch.where(gains > best_gains, scales, best_scales)
        best_gains = best_gains.maximum(gains)
    return best_scales * absmax[:, 0]


def _gptq_codes_by_row_group(
    weight: Tensor, scales: Tensor, hessian: Hessian, output_hessian: OutputHessian
) -> Tensor:
    """Return the codes that GPTQ chooses, when each group of rows makes up for the earlier ones."""
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    errors = torch.empty_like(weight)
    for group in output_hessian.row_groups():
        rows = torch.cat([part.rows for part in group])
        feedback = torch.cat([part.shares @ errors[part.earlier_rows] for part in group])
        group_codes = _gptq_codes(weight[rows] + feedback, scales[rows], hessian)
        codes[rows] = group_codes
        errors[rows] = weight[rows] - _nf4_levels()[group_codes.int()] * scales[rows]
    return codes


def _gptq_codes(weight: Tensor, scales: Tensor, hessian: Hessian) -> Tensor:
    """Return the codes that GPTQ chooses, given each weight's scale.

    Column k is quantized toward its own weights plus `error_feedback[j, k]` times the error of
    each earlier column j.
    """
    feedback = hessian.error_feedback
    # Row k of these is the k-th column to be quantized. Its residual is its weights until then, and
    # its quantization error afterwards.
    residuals = weight.T[hessian.column_order]
    scales = scales.T[hessian.column_order]
    codes = torch.empty(residuals.shape, dtype=torch.uint8)
    for start in range(0, len(residuals), _COLUMN_BATCH):
        batch = slice(start, start + _COLUMN_BATCH)
        targets = torch.addmm(residuals[batch], feedback[:start, batch].T, residuals[:start])
        codes[batch] = _quantize_batch(
            targets, residuals[batch], scales[batch], feedback[batch, batch]
        )
    original_order = hessian.column_order.argsort()
    return codes[original_order].T.contiguous()


def _quantize_batch(targets: Tensor, residuals: Tensor, scales: Tensor, feedback: Tensor) -> Tensor:
    """Quantize a batch of columns in turn, and turn their residuals into their errors.

    This runs in numpy, because each of its many small operations costs less there than in torch.
    """
    levels = _nf4_levels().numpy()
    code_table = _nearest_code_table().numpy()
    errors = residuals.numpy()
    shares = feedback.T.contiguous().numpy()
    codes = np.empty(errors.shape, np.uint8)
    for column, (target, scale) in enumerate(zip(targets.numpy(), scales.numpy(), strict=True)):
        target += shares[column, :column] @ errors[:column]
        normalized = np.minimum(np.maximum(target / scale, -1), 1)
        codes[column] = code_table.take(((normalized + 1) * _TABLE_STEPS_PER_UNIT).astype(np.intp))
        errors[column] -= levels.take(codes[column]) * scale
    return torch.from_numpy(codes)


def _as_blocks(matrix: Tensor) -> Tensor:
    """Return the flattened matrix as [blocks, BLOCK], padded with zeros."""
    padding = -matrix.numel() % BLOCK_SIZE
    return torch.nn.functional.pad(matrix.flatten(), (0, padding)).view(-1, BLOCK_SIZE)


def _pack_nibbles(codes: Tensor) -> Tensor:
    padding = codes.numel() % 2
    pairs = torch.nn.functional.pad(codes.flatten().byte(), (0, padding)).view(-1, 2)
    return pairs[:, :1] << 4 | pairs[:, 1:]


@cache
def _nf4_levels() -> Tensor:
    """Return the 16 values, from -1 to 1, that NF4's codes stand for."""
    levels: Tensor = bitsandbytes_functions().get_4bit_type("nf4", "cpu")
    return levels


def _level_midpoints() -> Tensor:
    levels = _nf4_levels()
    return (levels[:-1] + levels[1:]) / 2


@cache
def _nearest_code_table() -> Tensor:
    """Return the code that is nearest to the middle of each step from -1 to 1."""
    steps = torch.arange(2 * _TABLE_STEPS_PER_UNIT + 1)
    step_middles = (steps + 0.5) / _TABLE_STEPS_PER_UNIT - 1
    return torch.bucketize(step_middles, _level_midpoints(), out_int32=True)


def _nearest_codes_(normalized: Tensor) -> Tensor:
    """Return the code of the level nearest to each value. This overwrites `normalized`."""
    steps = normalized.clamp_(-1, 1).add_(1).mul_(_TABLE_STEPS_PER_UNIT).int()
    return _nearest_code_table().index_select(0, steps.flatten()).view_as(steps)
