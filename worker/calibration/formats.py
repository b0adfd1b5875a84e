"""This module defines NF4 and int5, the formats to which calibration rounds a matrix.

In both, a weight is one of the format's levels times the scale of its block of 64 weights.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from worker.quantization.layouts import INT5_SCALES, INT5_ZERO_POINT
from worker.quantization.scales import (
    BLOCK_SIZE,
    SCALES_PER_NESTED_BLOCK,
    TINY_SCALE,
    bitsandbytes_functions,
    nf4_scales,
    rounded_to_nf4,
)
from worker.sampling.params import FloatArray

_TABLE_STEPS_PER_UNIT = 1024  # This is the resolution of the table of nearest codes.


class QuantizedScales(NamedTuple):
    """Quantized scales are a matrix's block scales, rounded as the checkpoint stores them."""

    values: Tensor  # There is one float32 for each block of the flattened matrix.
    tensors: dict[str, Tensor]  # These go into the checkpoint, by their names within the module.


class QuantFormat(ABC):
    """A quantization format has a set of levels, and a way to store codes and scales."""

    # The search for a block's scale starts from these multiples of its absmax, with either sign.
    scale_factors: tuple[float, ...]

    @cached_property
    def levels(self) -> Tensor:
        """Return the values that the codes stand for, in ascending order from -1 to at most 1."""
        return self._make_levels()

    def nearest_codes(self, normalized: FloatArray) -> npt.NDArray[np.uint8]:
        """Return the code of the level that is nearest to each value."""
        steps = (normalized + 1) * _TABLE_STEPS_PER_UNIT
        steps = np.minimum(np.maximum(steps, 0), 2 * _TABLE_STEPS_PER_UNIT)
        return self._code_of_step.take(steps.astype(np.intp))

    @cached_property
    def _code_of_step(self) -> npt.NDArray[np.uint8]:
        """Return the code that is nearest to the middle of each step from -1 to 1."""
        steps = torch.arange(2 * _TABLE_STEPS_PER_UNIT + 1)
        step_middles = (steps + 0.5) / _TABLE_STEPS_PER_UNIT - 1
        return torch.bucketize(step_middles, _midpoints(self.levels)).byte().numpy()

    @abstractmethod
    def _make_levels(self) -> Tensor: ...

    @abstractmethod
    def store_scales(
        self, scales: Tensor, shape: torch.Size, dtype: torch.dtype
    ) -> QuantizedScales:
        """Round the block scales of a matrix of this shape, in a model that computes in `dtype`."""

    @abstractmethod
    def store_codes(self, codes: Tensor) -> dict[str, Tensor]:
        """Pack a matrix of codes into tensors, and return them by their names within the module."""


class _Nf4(QuantFormat):
    """This is NF4 with double quantization, in the layout that transformers saves."""

    scale_factors = (1.0, 0.93, 0.86, 0.78, 0.68, 1.08)

    def _make_levels(self) -> Tensor:
        levels: Tensor = bitsandbytes_functions().get_4bit_type("nf4", "cpu")
        return levels

    def store_scales(
        self, scales: Tensor, shape: torch.Size, dtype: torch.dtype
    ) -> QuantizedScales:
        functional = bitsandbytes_functions()
        codes, scale_state = functional.quantize_blockwise(
            scales, blocksize=SCALES_PER_NESTED_BLOCK
        )
        quant_state = functional.QuantState(
            absmax=codes,
            shape=shape,
            code=self.levels,
            blocksize=BLOCK_SIZE,
            quant_type="nf4",
            dtype=dtype,
            offset=torch.zeros(()),
            state2=scale_state,
        )
        tensors = {}
        for key, tensor in quant_state.as_dict(packed=True).items():
            tensors[f"weight.{key}"] = tensor
        return QuantizedScales(functional.dequantize_blockwise(codes, scale_state), tensors)

    def store_codes(self, codes: Tensor) -> dict[str, Tensor]:
        padding = codes.numel() % 2
        pairs = torch.nn.functional.pad(codes.flatten(), (0, padding)).view(-1, 2)
        return {"weight": pairs[:, :1] << 4 | pairs[:, 1:]}


class _Int5(QuantFormat):
    """This is Tokenwell's int5, whose rows consist of whole blocks. layouts.py shows it."""

    scale_factors = (1.0, 0.96, 0.92, 0.86, 1.03, 1.07)

    def _make_levels(self) -> Tensor:
        return torch.arange(2 * INT5_ZERO_POINT) / INT5_ZERO_POINT - 1

    def store_scales(
        self, scales: Tensor, shape: torch.Size, dtype: torch.dtype
    ) -> QuantizedScales:
        steps = (scales / INT5_ZERO_POINT).bfloat16()
        tensors = {INT5_SCALES: steps.view(shape[0], -1)}
        return QuantizedScales(steps.float() * INT5_ZERO_POINT, tensors)

    def store_codes(self, codes: Tensor) -> dict[str, Tensor]:
        low_bits = codes & 0xF
        nibbles = low_bits[:, ::2] | low_bits[:, 1::2] << 4
        high_bits = np.packbits((codes >> 4).numpy(), axis=1, bitorder="little")
        return {"weight": torch.cat([nibbles, torch.from_numpy(high_bits)], dim=1)}


NF4 = _Nf4()
INT5 = _Int5()
FORMAT_OF_BITS = {4: NF4, 5: INT5}


def round_to_nearest(weight: Tensor) -> Tensor:
    """Return the dequantized weight under plain NF4, which is what `--dtype int4` serves."""
    if weight.shape[1] % BLOCK_SIZE:
        return rounded_to_nf4(weight)
    plain = nf4_scales(weight)
    blocks = weight.float().contiguous().view(len(weight), -1, BLOCK_SIZE)
    normalized = blocks / plain.ranges[..., None].clamp(min=TINY_SCALE)
    codes = torch.bucketize(normalized, _midpoints(NF4.levels), out_int32=True)
    return NF4.levels[codes].mul_(plain.scales[..., None]).view(weight.shape)


def _midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2
