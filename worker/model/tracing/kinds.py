"""Modules are sorted into kinds, so that only the first of each kind has to be examined.

Two modules run the same operations if their classes, attributes, hooks and buffers are the same,
and so are those of their children. A module that knows its layer's index is a kind of its own.
"""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worker.loading.introspection import expert_stacks, is_linear

_PLAIN = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class MoeBlock:
    layer: int
    name: str
    module: nn.Module
    experts: int


def find_moe_blocks(layers_name: str, layers: nn.ModuleList) -> dict[MoeBlock, MoeBlock]:
    """Return each block with the first one of its kind, which may be itself."""
    first_of_kind: dict[object, MoeBlock] = {}
    originals = {}
    for index, layer in enumerate(layers):
        for name, child in layer.named_children():
            if experts := max(map(_expert_count, child.modules())):
                block = MoeBlock(index, f"{layers_name}.{index}.{name}", child, experts)
                originals[block] = first_of_kind.setdefault(_fingerprint(child), block)
    return originals


def find_first_layers(layers: nn.ModuleList, config: Any) -> list[int]:
    """Return, for each layer of one of transformers' own models, the first layer of its kind.

    Such a layer uses `layer_idx` only to find its place in the KV cache, and is given its mask by
    the config's `layer_types`. A checkpoint's own code may do anything with its index.
    """
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    first_of_kind: dict[object, int] = {}
    return [
        first_of_kind.setdefault((types[index], _fingerprint(layer, ignored="layer_idx")), index)
        for index, layer in enumerate(layers)
    ]


def is_routing_bias(name: str, buffer: Tensor) -> bool:
    """True for a buffer that is a weight in all but name, such as `e_score_correction_bias`."""
    return buffer.dim() == 1 and name.endswith("bias") and buffer.is_floating_point()


def _expert_count(module: nn.Module) -> int:
    if stacks := expert_stacks(module):
        return len(getattr(module, next(iter(stacks))))
    if isinstance(module, nn.ModuleList) and len(module) > 1:
        return len(module) if any(map(is_linear, module[0].modules())) else 0
    return 0


def _fingerprint(value: object, name: str = "", ignored: str = "") -> object:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, nn.Module):
        return type(value), _fingerprint(vars(value), name, ignored)
    if isinstance(value, dict):
        kept = (key for key in value if key != ignored)
        return tuple((key, _fingerprint(value[key], str(key), ignored)) for key in kept)
    if isinstance(value, list | tuple | set):
        return tuple(map(_fingerprint, value))
    if isinstance(value, Tensor):
        if value.is_meta or is_routing_bias(name, value):
            return value.shape
        return value.shape, zlib.crc32(value.flatten().view(torch.uint8).numpy().tobytes())
    if isinstance(value, partial):
        return _fingerprint([value.func, value.args, value.keywords])
    return id(value)  # a config or a function, which is the same only if it is shared
