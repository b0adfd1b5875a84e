"""Helpers that transformers still has, but that code from 2024 and 2025 uses differently."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from worker.compat.shims import Shims

_RENAMED = {"input_embeds": "inputs_embeds", "past_key_values": "cache"}


def as_called_by(source: str, value: Any, name: str, shims: Shims) -> Any:
    if name == "ROPE_INIT_FUNCTIONS" and "compute_default_rope_parameters" not in source:
        return {"default": _plain_rotary, **value} if shims.apply("changed helper") else value
    if name.startswith("create_") and name.endswith("_mask") and "cache_position" in source:
        return _with_old_arguments(value) if shims.apply("changed helper") else value
    if name == "PreTrainedModel" and "PreTrainedModel.generate" in source:
        old = type(name, (value,), {"generate": GenerationMixin.generate})
        return old if shims.apply("model methods") else value
    return value


def _plain_rotary(config: Any, device: Any = None, **_: object) -> tuple[Tensor, float]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dim = int(size * (getattr(config, "partial_rotary_factor", None) or 1))
    return 1 / config.rope_theta ** (torch.arange(0, dim, 2, device=device).float() / dim), 1.0


def _with_old_arguments(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    takes = inspect.signature(make_mask).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        if "cache_position" not in takes:
            kwargs.pop("cache_position", None)  # it is worked out from the cache
        return make_mask(
            *args, **{k if k in takes else _RENAMED.get(k, k): v for k, v in kwargs.items()}
        )

    return call
