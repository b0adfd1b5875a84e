"""The decoder in plain torch operations. Nothing here waits for the device or branches on data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from worker.runners.fused.decoder import Decoder, Layer


@dataclass
class Attention:
    """Sequences that attend together: each has as many new tokens as the others.

    `slots` is [sequences, keys]: where each key lies in the cache. `positions` is
    [sequences, new tokens]. Padding points at a slot of zeros, beyond its row's position.
    """

    slots: Tensor
    positions: Tensor


@dataclass
class StepInputs:
    tokens: Tensor
    write_slots: Tensor
    cos: Tensor
    sin: Tensor
    attention: list[Attention]  # covers the rows in order

    def to(self, device: torch.device) -> "StepInputs":
        tensors = (t.to(device) for t in (self.tokens, self.write_slots, self.cos, self.sin))
        groups = [Attention(a.slots.to(device), a.positions.to(device)) for a in self.attention]
        return StepInputs(*tensors, groups)  # type: ignore[call-arg, arg-type]


def forward(d: Decoder, caches: list[Tensor], inputs: StepInputs) -> Tensor:
    """`caches` has, for each layer, [keys or values, slot, KV head, head size]."""
    x = functional.embedding(inputs.tokens, d.embedding.weight)
    masks: dict[int, list[Tensor]] = {}
    for layer, cache in zip(d.layers, caches, strict=True):
        if cache.device != x.device:
            x, inputs, masks = x.to(cache.device), inputs.to(cache.device), {}
        if layer.window not in masks:
            masks[layer.window] = [_mask(d, a, layer.window, x.dtype) for a in inputs.attention]
        normed = _norm(x, layer.attention_norm, d.epsilon)
        x = x + layer.out(_attend(d, layer, cache, normed, inputs, masks[layer.window]))
        normed = _norm(x, layer.mlp_norm, d.epsilon)
        gate, up = _project(layer.gate_up, normed, [d.ffn, d.ffn])
        x = x + layer.down(functional.silu(gate) * up)
    return _norm(x.to(d.final_norm.device), d.final_norm, d.epsilon)


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), epsilon)


def _project(modules: list[Any], x: Tensor, sizes: list[int]) -> list[Tensor]:
    outputs = [module(x) for module in modules]
    return outputs if len(outputs) == len(sizes) else list(outputs[0].split(sizes, -1))


def _split_heads(d: Decoder, layer: Layer, x: Tensor) -> list[Tensor]:
    group = d.heads // d.kv_heads
    if d.qkv_by_kv_head:
        by_head = layer.qkv[0](x).view(len(x), d.kv_heads, group + 2, d.head_dim)
        parts = by_head.split([group, 1, 1], 2)
    else:
        parts = _project(layer.qkv, x, [n * d.head_dim for n in (d.heads, d.kv_heads, d.kv_heads)])
    return [part.reshape(len(x), -1, d.head_dim) for part in parts]


def _rotate(d: Decoder, x: Tensor, inputs: StepInputs) -> Tensor:
    if d.rotary is None:
        return x
    turned, rest = x[..., : d.rotary.dim], x[..., d.rotary.dim :]
    axis = -1 if d.rotary.adjacent else -2
    a, b = turned.unflatten(-1, (-1, 2) if d.rotary.adjacent else (2, -1)).unbind(axis)
    cos, sin = inputs.cos[:, None], inputs.sin[:, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


def _mask(d: Decoder, a: Attention, window: int, dtype: torch.dtype) -> Tensor:
    """[sequences, KV heads or 1, heads per KV head * new tokens, keys], to add to the scores."""
    age = a.positions[:, None, None, :, None] - torch.arange(
        a.slots.shape[1], device=a.slots.device
    )
    hidden = (age < 0) | (age >= window) if window else age < 0
    if d.slopes is None:
        bias = torch.zeros_like(age, dtype=dtype)
    else:
        bias = (-d.slopes.to(age.device).view(d.kv_heads, -1, 1, 1) * age).to(dtype)
    bias = bias.masked_fill(hidden, -torch.inf)
    return bias.expand(-1, -1, d.heads // d.kv_heads, -1, -1).flatten(2, 3)


def _attend(
    d: Decoder, layer: Layer, cache: Tensor, x: Tensor, inputs: StepInputs, masks: list[Tensor]
) -> Tensor:
    q, k, v = _split_heads(d, layer, x)
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = _norm(q, layer.q_norm, d.epsilon), _norm(k, layer.k_norm, d.epsilon)
    q, k = _rotate(d, q, inputs), _rotate(d, k, inputs)
    cache.index_copy_(1, inputs.write_slots, torch.stack([k, v]))

    results = []
    parts = q.split([a.positions.numel() for a in inputs.attention])
    for part, a, mask in zip(parts, inputs.attention, masks, strict=True):
        count, new = a.positions.shape
        keys, values = cache[:, a.slots].transpose(2, 3)
        # Heads that share a KV head become further queries of it, so keys are not repeated.
        queries = part.reshape(count, new, d.kv_heads, -1, d.head_dim).permute(0, 2, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask)
        results.append(mixed.unflatten(2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(len(part), -1))
    return torch.cat(results) if len(results) > 1 else results[0]
