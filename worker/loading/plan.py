"""Deciding, from a weightless copy of the model, which type it gets and where its layers go."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from worker.errors import LoadError
from worker.loading.hardware import Hardware
from worker.loading.introspection import (
    declared_context,
    expert_stacks,
    find_head,
    find_layers,
    is_linear,
    setting,
)
from worker.options import format_size

log = logging.getLogger(__name__)

QUANTIZED = ("int8", "int4")
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1.032, "int4": 0.532}
HEADROOM = 0.9  # of the budget; the rest is for a step's activations, unless those are measured
_ROOM_FOR_TOKENS = 4096  # of cache, for `auto` to think that a type fits


@dataclass(frozen=True)
class LoadPlan:
    dtype: str
    floats: torch.dtype  # the type of whatever is not quantised
    compute: torch.dtype  # of bitsandbytes' NF4 products
    weights: tuple[int, ...]  # bytes on each device
    shares: tuple[float, ...]  # of the layers, and so of the cache
    device_map: dict[str, str]
    lm_head: str | None
    prequantized: bool

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights)

    def device_of(self, name: str) -> torch.device:
        """Of a module or a tensor."""
        while name and name not in self.device_map:
            name = name.rpartition(".")[0]
        return torch.device(self.device_map[name])


def make_plan(
    skeleton: Any, asked: str, stored: str, hardware: Hardware, saved_as: str | None = None
) -> LoadPlan:
    """`stored` is the checkpoint's float type, and `saved_as` that of its quantised matrices."""
    half = "bfloat16" if hardware.has_bfloat16 else "float16"
    if saved_as and asked not in ("auto", saved_as):
        log.warning("The checkpoint is already %s, so --dtype %s does not apply", saved_as, asked)
    if saved_as or asked != "auto":
        choices = [saved_as or asked]
    else:
        own = half if stored == "bfloat16" else stored
        choices = {"cpu": [own, "int8", "int4"], "cuda": [own, "int4"]}.get(hardware.kind, [own])

    # Code written for float16 may count positions in its own type, which bfloat16 cannot do.
    unquantized = stored if hardware.kind == "cpu" or stored == "float16" else half
    budget, head = sum(hardware.budgets), find_head(skeleton)
    context = min(_ROOM_FOR_TOKENS, declared_context(skeleton.config) or _ROOM_FOR_TOKENS)
    cache = context * _cache_bytes_per_token(skeleton.config.get_text_config())
    for dtype in choices:
        floats = unquantized if dtype in QUANTIZED else dtype
        sizes = _sizes(skeleton, head, dtype, floats, hardware)
        weights = sum(sizes.values())
        if weights + cache <= budget * HEADROOM:
            break
    if weights >= budget * HEADROOM:
        hint = "" if dtype == "int4" or saved_as else "; try --dtype int4"
        raise LoadError(
            f"The model does not fit: its weights take {format_size(weights)} in {dtype}, and the "
            f"budget on {hardware.name} is {format_size(budget)} (see --max-memory){hint}."
        )
    if asked == "auto":
        why = "the checkpoint's type fits" if dtype == choices[0] else f"{choices[0]} does not fit"
        log.info("Chose %s: %s in %s with its cache", dtype, why, format_size(budget))
    head_name = next((name for name, m in skeleton.named_modules() if m is head), None)
    device_map, on_each, shares = _spread(skeleton, sizes, hardware)
    for device, size, limit in zip(hardware.devices, on_each, hardware.budgets, strict=True):
        if size >= limit * HEADROOM:
            raise LoadError(
                f"The model does not fit: {device} must hold {format_size(size)} of its weights, "
                f"and the budget there is {format_size(limit)} (see --max-memory)."
            )
    types = getattr(torch, floats), getattr(torch, half)
    return LoadPlan(dtype, *types, on_each, shares, device_map, head_name, bool(saved_as))


def _sizes(model: Any, head: Any, dtype: str, floats: str, hardware: Hardware) -> dict[str, int]:
    """Bytes of each parameter once loaded."""
    tied = getattr(model, "all_tied_weights_keys", {})
    sizes = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module = model.get_submodule(name.rpartition(".")[0])
        each = 0 if name in tied else _BYTES[floats]
        if dtype in QUANTIZED and name.rpartition(".")[2] in expert_stacks(module):
            each = _BYTES[dtype]
        elif dtype in QUANTIZED and parameter is getattr(module, "weight", None):
            if module is head or name in tied.values():
                each = min(each, _BYTES["int8"]) if hardware.kind == "cpu" else each
            elif is_linear(module):
                each = _BYTES[dtype]
        sizes[name] = int(parameter.numel() * each)
    return sizes


def _cache_bytes_per_token(config: Any) -> int:
    """An estimate, good enough to choose a type. The runners measure the real figure."""
    heads = setting(config, "num_attention_heads", "n_head", "n_heads", default=0)
    width = setting(config, "hidden_size", "n_embd", "d_model", default=0)
    depth = setting(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers", default=0)
    shared = setting(config, "num_key_value_heads", "multi_query_group_num", default=heads)
    known = all(isinstance(n, int) for n in (heads, width, depth, shared))
    return int(4 * depth * width * shared / heads) if known and heads else 0


def _spread(
    model: nn.Module, sizes: dict[str, int], hardware: Hardware
) -> tuple[dict[str, str], tuple[int, ...], tuple[float, ...]]:
    """The device map, and each device's bytes and share of the layers.

    All that lies outside the layers goes to the first device. A layer brings its part of the cache
    along, so the layers go in order, in proportion to the room that each device has left.
    """
    devices, total = [str(device) for device in hardware.devices], sum(sizes.values())
    path, layers = find_layers(model)
    each = [
        sum(size for name, size in sizes.items() if name.startswith(f"{path}.{index}."))
        for index in range(len(layers))
    ]
    held = [total - sum(each)] + [0] * (len(devices) - 1)
    rooms = [max(0, b * HEADROOM - size) for b, size in zip(hardware.budgets, held, strict=True)]
    placed, counts, at = {"": devices[0]}, [0] * len(devices), 0
    for index, size in enumerate(each):
        while (index + 0.5) * sum(rooms) > len(each) * sum(rooms[: at + 1]):
            at += 1
        if len(devices) > 1:
            placed[f"{path}.{index}"] = devices[at]
        held[at], counts[at] = held[at] + size, counts[at] + 1
    counts[0] += not each
    return placed, tuple(held), tuple(count / sum(counts) for count in counts)
