"""This module replaces the names that old code imports from transformers, and no longer finds."""

import importlib
from collections.abc import Callable
from typing import NoReturn, TypedDict

import torch
from torch import Tensor

from worker.errors import LoadError

# A name that has merely moved is looked for in these modules.
_NEW_LOCATIONS = (
    "transformers",
    "transformers.utils",
    "transformers.pytorch_utils",
    "transformers.modeling_outputs",
    "transformers.modeling_attn_mask_utils",
    "transformers.generation.utils",
    "transformers.tokenization_utils_base",
    "torch.nn",
)


def find_replacement(module_name: str, name: str) -> object:
    """Return what `from module_name import name` should give, although the name is gone.

    Anything that inference can need behaves as it did. Anything else can be imported and
    subclassed, but raises `LoadError` when it is called.
    """
    if ".bloom." in module_name and name in _BLOOM_REPLACEMENTS:
        return _BLOOM_REPLACEMENTS[name]
    if name in _REPLACEMENTS:
        return _REPLACEMENTS[name]
    for location in _NEW_LOCATIONS:
        module = importlib.import_module(location)
        if hasattr(module, name):
            return getattr(module, name)
    if name.startswith("is_torch_greater_or_equal"):
        return True
    if name.startswith("is_") and name.endswith(("_available", "_proxy")):
        return lambda *_, **__: False
    if name.endswith(("_DOCSTRING", "_DOC")):
        return ""
    return _unusable_class(module_name, name)


def _unusable_class(module_name: str, name: str) -> type:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise LoadError(f"The checkpoint's code uses {module_name}.{name}, which no longer exists.")

    return type(name, (), {"__init__": refuse})


# The mask functions below keep the parameter names of the originals, which callers may use.


def _boolean_causal_mask(
    input_ids_shape: torch.Size, device: torch.device | None, past_key_values_length: int
) -> Tensor:
    """Return a mask of [batch, 1, queries, keys] that is True where a key is in the future."""
    batch_size, num_queries = input_ids_shape
    key_positions = torch.arange(past_key_values_length + num_queries, device=device)
    query_positions = key_positions[past_key_values_length:, None]
    return (key_positions > query_positions).expand(batch_size, 1, -1, -1)


def _boolean_padding_mask(mask: Tensor, tgt_length: int | None) -> Tensor:
    """Return a mask of [batch, 1, queries, keys] that is True where a key is padding."""
    num_queries = tgt_length or mask.shape[1]
    return (mask == 0)[:, None, None].expand(-1, 1, num_queries, -1)


def _additive_causal_mask(
    input_ids_shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device | None = None,
    past_key_values_length: int = 0,
) -> Tensor:
    is_hidden = _boolean_causal_mask(input_ids_shape, device, past_key_values_length)
    return _to_additive_mask(is_hidden, dtype)


def _additive_padding_mask(mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
    return _to_additive_mask(_boolean_padding_mask(mask, tgt_len), dtype)


def _to_additive_mask(is_hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to attention scores: the lowest value for a hidden key, else zero."""
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill(is_hidden, torch.finfo(dtype).min)


class _LossKwargs(TypedDict, total=False):
    """Old code uses `LossKwargs` only as a base class for type annotations."""


# BLOOM's mask functions had the same names as Llama's, but returned booleans.
_BLOOM_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "_make_causal_mask": _boolean_causal_mask,
    "_expand_mask": _boolean_padding_mask,
}
_REPLACEMENTS: dict[str, object] = {
    "_make_causal_mask": _additive_causal_mask,
    "_expand_mask": _additive_padding_mask,
    "isin_mps_friendly": torch.isin,
    "LossKwargs": _LossKwargs,
    "ALL_LAYERNORM_LAYERS": [],
}
