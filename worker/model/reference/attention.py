"""This module computes softmax attention, given the outputs of a layer's projections."""

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.reference.basics import Normalize, columns, norm, project, soft_cap
from worker.model.reference.kv_cache import to_rows
from worker.model.spec import Attention, Decoder, LatentAttention, Norm
from worker.quantization.linear.tensor import PackedTensor


def split_queries(
    attention: Attention, qkv_outputs: list[Tensor], normalize: Normalize = norm
) -> Tensor:
    """Return the queries, as [tokens, KV heads, group, head_dim]."""
    heads = attention.heads
    head_stride = heads.head_dim + heads.q_gap
    groups = _strided(
        qkv_outputs, 0, heads.q_stride, heads.group_size * head_stride, heads.num_kv_heads
    )
    queries = torch.unflatten(groups, 2, (heads.group_size, head_stride))[..., : heads.head_dim]
    return _clip_and_normalize(attention, queries, attention.q_norm, normalize)


def split_heads(
    attention: Attention, qkv_outputs: list[Tensor], normalize: Normalize = norm
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values. They are views, unless they are clipped or normalized.

    Queries have the shape [tokens, KV heads, group, head_dim]. Keys and values lack the group axis.
    """
    heads = attention.heads

    def select(offset: int, norm_spec: Norm | None) -> Tensor:
        selected = _strided(
            qkv_outputs, offset, heads.kv_stride, heads.head_dim, heads.num_kv_heads
        )
        return _clip_and_normalize(attention, selected, norm_spec, normalize)

    queries = split_queries(attention, qkv_outputs, normalize)
    return (
        queries,
        select(heads.k_offset, attention.k_norm),
        select(heads.v_offset, attention.v_norm),
    )


def _strided(outputs: list[Tensor], offset: int, stride: int, size: int, count: int) -> Tensor:
    """Return `count` runs of `size` columns that start `stride` apart, as [tokens, count, size]."""
    width = (count - 1) * stride + size
    return columns(outputs, offset, width).unfold(1, size, stride)


def _clip_and_normalize(
    attention: Attention, x: Tensor, norm_spec: Norm | None, normalize: Normalize
) -> Tensor:
    if attention.clip_qkv:
        x = x.clamp(-attention.clip_qkv, attention.clip_qkv)
    if norm_spec is None:
        return x
    return normalize(norm_spec, x.flatten(1)).view(x.shape)


def gate_values(attention: Attention, qkv_outputs: list[Tensor]) -> Tensor:
    """Return the factors of an output gate, as [tokens, heads * head_dim]."""
    gate = attention.gate
    assert gate is not None
    heads = attention.heads
    raw = _strided(qkv_outputs, gate.offset, gate.stride, gate.size, heads.num_heads)
    raw = _clip_and_normalize(attention, raw, None, norm)
    factors = functional.softplus(raw) if gate.softplus else raw.sigmoid()
    return factors.expand(-1, -1, heads.head_dim).flatten(1)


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

    The cache has the shape [2, slots, KV heads, row size]. kv_cache.py describes its rows.
    """
    vectors = torch.stack([rotate(attention, keys, angles), values])
    cache.index_copy_(1, slots, to_rows(vectors, cache.dtype))
    return rotate(attention, queries, angles)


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
    return angles.narrow(1, decoder.angle_columns[attention.rotary], attention.rotary.dim)


def scale_queries(
    decoder: Decoder, attention: Attention, queries: Tensor, angles: Tensor
) -> Tensor:
    """Apply any query scale to [tokens, heads, head_dim]. `angles` is all of `Decoder.angles`."""
    if attention.query_scale is None:
        return queries
    factors = angles[:, decoder.angle_columns[attention.query_scale]]
    return queries * factors[:, None, None].to(queries.dtype)


def attention_mask(
    attention: Attention,
    positions: Tensor,
    num_keys: int,
    dtype: torch.dtype,
    last_keys: Tensor | None = None,
) -> Tensor:
    """Return the additive mask for queries at these positions, of shape [sequences, queries]."""
    key_positions = torch.arange(num_keys, device=positions.device)
    return mask_of_keys(attention, positions, key_positions, dtype, last_keys)


def mask_of_keys(
    attention: Attention,
    positions: Tensor,
    key_positions: Tensor,
    dtype: torch.dtype,
    last_keys: Tensor | None = None,
) -> Tensor:
    """Return the additive mask for the keys at these positions, which may have gaps.

    A query sees the keys up to its own position, or up to its entry of `last_keys`.
    """
    distance = positions[:, None, None, :, None] - key_positions
    last_keys = positions if last_keys is None else last_keys
    is_masked = last_keys[:, None, None, :, None] < key_positions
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
    if attention.softcap or attention.sinks:
        scores = soft_cap(queries @ keys.mT * attention.scale, attention.softcap) + mask
        output = _softmax(attention, scores).to(values.dtype) @ values
    else:
        output = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=attention.scale
        )
    output = torch.unflatten(output, 2, (-1, query_length))
    return output.permute(0, 3, 1, 2, 4).reshape(num_tokens, -1)


