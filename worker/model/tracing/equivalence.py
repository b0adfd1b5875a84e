"""This module finds equivalent layers and MoE blocks, so that only the first need be examined.

Two modules are equivalent if they run the same operations on their own weights. That holds if
their classes, attributes, hooks and buffers are the same, and so are those of their children.
A MoE block that knows its layer's index is equivalent to no other. Layers may differ in that alone.
"""

import zlib
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from worker.loading.introspection import expert_stacks, is_linear

_SCALAR_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class MoEBlock:
    """A MoE block is a direct child of a decoder layer that contains experts."""

    layer_index: int
    name: str  # This is the module's qualified name in the model.
    module: nn.Module
    num_experts: int


def find_moe_blocks(layers_name: str, layers: nn.ModuleList) -> dict[MoEBlock, MoEBlock]:
    """Map each MoE block to its representative: the first equivalent block, which may be itself."""
    first_by_fingerprint: dict[object, MoEBlock] = {}
    representatives = {}
    for index, layer in enumerate(layers):
        for name, child in layer.named_children():
            num_experts = max(map(_count_experts, child.modules()))
            if num_experts == 0:
                continue
            block = MoEBlock(index, f"{layers_name}.{index}.{name}", child, num_experts)
            representatives[block] = first_by_fingerprint.setdefault(_fingerprint(child), block)
    return representatives


def find_representative_layers(layers: nn.ModuleList, config: PreTrainedConfig) -> list[int]:
    """Return, for each layer, the index of the first layer that is equivalent to it.

    This is valid only for the models in transformers. Their layers use `layer_idx` only to find
    their place in the KV cache, and get their masks by the config's `layer_types`. A checkpoint's
    custom code may do anything with a layer's index.
    """
    layer_types = getattr(config, "layer_types", None) or [None] * len(layers)
    first_by_fingerprint: dict[object, int] = {}
    representatives = []
    for index, layer in enumerate(layers):
        fingerprint = (layer_types[index], _fingerprint(layer, ignored_key="layer_idx"))
        representatives.append(first_by_fingerprint.setdefault(fingerprint, index))
    return representatives


def is_weight_buffer(name: str, buffer: Tensor) -> bool:
    """Return True for a buffer that is really a weight: a routing bias or a layer scalar."""
    return (
        buffer.dim() == 1 and name.endswith(("bias", "layer_scalar")) and buffer.is_floating_point()
    )


def _count_experts(module: nn.Module) -> int:
    """Return how many experts a module holds directly, as stacked weights or as a list."""
    stacks = expert_stacks(module)
    if stacks:
        first_stack = getattr(module, next(iter(stacks)))
        return len(first_stack)
    if not isinstance(module, nn.ModuleList) or len(module) <= 1:
        return 0
    if any(map(is_linear, module[0].modules())):
        return len(module)
    return 0


def _fingerprint(value: object, name: str = "", ignored_key: str = "") -> object:
    """Return a hashable summary of a value that leaves out the values of weights.

    `name` is the attribute that holds the value. Attributes named `ignored_key` are left out.
    """
    if isinstance(value, _SCALAR_TYPES):
        return type(value), value
    if isinstance(value, nn.Module):
        return type(value), _fingerprint(vars(value), name, ignored_key)
    if isinstance(value, dict):
        entries = []
        for key, item in value.items():
            if key != ignored_key:
                entries.append((key, _fingerprint(item, str(key), ignored_key)))
        return tuple(entries)
    if isinstance(value, list | tuple | set):
        return tuple(map(_fingerprint, value))
    if isinstance(value, Tensor):
        if value.is_meta or is_weight_buffer(name, value):
            return value.shape
        content = value.flatten().view(torch.uint8).numpy().tobytes()
        return value.shape, zlib.crc32(content)
    if isinstance(value, partial):
        return _fingerprint([value.func, value.args, value.keywords])
    return id(value)  # A config or a function counts as the same only if it is shared.
