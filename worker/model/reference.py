"""This is the reference implementation of `spec.py`, in plain torch operations.

The C and Triton kernels must compute the same. The torch backend runs this code, so nothing here
may wait for the device or branch on data, except the routing of experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    Decoder,
    Layer,
    Mixer,
    MoE,
    Norm,
    Projection,
)

# Given a layer's index and the outputs of its QKV projections, this returns the input of its output
# projection. The caller supplies it, because it owns the KV cache.
Attend = Callable[[int, list[Tensor]], Tensor]
# Given a layer's index and the input of its feed-forward sublayer, this returns the output.
FeedForward = Callable[[int, Tensor], Tensor]

AddNorm = Callable[[Tensor, Tensor | None, float, Norm | None], tuple[Tensor, Tensor]]
Activate = Callable[[MLP, list[Tensor]], Tensor]
RopeAndStoreKV = Callable[[Attention, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def add_norm(
    residual: Tensor, update: Tensor | None, scale: float, norm_spec: Norm | None
) -> tuple[Tensor, Tensor]:
    """Add a sublayer's output to the residual stream. Return the sum, and its norm."""
    if update is not None:
        residual = residual + _scaled(update, scale)
    return residual, norm(norm_spec, residual)


def activate(spec: MLP, up_outputs: list[Tensor]) -> Tensor:
    """Return the input of an MLP's down projection."""
    gate, multiplier = split_gate(spec, up_outputs)
    activated = ACTIVATIONS[spec.activation](gate)
    return activated if multiplier is None else activated * multiplier


