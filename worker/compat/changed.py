"""This module adapts helpers that transformers still has, but that older code uses differently."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig

from worker.compat.shims import Shims

# The old name of each renamed argument of the `create_*_mask` functions maps to its new name.
_RENAMED_MASK_ARGUMENTS = {"input_embeds": "inputs_embeds", "past_key_values": "cache"}


def adapt_helper(name: str, helper: Any, source: str, shims: Shims) -> object:
    """Return a helper from transformers, adapted if `source` uses it in an outdated way."""
    if name == "ROPE_INIT_FUNCTIONS":
        expects_default_entry = "compute_default_rope_parameters" not in source
        if expects_default_entry and shims.apply("changed helper"):
            return {"default": _default_rope_parameters, **helper}
    elif name.startswith("create_") and name.endswith("_mask"):
        if "cache_position" in source and shims.apply("changed helper"):
            return _accept_old_mask_arguments(helper)
    elif name == "PreTrainedModel":
        calls_base_generate = "PreTrainedModel.generate" in source
        if calls_base_generate and shims.apply("model methods"):
            return type(name, (helper,), {"generate": GenerationMixin.generate})
    return helper


def _default_rope_parameters(
    config: PreTrainedConfig, device: torch.device | None = None, **_: object
) -> tuple[Tensor, float]:
    """Return the inverse frequencies and the attention factor of unscaled RoPE."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    partial_rotary_factor = getattr(config, "partial_rotary_factor", None) or 1
    rotary_dim = int(head_dim * partial_rotary_factor)
    exponents = torch.arange(0, rotary_dim, 2, device=device).float() / rotary_dim
    return 1 / config.rope_theta**exponents, 1.0


def _accept_old_mask_arguments(create_mask: Callable[..., object]) -> Callable[..., object]:
    parameters = inspect.signature(create_mask).parameters

    def create_mask_from_old_arguments(*args: object, **kwargs: object) -> object:
        new_kwargs = {}
        for name, value in kwargs.items():
            if name in parameters:
                new_kwargs[name] = value
            elif name != "cache_position":  # transformers works that out from the cache.
                new_kwargs[_RENAMED_MASK_ARGUMENTS.get(name, name)] = value
        return create_mask(*args, **new_kwargs)

    return create_mask_from_old_arguments