def _softmax(attention: Attention, scores: Tensor) -> Tensor:
    """Return the weights for scores of the shape [sequences, KV heads, group * queries, keys]."""
    if attention.sinks is None:
        return scores.softmax(-1, dtype=torch.float32)
    heads = attention.heads
    sinks = attention.sinks.values.view(heads.num_kv_heads, heads.group_size, 1)
    sinks = sinks.repeat_interleave(scores.shape[2] // heads.group_size, 1)
    sink_scores = sinks.to(scores.dtype).expand(len(scores), -1, -1, -1)
    return torch.cat([scores, sink_scores], -1).softmax(-1, dtype=torch.float32)[..., :-1]


def latent_inputs(
    latent: LatentAttention, down_outputs: list[Tensor], angles: Tensor, normalize: Normalize = norm
) -> tuple[Tensor, Tensor]:
    """Return the queries as [tokens, heads, dim], and the vector that each token caches.

    Both end in their rotary part, which has been rotated.
    """
    query_width, compressed_width = (projection.out_features for projection in latent.down)
    queries = columns(down_outputs, 0, query_width)
    compressed = columns(down_outputs, query_width, compressed_width)
    if latent.q_up is not None:
        queries = project(latent.q_up, normalize(latent.q_norm, queries))
    queries = torch.unflatten(queries, 1, (latent.num_heads, -1))
    rotary_queries = rotate(latent.absorbed, queries[..., latent.nope_dim :], angles)
    rotary_key = rotate(latent.absorbed, compressed[:, None, latent.rank :], angles)[:, 0]
    normalized = normalize(latent.kv_norm, compressed[:, : latent.rank])
    queries = torch.cat([queries[..., : latent.nope_dim], rotary_queries], -1)
    return queries, torch.cat([normalized, rotary_key], -1)


def expand_latents(latent: LatentAttention, cached: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and the values of cached vectors, each as [tokens, heads, dim]."""
    projected = project(latent.kv_up, cached[:, : latent.rank])
    by_head = torch.unflatten(projected, 1, (latent.num_heads, -1))
    rotary_keys = cached[:, None, latent.rank :].expand(-1, latent.num_heads, -1)
    keys = torch.cat([by_head[..., : latent.nope_dim], rotary_keys], -1)
    return keys, by_head[..., latent.nope_dim :]


def kv_up_by_head(latent: LatentAttention) -> tuple[Tensor, Tensor]:
    """Return the keys' and the values' half of `kv_up`, each as [heads, outputs, rank]."""
    weight = latent.kv_up.weight
    if isinstance(weight, PackedTensor):
        weight = weight.unpack()
    by_head = torch.unflatten(weight.detach(), 0, (latent.num_heads, -1))
    return by_head[:, : latent.nope_dim], by_head[:, latent.nope_dim :]