def rope_and_store_kv(
    attention: Attention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """Write the rotated keys and the values to the cache, and return the rotated queries.

    The cache has the shape [2, slots, KV heads, head_dim].
    """
    cache.index_copy_(1, slots, torch.stack([rotate(attention, keys, angles), values]))
    return rotate(attention, queries, angles)


@dataclass(frozen=True)
class Operations:
    """These operations lie between the matmuls. On a GPU, each may be a single Triton kernel."""

    add_norm: AddNorm = add_norm
    activate: Activate = activate
    rope_and_store_kv: RopeAndStoreKV = rope_and_store_kv

    def norm(self, spec: Norm | None, x: Tensor) -> Tensor:
        _, normed = self.add_norm(x, None, 1.0, spec)
        return normed


TORCH_OPERATIONS = Operations()


def embed_tokens(decoder: Decoder, token_ids: Tensor) -> Tensor:
    embedding = decoder.embedding
    if embedding.forward is not None:
        return embedding.forward(token_ids)
    return functional.embedding(token_ids, embedding.weight)


def hidden_states(
    decoder: Decoder,
    token_ids: Tensor,
    positions: Tensor,
    attend: Attend,
    ops: Operations = TORCH_OPERATIONS,
    feed: FeedForward | None = None,
    input_embeds: Tensor | None = None,
) -> Tensor:
    """Run the model up to the lm_head. If given, `feed` replaces the feed-forward sublayers."""
    if input_embeds is None:
        input_embeds = _scaled(embed_tokens(decoder, token_ids), decoder.embedding_scale)
    if decoder.position_embedding:
        rows = positions + decoder.first_position
        input_embeds = input_embeds + functional.embedding(rows, decoder.position_embedding.weight)
    residual = ops.norm(decoder.embedding_norm, input_embeds)

    # A sublayer's output is added to the residual together with the next norm, in one kernel.
    update: Tensor | None = None
    update_scale = 1.0
    for index, layer in enumerate(decoder.layers):
        first = layer.mixer_residual
        second = layer.feed_forward_residual
        residual, update = _to_device(mixer_device(layer.mixer), residual, update)
        residual, normed = ops.add_norm(residual, update, update_scale, first.pre_norm)
        update = ops.norm(first.post_norm, _mix(layer.mixer, index, normed, attend))

        if layer.parallel:
            layer_input = residual
            residual, _ = ops.add_norm(layer_input, update, first.scale, None)
            normed = ops.norm(second.pre_norm, layer_input)
        else:
            residual, normed = ops.add_norm(residual, update, first.scale, second.pre_norm)
        update = feed(index, normed) if feed else feed_forward(layer, normed, ops)
        update = ops.norm(second.post_norm, update)
        update_scale = second.scale

    residual, update = _to_device(decoder.lm_head.weight.device, residual, update)
    _, normed = ops.add_norm(residual, update, update_scale, decoder.final_norm)
    return _scaled(normed, decoder.final_scale)


def mixer_device(mixer: Mixer) -> torch.device:
    """Return the device that holds a mixer's weights and its cache."""
    match mixer:
        case Attention():
            return mixer.out.weight.device
        case _:
            assert_never(mixer)


def _mix(mixer: Mixer, layer_index: int, x: Tensor, attend: Attend) -> Tensor:
    match mixer:
        case Attention():
            qkv_outputs = [project(projection, x) for projection in mixer.qkv]
            return project(mixer.out, attend(layer_index, qkv_outputs))
        case _:
            assert_never(mixer)


def logits(decoder: Decoder, hidden: Tensor) -> Tensor:
    raw = project(decoder.lm_head, hidden).float()
    return soft_cap(_scaled(raw, decoder.logit_scale), decoder.logit_softcap)


def project(projection: Projection, x: Tensor) -> Tensor:
    if projection.forward is not None:
        output = projection.forward(x)
    else:
        output = functional.linear(
            x.to(projection.weight.dtype), projection.weight, projection.bias
        )
    return output.to(x.dtype)


def norm(spec: Norm | None, x: Tensor) -> Tensor:
    if spec is None:
        return x
    size = spec.group_size
    groups = x.to(spec.weight.dtype).unflatten(-1, (-1, size))
    normalize = functional.layer_norm if spec.subtract_mean else functional.rms_norm
    if len(spec.weight) == size:
        normed = normalize(groups, [size], spec.weight, eps=spec.epsilon)
    else:
        normed = normalize(groups, [size], eps=spec.epsilon) * spec.weight.view(-1, size)
    if spec.bias is not None:
        normed = normed + spec.bias.view(-1, size)
    return torch.flatten(normed, -2).to(x.dtype)


def soft_cap(x: Tensor, softcap: float) -> Tensor:
    """Apply a tanh soft cap, unless `softcap` is 0."""
    return torch.tanh(x / softcap) * softcap if softcap else x


def split_heads(
    attention: Attention, qkv_outputs: list[Tensor], ops: Operations = TORCH_OPERATIONS
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values. They are views, unless they are clipped or normalized.

    Queries have the shape [tokens, KV heads, group, head_dim]. Keys and values lack the group axis.
    """
    heads = attention.heads
    if attention.clip_qkv:
        limit = attention.clip_qkv
        qkv_outputs = [output.clamp(-limit, limit) for output in qkv_outputs]

    def per_kv_head(offset: int, stride: int, size: int, norm_spec: Norm | None) -> Tensor:
        width = (heads.num_kv_heads - 1) * stride + size
        selected = _columns(qkv_outputs, offset, width).unfold(1, size, stride)
        if norm_spec is None:
            return selected
        return ops.norm(norm_spec, selected.flatten(1)).view(selected.shape)

    queries = per_kv_head(0, heads.q_stride, heads.group_size * heads.head_dim, attention.q_norm)
    queries = torch.unflatten(queries, 2, (heads.group_size, heads.head_dim))
    keys = per_kv_head(heads.k_offset, heads.kv_stride, heads.head_dim, attention.k_norm)
    values = per_kv_head(heads.v_offset, heads.kv_stride, heads.head_dim, None)
    return queries, keys, values


def rotate(attention: Attention, x: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE, and return [tokens, heads, head_dim]. `angles` comes from `layer_angles`."""
    x = x.flatten(1, -2)
    rotary = attention.rotary
    if rotary is None:
        return x
    if rotary.interleaved:
        pair_axis = -1
        pair_shape = (-1, 2)
    else:
        pair_axis = -2
        pair_shape = (2, -1)
    first, second = x[..., : rotary.dim].unflatten(-1, pair_shape).unbind(pair_axis)
    cos, sin = angles[:, None].chunk(2, -1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
    rotated = pairs.flatten(-2).to(x.dtype)
    if rotary.dim == x.shape[-1]:
        return rotated
    return torch.cat([rotated, x[..., rotary.dim :]], -1)


def rotated_heads(
    attention: Attention, qkv_outputs: list[Tensor], angles: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries and keys after RoPE, and the values."""
    queries, keys, values = split_heads(attention, qkv_outputs)
    return rotate(attention, queries, angles), rotate(attention, keys, angles), values


def layer_angles(decoder: Decoder, attention: Attention, angles: Tensor) -> Tensor:
    """Return the columns of `Decoder.angles` that hold this layer's cosines and sines."""
    if attention.rotary is None:
        return angles
    return angles.narrow(1, decoder.rotaries[attention.rotary], attention.rotary.dim)


def attention_mask(
    attention: Attention, positions: Tensor, num_keys: int, dtype: torch.dtype
) -> Tensor:
    """Return the additive mask for queries at these positions, of shape [sequences, queries]."""
    key_positions = torch.arange(num_keys, device=positions.device)
    return mask_of_keys(attention, positions, key_positions, dtype)


def mask_of_keys(
    attention: Attention, positions: Tensor, key_positions: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the additive mask for the keys at these positions, which may have gaps."""
    distance = positions[:, None, None, :, None] - key_positions
    is_masked = distance < 0
    if attention.sliding_window:
        is_masked = is_masked | (distance >= attention.sliding_window)
    if attention.alibi_slopes is None:
        bias = torch.zeros_like(distance, dtype=dtype)
    else:
        slopes = attention.alibi_slopes.view(attention.heads.num_kv_heads, -1, 1, 1)
        bias = (-slopes * distance).to(dtype)
    mask = bias.masked_fill(is_masked, -torch.inf)
    return mask.expand(-1, -1, attention.heads.group_size, -1, -1).flatten(2, 3)


def scaled_dot_product(
    attention: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """Compute attention for several sequences, which all have the same number of queries.

    Keys and values have the shape [sequences, keys, KV heads, head_dim].
    """
    heads = attention.heads
    num_tokens = len(queries)
    num_sequences = len(keys)
    query_length = num_tokens // num_sequences
    keys = keys.transpose(1, 2)
    values = values.transpose(1, 2)
    # Heads that share a KV head become further queries of it, so that keys are not repeated.
    queries = queries.reshape(num_sequences, query_length, heads.num_kv_heads, -1, heads.head_dim)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)
    if attention.softcap:
        scores = soft_cap(queries @ keys.mT * attention.scale, attention.softcap) + mask
        output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        output = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=attention.scale
        )
    output = torch.unflatten(output, 2, (-1, query_length))
    return output.permute(0, 3, 1, 2, 4).reshape(num_tokens, -1)


def feed_forward(layer: Layer, x: Tensor, ops: Operations) -> Tensor:
    """Compute a layer's MLP, or its routed experts plus any shared expert."""
    shared = mlp(layer.mlp, x, ops) if layer.mlp else torch.zeros_like(x)
    if layer.moe is None:
        return shared
    if layer.moe.shared_gate:
        shared = shared * project(layer.moe.shared_gate, x).sigmoid()
    return shared + moe(layer.moe, x, ops)


def mlp(spec: MLP, x: Tensor, ops: Operations) -> Tensor:
    up_outputs = [project(projection, x) for projection in spec.up]
    return project(spec.down, ops.activate(spec, up_outputs))


def split_gate(spec: MLP, up_outputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Return the values to activate, and the values that the result multiplies, if any."""
    width = spec.down.in_features
    if spec.gate_half is None:
        return _columns(up_outputs, 0, width), None
    gate = _columns(up_outputs, spec.gate_half * width, width)
    return gate, _columns(up_outputs, (1 - spec.gate_half) * width, width)


def moe(spec: MoE, x: Tensor, ops: Operations = TORCH_OPERATIONS) -> Tensor:
    """Return the weighted sum of each token's routed experts."""
    expert_ids, weights = _route(spec, x)
    # The (token, expert) pairs are sorted by expert, so that the host waits only for the counts.
    sorted_pairs = expert_ids.flatten().argsort(stable=True)
    all_ids = torch.arange(len(spec.experts), device=x.device)
    counts = (expert_ids.view(-1, 1) == all_ids).sum(0).tolist()
    output = torch.zeros_like(x)
    for expert, pairs in zip(spec.experts, sorted_pairs.split(counts), strict=True):
        if len(pairs):
            rows = pairs // spec.top_k
            weighted = mlp(expert, x[rows], ops) * weights.view(-1, 1)[pairs]
            output.index_add_(0, rows, weighted.to(x.dtype))
    return output


def _route(spec: MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both of shape [tokens, top_k]."""
    router_logits = project(spec.router, x).float()
    scores = router_logits.sigmoid() if spec.sigmoid else router_logits.softmax(-1)
    biased_scores = scores + spec.bias.values if spec.bias else scores
    expert_ids = biased_scores.topk(spec.top_k).indices
    weights = scores.gather(1, expert_ids)
    if spec.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return expert_ids, spec.scale * weights


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _to_device(
    device: torch.device, residual: Tensor, update: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    return residual.to(device), None if update is None else update.to(device)


def _columns(outputs: list[Tensor], first: int, count: int) -> Tensor:
    """Return some columns of the concatenated outputs. They are a view if one output has all."""
    offset = first
    for output in outputs:
        if 0 <= offset <= output.shape[1] - count:
            return output[:, offset : offset + count]
        offset -= output.shape[1]
    return torch.cat(outputs, 1)[:, first : first + count]
