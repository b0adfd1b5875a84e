"""This module runs the hooks by which custom modules rename or reshape the weights they load.

A load hook is an override of `_load_from_state_dict`, or a pre-hook registered for it.
transformers 5 calls neither.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from worker.compat.imports import CustomCode


def has_load_hooks(model: nn.Module, code: CustomCode) -> bool:
    """Return True if the custom code gives any module of the model a load hook."""
    return any(_modules_with_hooks(model, code))


def apply_load_hooks(
    model: PreTrainedModel, weights: dict[str, Tensor], code: CustomCode
) -> dict[str, Tensor]:
    """Return the state dict as the model's load hooks leave it.

    The weights are memory-mapped, so only those of modules with hooks are read from disk.
    """
    weights = dict(weights)
    # A checkpoint that was saved from the base model, with no lm_head, has shorter names.
    has_base_prefix = any(name.startswith(f"{model.base_model_prefix}.") for name in weights)
    saved_model = model if has_base_prefix else model.base_model
    for prefix, module in _modules_with_hooks(saved_model, code):
        for name, tensor in _run_hook(module, weights, prefix).items():
            weights[prefix + name] = tensor
    return weights


def _modules_with_hooks(model: nn.Module, code: CustomCode) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that has a custom load hook, after the prefix of its state dict keys."""
    for name, module in model.named_modules():
        hooks = [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
        if any(map(code.defines, hooks)):
            prefix = f"{name}." if name else ""
            yield prefix, module


@torch.no_grad()
def _run_hook(module: nn.Module, weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Load one module through its hook, and return the tensors that this gave it.

    A hook may write to the module's parameters directly. So they are replaced by real tensors full
    of NaN for the call, and any that holds a number afterwards has been loaded.
    """
    meta_parameters = module._parameters
    blank_parameters: dict[str, nn.Parameter] = {}
    for name, parameter in meta_parameters.items():
        if parameter is not None and parameter.is_floating_point():
            blank = torch.full_like(parameter, torch.nan, device="cpu")
            blank_parameters[name] = nn.Parameter(blank, requires_grad=False)

    loaded: dict[str, Tensor] = {}
    module._parameters = {**meta_parameters, **blank_parameters}
    try:
        # The other arguments are the metadata, `strict`, and three lists for reporting problems.
        # They are positional, because an override may give them other names.
        module._load_from_state_dict(weights, prefix, {}, False, [], [], [])
        for name in blank_parameters:
            tensor = module.get_parameter(name).detach()
            if not tensor.isnan().all():
                loaded[name] = tensor
    finally:
        module._parameters = meta_parameters

    for name, buffer in module.named_buffers(recurse=False):
        if prefix + name in weights:
            loaded[name] = buffer
    return loaded
