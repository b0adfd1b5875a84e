"""A `DeviceWeight` tells the Triton matmul where a matrix's codes lie, and what they mean.

It refers to the matrix's own tensors and copies none. The plain matmul, in bitsandbytes or torch,
therefore reads the same memory as the Triton one.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from torch import Tensor


class CodeKind(IntEnum):
    """A kind says which level a stored code stands for."""

    FLOAT = auto()  # The weights are not quantized.
    UNSIGNED = auto()  # The level is the code less its zero point, as in GPTQ and AWQ.
    CODEBOOK = auto()  # A 4-bit code is an index into 16 levels, as in NF4 and FP4.
    INT8 = auto()
    FP8 = auto()  # This is E4M3.


@dataclass(frozen=True)
class CodeFormat:
    """A format is what the matmul must know when it is compiled."""

    kind: CodeKind
    num_inputs: int
    row_stride: int  # The strides count elements of the codes' tensor.
    column_stride: int = 1
    codes_per_byte: int = 1
    high_nibble_first: bool = False
    codebook: tuple[float, ...] = ()
    zero_point: int = 0  # This applies to all codes, if there is no tensor of zero points.
    group_size: int = 0  # So many consecutive weights of a row are a group, which has one scale.
    groups_per_block: int = 1  # So many consecutive groups are a block. It may cross rows.


class WeightTensors(NamedTuple):
    """This class holds one matrix in contiguous tensors. Without any absent terms, a weight is:

    level * (scale * sub_scale + scale_offset) - min * min_scale
    """

    codes: Tensor
    scales: Tensor | None = None  # Each block has one.
    zeros: Tensor | None = None  # Each block has one.
    min_scales: Tensor | None = None  # Each block has one.
    sub_scales: Tensor | None = None  # Each group has one.
    mins: Tensor | None = None  # Each group has one.
    sub_scale_values: Tensor | None = None  # If this is set, a sub-scale is an index into it.
    scale_offset: Tensor | None = None  # This one value is bitsandbytes' mean of the scales.
    input_order: Tensor | None = None  # With GPTQ's act-order, it names each column's input.
    bias: Tensor | None = None


@dataclass(frozen=True)
class DeviceWeight:
    """This is one matrix of the shape [outputs, inputs], with the bias of its layer."""

    format: CodeFormat
    num_outputs: int
    tensors: WeightTensors

    @classmethod
    def of_floats(cls, weight: Tensor) -> "DeviceWeight":
        num_outputs, num_inputs = weight.shape
        row_stride, column_stride = weight.stride()
        code_format = CodeFormat(CodeKind.FLOAT, num_inputs, row_stride, column_stride)
        return cls(code_format, num_outputs, WeightTensors(weight))

    def with_bias(self, bias: Tensor | None) -> "DeviceWeight":
        if bias is not None:
            bias = bias.contiguous()
        return DeviceWeight(self.format, self.num_outputs, self.tensors._replace(bias=bias))

    @property
    def layout(self) -> Hashable:
        """Return a key that is equal for weights which one launch can multiply by."""
        dtypes = tuple(None if tensor is None else tensor.dtype for tensor in self.tensors)
        return self.format, dtypes, self.tensors.codes.device
