"""Binding puts the real model's weights into a decoder spec, in place of the fake ones."""

from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.loading.introspection import CausalModel, expert_stacks, find_lm_head, is_linear
from worker.model.spec import Decoder, Norm, Projection, UnsupportedError, Vector, map_parts


def bind_weights(decoder: Decoder, model: CausalModel) -> Decoder:
    """Return the same spec over the model's weights, which are found by their names."""
    lm_head = find_lm_head(model)
    decoder = map_parts(decoder, Projection, partial(_bind_projection, model, lm_head))
    decoder = map_parts(decoder, Norm, partial(_bind_norm, model))
    return map_parts(decoder, Vector, partial(_bind_vector, model))


def without_fake_weights(decoder: Decoder, model: CausalModel) -> Decoder:
    """Return the same spec with an empty tensor in place of each that `bind_weights` replaces."""
    empty = torch.empty(0)

    def strip_projection(projection: Projection) -> Projection:
        return replace(projection, weight=empty, bias=None if projection.bias is None else empty)

    def strip_norm(norm: Norm) -> Norm:
        has_weight = getattr(_get_attribute(model, norm.name), "weight", None) is not None
        bias = None if norm.bias is None else empty
        return replace(norm, weight=empty if has_weight else norm.weight, bias=bias)

    decoder = map_parts(decoder, Projection, strip_projection)
    decoder = map_parts(decoder, Norm, strip_norm)
    return map_parts(decoder, Vector, lambda vector: replace(vector, values=empty))


def _bind_projection(
    model: nn.Module, lm_head: nn.Module | None, projection: Projection
) -> Projection:
    module_name, _, parameter_name = projection.name.rpartition(".")
    module = model.get_submodule(module_name)
    weight = _get_tensor(model, projection.name)
    bias = None
    if projection.bias is not None:
        bias = _get_tensor(model, projection.bias_name)
    if module is lm_head and not is_linear(module):
        # A custom lm_head may do anything with its weight, so it is called as it is.
        return replace(projection, weight=weight, bias=None, forward=module.forward)
    if projection.expert_index is not None:
        weight = weight[projection.expert_index]
        if bias is not None:
            bias = bias[projection.expert_index]
    is_transposed = isinstance(module, Conv1D) or expert_stacks(module).get(parameter_name)
    if is_transposed:
        weight = weight.T
    return replace(projection, weight=weight, bias=bias)


def _bind_norm(model: nn.Module, norm: Norm) -> Norm:
    real_weight = getattr(_get_attribute(model, norm.name), "weight", None)
    if real_weight is None:  # A norm without a weight keeps the ones that its reader gave it.
        weight = norm.weight.to(_nearest_device(model, norm.name))
    else:
        weight = real_weight.flatten()
    if norm.offset:
        weight = weight.float() + norm.offset
    bias = None
    if norm.bias is not None:
        bias = _get_tensor(model, f"{norm.name}.bias").flatten()
    return replace(norm, weight=weight, bias=bias)


def _bind_vector(model: nn.Module, vector: Vector) -> Vector:
    return replace(vector, values=_get_tensor(model, vector.name))


def _get_attribute(model: nn.Module, dotted_name: str) -> object:
    return reduce(getattr, dotted_name.split("."), model)


def _get_tensor(model: nn.Module, dotted_name: str) -> Tensor:
    value = _get_attribute(model, dotted_name)
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"its {dotted_name} is not a tensor")
    return value


def _nearest_device(model: nn.Module, module_name: str) -> torch.device:
    """Return the device of a module's parameters, or of those of the nearest module around it."""
    parameter = next(model.get_submodule(module_name).parameters(), None)
    if parameter is not None:
        return parameter.device
    parent_name = module_name.rpartition(".")[0]
    return _nearest_device(model, parent_name)
