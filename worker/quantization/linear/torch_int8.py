"""This module multiplies by int8 matrices with torch alone, for a CPU without the C kernels."""

import torch
from torch import Tensor

from worker.quantization.scales import BLOCK_SIZE, INT8_MAX, TINY_SCALE, slabs

# With more input rows than this, dequantizing for a float32 matmul is faster than the int8 kernel.
_MAX_ROWS_FOR_INT8_KERNEL = 48


class TorchInt8Matrix:
    """This matrix holds int8 codes with one scale for each row."""

    device = torch.device("cpu")

    def __init__(self, weight: Tensor) -> None:
        num_rows, num_columns = weight.shape
        self.shape = (num_rows, num_columns)
        self._padding = -num_columns % BLOCK_SIZE  # Torch's kernel reads whole vectors.
        self._codes = torch.zeros(num_rows, num_columns + self._padding, dtype=torch.int8)
        self._scales = torch.empty(num_rows)
        # Torch's kernel takes its scales in bfloat16, so it gets ones and ours are applied after.
        self._unit_scales = torch.ones(num_rows, dtype=torch.bfloat16)
        self.nbytes = self._codes.nbytes
        self.assign(weight)

    def assign(self, weight: Tensor) -> None:
        for first_row, slab in slabs(weight):
            rows = slice(first_row, first_row + len(slab))
            self._scales[rows] = slab.abs().amax(1).clamp(min=TINY_SCALE) / INT8_MAX
            self._codes[rows, : self.shape[1]] = (slab / self._scales[rows, None]).round()

    def multiply(self, x: Tensor) -> Tensor:
        inputs = torch.nn.functional.pad(x.reshape(-1, self.shape[1]), (0, self._padding))
        if len(inputs) <= _MAX_ROWS_FOR_INT8_KERNEL:
            inputs = inputs.bfloat16().contiguous()
            unscaled = torch._weight_int8pack_mm(inputs, self._codes, self._unit_scales)
        else:
            unscaled = torch.cat([inputs.float() @ slab.T for _, slab in slabs(self._codes)], 1)
        return (unscaled * self._scales).view(*x.shape[:-1], self.shape[0])

    def rows(self, ids: Tensor) -> Tensor:
        return self._codes[ids, : self.shape[1]] * self._scales[ids, None]
