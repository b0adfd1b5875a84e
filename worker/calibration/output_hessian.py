"""An output Hessian says which errors in a matrix's outputs cancel in the model's predictions.

GPTQ treats each row alone. YAQA (Tseng et al., 2025) adds this second Kronecker factor, so that the
rows which are quantized later make up for the errors of earlier ones too. The gain is largest
within the heads of the query and key projections, so a block-diagonal Hessian keeps most of it.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from worker.calibration.hessian import damping, upper_cholesky

# A block has the most rows of these with which a model's Hessians fit `_MAX_BYTES`, or the fewest.
_BLOCK_SIZES = (1024, 512, 256, 128, 64)
_MAX_BYTES = 1 << 30
_NUM_GROUPS = 16  # The rows of one group are quantized together, and cannot help each other.
# This shrinks the Hessian toward its diagonal, in the same way as in hessian.py.
_SHRINKAGE = 10
_MIN_NORM = 1e-20  # It stands in for zero in a divisor.


class RowFeedback(NamedTuple):
    """Some rows are quantized toward their weights plus `shares @ errors[earlier_rows]`."""

    rows: Tensor
    earlier_rows: Tensor
    shares: Tensor


def choose_block_size(output_widths: Collection[int]) -> int:
    """Return the block size for a model whose matrices have so many outputs each."""
    for block_size in _BLOCK_SIZES:
        if hessian_bytes(output_widths, block_size) <= _MAX_BYTES:
            return block_size
    return _BLOCK_SIZES[-1]


def hessian_bytes(output_widths: Collection[int], block_size: int) -> int:
    """Return the memory that the Hessians of all these matrices take."""
    num_entries = 0
    for width in output_widths:
        whole_blocks, remainder = divmod(width, block_size)
        num_entries += whole_blocks * block_size**2 + remainder**2
    return num_entries * torch.float32.itemsize


class OutputHessian:
    """This is the block-diagonal `G.T @ G` of the gradients of a matrix's outputs."""

    def __init__(self, width: int, block_size: int) -> None:
        self._block_size = block_size
        self._block_rows: tuple[Tensor, ...] = torch.arange(width).split(block_size)
        self._blocks = [torch.zeros(len(rows), len(rows)) for rows in self._block_rows]
        self._num_tokens = 0

    def add(self, gradients: Tensor) -> None:
        """Take [tokens, outputs] gradients. Only their directions count, since sizes are noisy."""
        directions = torch.nn.functional.normalize(gradients, dim=1, eps=_MIN_NORM)
        for block, part in zip(self._blocks, directions.split(self._block_size, 1), strict=True):
            block.addmm_(part.T, part)
        self._num_tokens += len(gradients)

    def row_groups(self) -> list[list[RowFeedback]]:
        """Return the groups of rows in the order of their quantization, with a part per block."""
        groups: list[list[RowFeedback]] = [[] for _ in range(_NUM_GROUPS)]
        for block, block_rows in zip(self._blocks, self._block_rows, strict=True):
            order, factor = self._factor(block)
            rows = block_rows[order]
            start = 0
            for group, group_rows in zip(groups, rows.chunk(_NUM_GROUPS), strict=False):
                own = slice(start, start + len(group_rows))
                shares = torch.linalg.solve_triangular(
                    factor[own, own].T, factor[:start, own].T, upper=False
                )
                group.append(RowFeedback(group_rows, rows[:start], shares))
                start = own.stop
        return [group for group in groups if group]

    def remaining_loss(self) -> float:
        """Estimate the share of a matrix's loss that is left when its rows help each other."""
        with_feedback = 0.0
        without_feedback = 0.0
        for block in self._blocks:
            _, factor = self._factor(block)
            without_feedback += float(factor.square().sum())
            for group in torch.arange(len(block)).chunk(_NUM_GROUPS):
                with_feedback += float(factor[group][:, group].square().sum())
        return with_feedback / without_feedback

    def _factor(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """Return a block's rows from the most sensitive on, and its upper Cholesky factor."""
        diagonal = block.diagonal()
        shrinkage = _SHRINKAGE * len(block) / self._num_tokens
        regularized = block + torch.diag(shrinkage * diagonal + damping(diagonal))
        order = diagonal.argsort(descending=True)
        return order, upper_cholesky(regularized, order)
