"""Names that old code imports from transformers, which no longer has them there."""

import importlib
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from worker.errors import LoadError

# Where names that merely moved are found today.
_HOMES = (
    "transformers",
    "transformers.utils",
    "transformers.pytorch_utils",
    "transformers.modeling_outputs",
    "transformers.modeling_attn_mask_utils",
    "transformers.generation.utils",
    "transformers.tokenization_utils_base",
    "torch.nn",
)


def replacement(module: str, name: str) -> Any:
    """The same behaviour if inference can need it; otherwise something that refuses to be used."""
    if ".bloom." in module and name in _BLOOM:
        return _BLOOM[name]
    if name in _REWRITTEN:
        return _REWRITTEN[name]
    for home in map(importlib.import_module, _HOMES):
        if hasattr(home, name):
            return getattr(home, name)
    if name.startswith("is_torch_greater_or_equal"):
        return True
    if name.startswith("is_") and name.endswith(("_available", "_proxy")):
        return lambda *_, **__: False
    if name.endswith(("_DOCSTRING", "_DOC")):
        return ""

    def refuse(*_: object, **__: object) -> None:
        raise LoadError(f"The checkpoint's code uses {module}.{name}, which no longer exists.")

    return type(name, (), {"__init__": refuse})


def _future(length: int, past: int, device: torch.device | None) -> Tensor:
    positions = torch.arange(past + length, device=device)
    return positions > positions[past:, None]


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


def _boolean_causal_mask(
    input_ids_shape: torch.Size, device: torch.device | None, past_key_values_length: int
) -> Tensor:
    batch, length = input_ids_shape
    return _future(length, past_key_values_length, device).expand(batch, 1, -1, -1)


def _boolean_padding_mask(mask: Tensor, tgt_length: int | None) -> Tensor:
    return (mask == 0)[:, None, None].expand(-1, 1, tgt_length or mask.shape[1], -1)


def _causal_mask(
    input_ids_shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device | None = None,
    past_key_values_length: int = 0,
) -> Tensor:
    return _additive(_boolean_causal_mask(input_ids_shape, device, past_key_values_length), dtype)


def _padding_mask(mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
    return _additive(_boolean_padding_mask(mask, tgt_len), dtype)


class _LossKwargs(TypedDict, total=False):
    pass


_BLOOM: dict[str, Callable[..., Tensor]] = {
    "_make_causal_mask": _boolean_causal_mask,
    "_expand_mask": _boolean_padding_mask,
}
_REWRITTEN: dict[str, Any] = {
    "_make_causal_mask": _causal_mask,
    "_expand_mask": _padding_mask,
    "isin_mps_friendly": torch.isin,
    "LossKwargs": _LossKwargs,
    "ALL_LAYERNORM_LAYERS": [],
}
