"""The decoder's parts in plain torch operations: what the C kernels must also compute.

Only routing waits for the device or branches on data.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from worker.runners.fused.decoder import (
    Activation,
    Attention,
    Branch,
    Decoder,
    Dense,
    Experts,
    Layer,
    Norm,
    Projection,
)

# Takes a layer's index and its queries, keys and values, each [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def hidden_states(
    d: Decoder, tokens: Tensor, positions: Tensor, angles: Tensor, attend: Attend
) -> Tensor:
    x = _scaled(functional.embedding(tokens, d.embedding.weight), d.embedding_scale)
    if d.positions:
        x = x + functional.embedding(positions + d.first_position, d.positions.weight)
    x = norm(d.first_norm, x)
    for index, layer in enumerate(d.layers):
        a, device = layer.attention, layer.attention.out.weight.device
        x, angles = x.to(device), angles.to(device)
        own = angles.narrow(1, d.rotaries[a.rotary], a.rotary.dim) if a.rotary else angles
        projected = project_all(a.qkv, norm(layer.around_attention.before, x))
        mixed = attend(index, *split_heads(a, projected, own))
        attended = _added(x, layer.around_attention, project(a.out, mixed))
        normed = norm(layer.around_feed_forward.before, x if layer.parallel else attended)
        x = _added(attended, layer.around_feed_forward, feed_forward(layer, normed))
    return _scaled(norm(d.final_norm, x.to(d.head.weight.device)), d.final_scale)


def logits(d: Decoder, hidden: Tensor) -> Tensor:
    return capped(_scaled(project(d.head, hidden).float(), d.logit_scale), d.logit_cap)


def project(p: Projection, x: Tensor) -> Tensor:
    y = p.own(x) if p.own else functional.linear(x.to(p.weight.dtype), p.weight, p.bias)
    return y.to(x.dtype)


def project_all(projections: tuple[Projection, ...], x: Tensor) -> Tensor:
    outputs = [project(p, x) for p in projections]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def norm(n: Norm | None, x: Tensor) -> Tensor:
    if n is None:
        return x
    spans = x.to(n.weight.dtype).unflatten(-1, (-1, n.span))
    plain = functional.layer_norm if n.centred else functional.rms_norm
    if len(n.weight) == n.span:
        y = plain(spans, [n.span], n.weight, eps=n.epsilon)
    else:
        y = plain(spans, [n.span], eps=n.epsilon) * n.weight.view(-1, n.span)
    return torch.flatten(y if n.bias is None else y + n.bias.view(-1, n.span), -2).to(x.dtype)


def capped(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def split_heads(a: Attention, projected: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h, row = a.heads, projected.clamp(-a.clip, a.clip) if a.clip else projected

    def part(offset: int, stride: int, size: int, n: Norm | None) -> Tensor:
        values = row[:, offset:].unfold(1, size, stride)[:, : h.kv_count].flatten(1)
        return torch.unflatten(norm(n, values), 1, (-1, h.dim))

    q = part(0, h.q_stride, h.group * h.dim, a.q_norm)
    k = part(h.k_offset, h.kv_stride, h.dim, a.k_norm)
    return _rotate(a, q, angles), _rotate(a, k, angles), part(h.v_offset, h.kv_stride, h.dim, None)


def attention_mask(a: Attention, positions: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """For positions of [sequences, new tokens], what `mix` adds to its scores."""
    age = positions[:, None, None, :, None] - torch.arange(keys, device=positions.device)
    hidden = (age < 0) | (age >= a.window) if a.window else age < 0
    if a.slopes is None:
        bias = torch.zeros_like(age, dtype=dtype)
    else:
        bias = (-a.slopes.view(a.heads.kv_count, -1, 1, 1) * age).to(dtype)
    return bias.masked_fill(hidden, -torch.inf).expand(-1, -1, a.heads.group, -1, -1).flatten(2, 3)


def mix(a: Attention, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Keys and values are [sequences, keys, KV heads, head size]; each has as many queries."""
    count, new = len(keys), len(q) // len(keys)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    # Heads that share a KV head become further queries of it, so keys are not repeated.
    queries = q.reshape(count, new, a.heads.kv_count, -1, a.heads.dim).permute(0, 2, 3, 1, 4)
    queries = queries.flatten(2, 3)
    if a.cap:
        scores = capped(queries @ keys.mT * a.scale, a.cap) + mask
        mixed = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=a.scale)
    return torch.unflatten(mixed, 2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(len(q), -1)


def feed_forward(layer: Layer, x: Tensor) -> Tensor:
    shared = dense(layer.dense, x) if layer.dense else torch.zeros_like(x)
    if not (e := layer.experts):
        return shared
    if e.shared_gate:
        shared = shared * project(e.shared_gate, x).sigmoid()
    return shared + routed(e, x)


def dense(part: Dense, x: Tensor) -> Tensor:
    return project(part.down, activate(part, project_all(part.up, x)))


def activate(part: Dense, up: Tensor) -> Tensor:
    activation = ACTIVATIONS[part.activation]
    if part.activated is None:
        return activation(up)
    halves = up.chunk(2, -1)
    return activation(halves[part.activated]) * halves[1 - part.activated]


def routed(e: Experts, x: Tensor) -> Tensor:
    scores = project(e.router, x).float()
    scores = scores.sigmoid() if e.sigmoid else scores.softmax(-1)
    chosen = (scores + e.bias.values if e.bias else scores).topk(e.chosen).indices
    weights = scores.gather(1, chosen)
    weights = e.scale * (weights / weights.sum(1, keepdim=True) if e.normalised else weights)
    total = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        weighted = dense(e.each[expert], x[rows]) * weights[rows, slots, None]
        total.index_add_(0, rows, weighted.to(x.dtype))
    return total


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _added(stream: Tensor, branch: Branch, result: Tensor) -> Tensor:
    return stream + _scaled(norm(branch.after, result), branch.scale)


def _rotate(a: Attention, x: Tensor, angles: Tensor) -> Tensor:
    if (rotary := a.rotary) is None:
        return x
    turned, rest = x[..., : rotary.dim], x[..., rotary.dim :]
    axis = -1 if rotary.adjacent else -2
    u, v = turned.unflatten(-1, (-1, 2) if rotary.adjacent else (2, -1)).unbind(axis)
    cos, sin = angles[:, None].chunk(2, -1)
    turned = torch.stack([u * cos - v * sin, v * cos + u * sin], axis).flatten(-2).to(x.dtype)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned
