"""The decoder's parts in plain torch operations: what the C kernels must also compute.

Only routing waits for the device or branches on data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    Decoder,
    Layer,
    MoE,
    Norm,
    Projection,
)

# From a layer's index and the outputs of its query, key and value products, to its mixed values.
Attend = Callable[[int, list[Tensor]], Tensor]
# From a layer's index and the input of its feed-forward part, to that part's output.
FeedForward = Callable[[int, Tensor], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def add_norm(
    stream: Tensor, result: Tensor | None, scale: float, n: Norm | None
) -> tuple[Tensor, Tensor]:
    """The stream with a part's result added, and its norm."""
    stream = stream if result is None else stream + _scaled(result, scale)
    return stream, norm(n, stream)


def activate(part: MLP, up: list[Tensor]) -> Tensor:
    x, gated = halves(part, up)
    x = ACTIVATIONS[part.activation](x)
    return x if gated is None else x * gated


def rope_and_store_kv(
    a: Attention, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, cache: Tensor, slots: Tensor
) -> Tensor:
    """Write keys and values to a cache of [2, slots, KV heads, head size]; return the queries."""
    cache.index_copy_(1, slots, torch.stack([rotate(a, k, angles), v]))
    return rotate(a, q, angles)


@dataclass(frozen=True)
class Operations:
    """What lies between the products. A GPU may have a single kernel for each."""

    add_norm: Callable[[Tensor, Tensor | None, float, Norm | None], tuple[Tensor, Tensor]] = (
        add_norm
    )
    activate: Callable[[MLP, list[Tensor]], Tensor] = activate
    rope_and_store_kv: Callable[
        [Attention, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor
    ] = rope_and_store_kv

    def norm(self, n: Norm | None, x: Tensor) -> Tensor:
        return self.add_norm(x, None, 1.0, n)[1]


PLAIN = Operations()


def hidden_states(
    d: Decoder,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    ops: Operations = PLAIN,
    feed: FeedForward | None = None,
) -> Tensor:
    table = d.embedding
    x = table.forward(tokens) if table.forward else functional.embedding(tokens, table.weight)
    x = _scaled(x, d.embedding_scale)
    if d.position_embedding:
        x = x + functional.embedding(positions + d.first_position, d.position_embedding.weight)
    x, scale = ops.norm(d.embedding_norm, x), 1.0
    result: Tensor | None = None  # of the last part: it is added along with the next norm
    for index, layer in enumerate(d.layers):
        a, first, second = layer.mixer, layer.mixer_residual, layer.feed_forward_residual
        x, normed = ops.add_norm(*_moved(a.out, x, result), scale, first.pre_norm)
        mixed = attend(index, [project(p, normed) for p in a.qkv])
        result = ops.norm(first.post_norm, project(a.out, mixed))
        if layer.parallel:
            x, normed = ops.add_norm(x, result, first.scale, None)[0], ops.norm(second.pre_norm, x)
        else:
            x, normed = ops.add_norm(x, result, first.scale, second.pre_norm)
        fed = feed(index, normed) if feed else feed_forward(layer, normed, ops)
        result, scale = ops.norm(second.post_norm, fed), second.scale
    return _scaled(
        ops.add_norm(*_moved(d.lm_head, x, result), scale, d.final_norm)[1], d.final_scale
    )


def logits(d: Decoder, hidden: Tensor) -> Tensor:
    return capped(_scaled(project(d.lm_head, hidden).float(), d.logit_scale), d.logit_softcap)


def project(p: Projection, x: Tensor) -> Tensor:
    y = p.forward(x) if p.forward else functional.linear(x.to(p.weight.dtype), p.weight, p.bias)
    return y.to(x.dtype)


def norm(n: Norm | None, x: Tensor) -> Tensor:
    if n is None:
        return x
    spans = x.to(n.weight.dtype).unflatten(-1, (-1, n.group_size))
    plain = functional.layer_norm if n.subtract_mean else functional.rms_norm
    if len(n.weight) == n.group_size:
        y = plain(spans, [n.group_size], n.weight, eps=n.epsilon)
    else:
        y = plain(spans, [n.group_size], eps=n.epsilon) * n.weight.view(-1, n.group_size)
    return torch.flatten(y if n.bias is None else y + n.bias.view(-1, n.group_size), -2).to(x.dtype)


def capped(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def split_heads(
    a: Attention, projected: list[Tensor], ops: Operations = PLAIN
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [tokens, KV heads, group, head size], keys and values [tokens, KV heads, head size].

    They are views of the products, unless they are clipped or normed.
    """
    h, rows = (
        a.heads,
        [y.clamp(-a.clip_qkv, a.clip_qkv) for y in projected] if a.clip_qkv else projected,
    )

    def part(offset: int, stride: int, size: int, n: Norm | None) -> Tensor:
        values = _columns(rows, offset, (h.num_kv_heads - 1) * stride + size).unfold(
            1, size, stride
        )
        return ops.norm(n, values.flatten(1)).view(values.shape) if n else values

    q = torch.unflatten(
        part(0, h.q_stride, h.group_size * h.head_dim, a.q_norm), 2, (h.group_size, h.head_dim)
    )
    k = part(h.k_offset, h.kv_stride, h.head_dim, a.k_norm)
    return q, k, part(h.v_offset, h.kv_stride, h.head_dim, None)


def rotate(a: Attention, x: Tensor, angles: Tensor) -> Tensor:
    """To [tokens, heads, head size]. `angles` has this layer's cosines, then its sines."""
    x = x.flatten(1, -2)
    if (rotary := a.rotary) is None:
        return x
    turned, rest = x[..., : rotary.dim], x[..., rotary.dim :]
    axis = -1 if rotary.interleaved else -2
    u, v = turned.unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(axis)
    cos, sin = angles[:, None].chunk(2, -1)
    turned = torch.stack([u * cos - v * sin, v * cos + u * sin], axis).flatten(-2).to(x.dtype)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


def rotated_heads(
    a: Attention, projected: list[Tensor], angles: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_heads(a, projected)
    return rotate(a, q, angles), rotate(a, k, angles), v


def layer_angles(d: Decoder, a: Attention, angles: Tensor) -> Tensor:
    return angles.narrow(1, d.rotaries[a.rotary], a.rotary.dim) if a.rotary else angles


def attention_mask(a: Attention, positions: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """For positions of [sequences, new tokens], what `mix` adds to its scores."""
    return mask_of_keys(a, positions, torch.arange(keys, device=positions.device), dtype)


def mask_of_keys(a: Attention, positions: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the attention mask for the keys at these positions, which may have gaps."""
    age = positions[:, None, None, :, None] - keys
    hidden = (age < 0) | (age >= a.sliding_window) if a.sliding_window else age < 0
    if a.alibi_slopes is None:
        bias = torch.zeros_like(age, dtype=dtype)
    else:
        bias = (-a.alibi_slopes.view(a.heads.num_kv_heads, -1, 1, 1) * age).to(dtype)
    return (
        bias.masked_fill(hidden, -torch.inf)
        .expand(-1, -1, a.heads.group_size, -1, -1)
        .flatten(2, 3)
    )


def attend_to(a: Attention, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Keys and values are [sequences, keys, KV heads, head size]; each has as many queries."""
    count, new = len(keys), len(q) // len(keys)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    # Heads that share a KV head become further queries of it, so keys are not repeated.
    queries = q.reshape(count, new, a.heads.num_kv_heads, -1, a.heads.head_dim).permute(
        0, 2, 3, 1, 4
    )
    queries = queries.flatten(2, 3)
    if a.softcap:
        scores = capped(queries @ keys.mT * a.scale, a.softcap) + mask
        mixed = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=a.scale)
    return torch.unflatten(mixed, 2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(len(q), -1)


def feed_forward(layer: Layer, x: Tensor, ops: Operations) -> Tensor:
    shared = mlp(layer.mlp, x, ops) if layer.mlp else torch.zeros_like(x)
    if not (e := layer.moe):
        return shared
    if e.shared_gate:
        shared = shared * project(e.shared_gate, x).sigmoid()
    return shared + moe(e, x, ops)


def mlp(part: MLP, x: Tensor, ops: Operations) -> Tensor:
    return project(part.down, ops.activate(part, [project(p, x) for p in part.up]))


def halves(part: MLP, up: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """What is activated, and what that gates."""
    width, first = part.down.in_features, part.gate_half or 0
    x = _columns(up, first * width, width)
    return x, None if part.gate_half is None else _columns(up, (1 - first) * width, width)


def moe(e: MoE, x: Tensor, ops: Operations = PLAIN) -> Tensor:
    scores = project(e.router, x).float()
    scores = scores.sigmoid() if e.sigmoid else scores.softmax(-1)
    chosen = (scores + e.bias.values if e.bias else scores).topk(e.top_k).indices
    weights = scores.gather(1, chosen)
    weights = e.scale * (weights / weights.sum(1, keepdim=True) if e.renormalize else weights)
    # Sorted by expert, so that the host waits once, for the counts.
    total, order = torch.zeros_like(x), chosen.flatten().argsort(stable=True)
    experts = torch.arange(len(e.experts), device=x.device)
    counts = (chosen.view(-1, 1) == experts).sum(0).tolist()
    for part, picks in zip(e.experts, order.split(counts), strict=True):
        if len(picks):
            rows = picks // e.top_k
            weighted = mlp(part, x[rows], ops) * weights.view(-1, 1)[picks]
            total.index_add_(0, rows, weighted.to(x.dtype))
    return total


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _moved(to: Projection, x: Tensor, result: Tensor | None) -> tuple[Tensor, Tensor | None]:
    device = to.weight.device
    return x.to(device), None if result is None else result.to(device)


def _columns(outputs: list[Tensor], first: int, count: int) -> Tensor:
    """Of outputs that lie side by side. They are joined only if the columns span several."""
    within = first
    for y in outputs:
        if 0 <= within <= y.shape[1] - count:
            return y[:, within : within + count]
        within -= y.shape[1]
    return torch.cat(outputs, 1)[:, first : first + count]
