"""These are the parts of a decoder spec that hold weights. All the other parts are made of them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


class UnsupportedError(Exception):
    """The fused runner cannot serve a model. The message says why."""


@dataclass(frozen=True, eq=False)
class Projection:
    """A projection is a linear layer, or an embedding table."""

    name: str  # This is the name of its weight in the model.
    expert_index: int | None  # It is set if that weight is a stack of experts.
    in_features: int
    out_features: int
    weight: Tensor  # The shape is [out_features, in_features], unless `forward` is set.
    bias: Tensor | None
    # If this is set, it computes the layer in place of a plain matmul, as a LoRA layer does.
    forward: Callable[[Tensor], Tensor] | None = None

    @property
    def bias_name(self) -> str:
        """Return the name of the bias in the model. A stack of experts has a stack of biases."""
        if self.expert_index is None:
            return self.name.removesuffix("weight") + "bias"
        return f"{self.name}_bias"


@dataclass(frozen=True, eq=False)
class Vector:
    """A vector is a small parameter that belongs to no projection or norm."""

    name: str
    values: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm is a LayerNorm if it subtracts the mean, and otherwise an RMSNorm."""

    name: str  # This is the name of its module in the model.
    group_size: int  # This many values are normalized together. The weight may span several groups.
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    subtract_mean: bool
    offset: float = 0.0  # `weight` is the module's own plus this, which is 1 in Gemma.
