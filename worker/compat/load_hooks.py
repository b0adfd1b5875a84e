"""Running the hooks by which a checkpoint's modules rename or reshape what they load."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from worker.compat.imports import CustomCode


def has_load_hooks(model: nn.Module, code: CustomCode) -> bool:
    return any(_hooked(model, code))


def read_through_hooks(
    model: Any, weights: dict[str, Tensor], code: CustomCode
) -> dict[str, Tensor]:
    """The weights as the hooks leave them. They are mapped from disk, so few are read."""
    weights = dict(weights)
    headless = not any(name.startswith(f"{model.base_model_prefix}.") for name in weights)
    for prefix, module in _hooked(model.base_model if headless else model, code):
        loaded = _load(module, weights, prefix)
        weights.update((prefix + name, tensor) for name, tensor in loaded.items())
    return weights


def _hooked(model: nn.Module, code: CustomCode) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        hooks = [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
        if any(map(code.defines, hooks)):
            yield f"{name}." if name else "", module


@torch.no_grad()
def _load(module: nn.Module, weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """What the module's own tensors hold after its hook, which may write to them directly."""
    placeholders = module._parameters
    blanks = {
        name: nn.Parameter(torch.full_like(p, torch.nan, device="cpu"), requires_grad=False)
        for name, p in placeholders.items()
        if p is not None and p.is_floating_point()
    }
    module._parameters = {**placeholders, **blanks}
    try:
        module._load_from_state_dict(weights, prefix, {}, False, [], [], [])
        after = {name: module.get_parameter(name).detach() for name in blanks}
    finally:
        module._parameters = placeholders
    filled = {name: tensor for name, tensor in after.items() if not tensor.isnan().all()}
    buffers = dict(module.named_buffers(recurse=False))
    return filled | {name: b for name, b in buffers.items() if prefix + name in weights}
