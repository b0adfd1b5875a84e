"""This module quantizes one matrix with GPTQ, which minimizes the error of its outputs.

First each block gets the best of several scales, of either sign. Then the columns are quantized
one at a time, those with the largest inputs first ("act-order"). The columns that are still to
come compensate for each one's error, in the proportions that the Hessian of the inputs gives.
With a Hessian of the outputs too, that is done for one group of rows after another, and the groups
that are still to come compensate in the same way.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worker.calibration.formats import QuantFormat, QuantizedScales
from worker.calibration.hessian import Hessian
from worker.calibration.output_hessian import OutputHessian
from worker.quantization.scales import BLOCK_SIZE, TINY_SCALE, slabs

_COLUMN_BATCH = 128  # This many columns receive all earlier columns' errors in one matmul.
# Without a Hessian of the outputs, at most so many rows are in float32 at once. It is a multiple of
# BLOCK_SIZE, so that no block lies in two batches.
_ROW_BATCH = 8192


@dataclass(frozen=True)
class QuantizedMatrix:
    """This is the result of quantizing a matrix."""

    format: QuantFormat
    codes: Tensor  # This has one byte for each weight.
    scales: QuantizedScales

    def dequantize(self) -> Tensor:
        scales = _scale_of_each_weight(self.scales.values, self.codes.shape)
        return self.format.levels[self.codes.int()].mul_(scales)

    def state_dict_entries(self, module_name: str) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds for the weight of this module."""
        tensors = self.format.store_codes(self.codes) | self.scales.tensors
        return {f"{module_name}.{key}": tensor.clone() for key, tensor in tensors.items()}


def quantize_matrix(
    weight: Tensor,
    quant_format: QuantFormat,
    hessian: Hessian | None,
    dtype: torch.dtype,
    output_hessian: OutputHessian | None = None,
) -> QuantizedMatrix:
    """Quantize a weight of a model that computes in `dtype`.

    Without a Hessian, the scales are still searched for, but each weight takes its nearest level.
    """
    importance = hessian.column_importance if hessian else torch.ones(weight.shape[1])
    best_scales = [_search_scales(slab, quant_format, importance) for _, slab in slabs(weight)]
    stored_scales = quant_format.store_scales(torch.cat(best_scales), weight.shape, dtype)
    block_scales = stored_scales.values.masked_fill(stored_scales.values == 0, TINY_SCALE)

    if hessian is not None and output_hessian is not None:
        scales = _scale_of_each_weight(block_scales, weight.shape)
        codes = _gptq_by_row_group(weight.float(), scales, quant_format, hessian, output_hessian)
        return QuantizedMatrix(quant_format, codes, stored_scales)

    batches = []
    scale_batches = block_scales.split(_ROW_BATCH // BLOCK_SIZE * weight.shape[1])
    for rows, batch_scales in zip(weight.split(_ROW_BATCH), scale_batches, strict=True):
        scales = _scale_of_each_weight(batch_scales, rows.shape)
        if hessian is None:
            batches.append(_nearest_codes(rows / scales, quant_format))
        else:
            batches.append(_gptq(rows.float(), scales, quant_format, hessian))
    return QuantizedMatrix(quant_format, torch.cat(batches), stored_scales)


def _scale_of_each_weight(block_scales: Tensor, shape: torch.Size) -> Tensor:
    """Repeat the scales. bitsandbytes cuts the flattened matrix, so a block may cross rows."""
    return block_scales.repeat_interleave(BLOCK_SIZE)[: shape.numel()].view(shape)


def _search_scales(slab: Tensor, quant_format: QuantFormat, column_importance: Tensor) -> Tensor:
    """Return each block's scale with the least squared error, weighted by `column_importance`."""
    blocks = _as_blocks(slab)
    importance = _as_blocks(column_importance.expand_as(slab))
    absmax = blocks.abs().amax(1, keepdim=True).clamp(min=TINY_SCALE)
    blocks = blocks / absmax
    weighted_blocks = importance * blocks

    best_scales = torch.ones(len(blocks))
    best_gains = torch.zeros(len(blocks))
    # The levels are asymmetric, so a negative scale may fit better.
    negative_factors = [-factor for factor in quant_format.scale_factors]
    for factor in (*quant_format.scale_factors, *negative_factors):
        codes = _nearest_codes(blocks / factor, quant_format)
        levels = quant_format.levels.index_select(0, codes.flatten().int()).view_as(codes)
        # For these codes, least squares gives the best scale and the squared error that it removes.
        correlations = (weighted_blocks * levels).sum(1)
        squared_norms = (importance * levels * levels).sum(1) + TINY_SCALE
        scales = correlations / squared_norms
        gains = scales * correlations
        best_scales = torch.where(gains > best_gains, scales, best_scales)
        best_gains = best_gains.maximum(gains)
    return best_scales * absmax[:, 0]


def _gptq_by_row_group(
    weight: Tensor,
    scales: Tensor,
    quant_format: QuantFormat,
    hessian: Hessian,
    output_hessian: OutputHessian,
) -> Tensor:
    """Return the codes that GPTQ chooses, when each group of rows makes up for the earlier ones."""
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    errors = torch.empty_like(weight)
    for group in output_hessian.row_groups():
        rows = torch.cat([part.rows for part in group])
        feedback = torch.cat([part.shares @ errors[part.earlier_rows] for part in group])
        group_codes = _gptq(weight[rows] + feedback, scales[rows], quant_format, hessian)
        codes[rows] = group_codes
        errors[rows] = weight[rows] - quant_format.levels[group_codes.int()] * scales[rows]
    return codes


def _gptq(weight: Tensor, scales: Tensor, quant_format: QuantFormat, hessian: Hessian) -> Tensor:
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
        codes[batch] = _quantize_columns(
            targets, residuals[batch], scales[batch], quant_format, feedback[batch, batch]
        )
    original_order = hessian.column_order.argsort()
    return codes[original_order].T.contiguous()


def _quantize_columns(
    targets: Tensor, residuals: Tensor, scales: Tensor, quant_format: QuantFormat, feedback: Tensor
) -> Tensor:
    """Quantize a batch of columns in turn, and turn their residuals into their errors.

    This runs in numpy, because each of its many small operations costs less there than in torch.
    """
    levels = quant_format.levels.numpy()
    errors = residuals.numpy()
    shares = feedback.T.contiguous().numpy()
    codes = np.empty(errors.shape, np.uint8)
    for column, (target, scale) in enumerate(zip(targets.numpy(), scales.numpy(), strict=True)):
        target += shares[column, :column] @ errors[:column]
        codes[column] = quant_format.nearest_codes(target / scale)
        errors[column] -= levels.take(codes[column]) * scale
    return torch.from_numpy(codes)


def _nearest_codes(normalized: Tensor, quant_format: QuantFormat) -> Tensor:
    return torch.from_numpy(quant_format.nearest_codes(normalized.numpy()))


def _as_blocks(matrix: Tensor) -> Tensor:
    """Return the flattened matrix as [blocks, BLOCK_SIZE], padded with zeros."""
    padding = -matrix.numel() % BLOCK_SIZE
    return torch.nn.functional.pad(matrix.flatten(), (0, padding)).view(-1, BLOCK_SIZE)
