"""The quantization policy decides the format of each parameter, and the bytes that it takes.

The memory plan and the weight loader both ask the policy, so they follow the same rules.
factory.py then turns a weight and its format into a `Matrix`.
"""

from dataclasses import dataclass
from enum import Enum, auto

import torch


class WeightFormat(Enum):
    """A weight format says how a parameter is held in memory. Its value is `--dtype`'s word."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"
    INT4 = "int4"  # This is NF4, unless the checkpoint was saved with other 4-bit codes.

    @property
    def is_quantized(self) -> bool:
        return self not in _TORCH_DTYPES

    @property
    def torch_dtype(self) -> torch.dtype:
        """Return the torch type of a float format. A quantized format has none."""
        return _TORCH_DTYPES[self]


_TORCH_DTYPES = {
    WeightFormat.FLOAT32: torch.float32,
    WeightFormat.FLOAT16: torch.float16,
    WeightFormat.BFLOAT16: torch.bfloat16,
}
# A quantized format also stores one float16 scale for every 64 weights.
_BYTES_PER_WEIGHT = {
    WeightFormat.FLOAT32: 4,
    WeightFormat.FLOAT16: 2,
    WeightFormat.BFLOAT16: 2,
    WeightFormat.INT8: 1.032,
    WeightFormat.INT4: 0.532,
}


class MatmulBackend(Enum):
    """A matmul backend is the library that multiplies by the weight matrices."""

    NATIVE = auto()  # Tokenwell's C kernels run on the CPU.
    TORCH_CPU = auto()  # Torch's own CPU operations stand in for the C kernels.
    BITSANDBYTES = auto()  # It runs on any device, and leaves float matrices to torch.


class ParameterRole(Enum):
    """A role is what a parameter does in the model, as far as that affects its format."""

    LINEAR = auto()  # This is the weight of any linear layer but the LM head.
    EXPERTS = auto()  # This is a stack with one matrix for each expert of an MoE layer.
    LM_HEAD = auto()
    PER_LAYER_EMBEDDING = auto()  # This table is half of a small Gemma 4's weights.
    ADAPTER_LINEAR = auto()  # An adapter saved this weight whole, to replace the base model's.
    OTHER = auto()  # These are embeddings, norms, biases and the like.


@dataclass(frozen=True)
class QuantizationPolicy:
    """A policy gives each parameter of one model its format.

    A matrix that the checkpoint holds in quantized form keeps its own codes, whatever its role.
    """

    weight_format: WeightFormat  # Most matrices have this format, and `--dtype` names it.
    float_format: WeightFormat  # Parameters that are not quantized have this format.
    backend: MatmulBackend
    prequantized: bool = False  # The checkpoint was saved quantized, in `weight_format`.
    keeps_floats: bool = False  # Such a checkpoint's float matrices are not rounded.

    def format_of(self, role: ParameterRole) -> WeightFormat:
        """Return the format for a parameter that the checkpoint holds in floats."""
        if role is ParameterRole.OTHER or self.keeps_floats or not self.weight_format.is_quantized:
            return self.float_format
        if role is ParameterRole.EXPERTS:
            return self.weight_format
        if role is ParameterRole.LINEAR and not self.prequantized:
            return self.weight_format
        # The remaining matrices must not be rounded to 4 bits: the LM head, a per-layer embedding,
        # a layer that the checkpoint's quantizer skipped, and one that an adapter trained.
        if self.backend is MatmulBackend.BITSANDBYTES:
            return self.float_format
        return WeightFormat.INT8

    def planned_bytes(self, role: ParameterRole, num_weights: int, *, is_tied_copy: bool) -> int:
        """Estimate a parameter's size once loaded, without reading the checkpoint's weights."""
        is_in_layers = role in (ParameterRole.LINEAR, ParameterRole.EXPERTS)
        if is_in_layers and self.weight_format.is_quantized:
            # This counts a tied matrix at each use, because the CPU packs it for each. It also
            # assumes that the quantizer of a prequantized checkpoint skipped no layer.
            return int(num_weights * _BYTES_PER_WEIGHT[self.weight_format])
        if is_tied_copy:
            return 0
        return self.bytes_from_floats(role, num_weights)

    def bytes_from_floats(self, role: ParameterRole, num_weights: int) -> int:
        """Return the size, once loaded, of a parameter that the checkpoint holds in floats."""
        return int(num_weights * _BYTES_PER_WEIGHT[self.format_of(role)])

    @property
    def widens_to_float32(self) -> bool:
        """True if all float parameters become float32, as a CPU needs beside quantized matrices."""
        return self.weight_format.is_quantized and self.backend is not MatmulBackend.BITSANDBYTES
