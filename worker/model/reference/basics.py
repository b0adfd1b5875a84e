"""These are the linear layers, norms and activation functions that all the other parts use."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.spec import Activation, Norm, Projection

Normalize = Callable[[Norm | None, Tensor], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def add_norm(
    residual: Tensor, update: Tensor | None, scale: float, norm_spec: Norm | None
) -> tuple[Tensor, Tensor]:
    """Add a sublayer's output to the residual stream. Return the sum, and its norm."""
    if update is not None:
        residual = residual + scaled(update, scale)
    return residual, norm(norm_spec, residual)


def project(projection: Projection, x: Tensor) -> Tensor:
    if projection.forward is not None:
        output = projection.forward(x)
    else:
        output = functional.linear(
            x.to(projection.weight.dtype), projection.weight, projection.bias
        )
    return output.to(x.dtype)


def project_all(projections: Sequence[Projection], x: Tensor) -> list[Tensor]:
    """Apply several projections to one input. Only the concatenation of the result is defined."""
    return [project(projection, x) for projection in projections]


def norm(spec: Norm | None, x: Tensor) -> Tensor:
    if spec is None:
        return x
    size = spec.group_size
    groups = x.to(spec.weight.dtype).unflatten(-1, (-1, size))
    normalize = functional.layer_norm if spec.subtract_mean else functional.rms_norm
    if len(spec.weight) == size:
        normed = normalize(groups, [size], spec.weight, eps=spec.epsilon)
    else:
        normed = normalize(groups, [size], eps=spec.epsilon) * spec.weight.view(-1, size)
    if spec.bias is not None:
        normed = normed + spec.bias.view(-1, size)
    return torch.flatten(normed, -2).to(x.dtype)


def soft_cap(x: Tensor, softcap: float) -> Tensor:
    """Apply a tanh soft cap, unless `softcap` is 0."""
    return torch.tanh(x / softcap) * softcap if softcap else x


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def columns(outputs: list[Tensor], first: int, count: int) -> Tensor:
    """Return some columns of the concatenated outputs. They are a view if one output has all."""
    offset = first
    for output in outputs:
        if 0 <= offset <= output.shape[1] - count:
            return output[:, offset : offset + count]
        offset -= output.shape[1]
    return torch.cat(outputs, 1)[:, first : first + count]
