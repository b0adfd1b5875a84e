"""These are `reference.Operations` in Triton. Each is one kernel, and computes in float32."""

from typing import get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.model import reference
from worker.model.reference import kv_cache
from worker.model.spec import MLP, Activation, Attention, Norm
from worker.quantization.scales import INT8_MAX

_ACTIVATIONS = get_args(Activation)
_SILU = tl.constexpr(_ACTIVATIONS.index("silu"))
_GELU = tl.constexpr(_ACTIVATIONS.index("gelu"))
_GELU_TANH = tl.constexpr(_ACTIVATIONS.index("gelu_tanh"))
_RELU2 = tl.constexpr(_ACTIVATIONS.index("relu2"))

_SQRT_HALF = tl.constexpr(0.70710678)
_GELU_TANH_SCALE = tl.constexpr(1.59576912)  # This is 2 * sqrt(2 / pi).
_GELU_TANH_CUBIC = tl.constexpr(0.044715)

_GROUP_SIZE = tl.constexpr(kv_cache.GROUP_SIZE)
_SCALE_BYTES = tl.constexpr(kv_cache.SCALE_BYTES)
_MIN_ABSMAX = tl.constexpr(kv_cache.MIN_ABSMAX)
_INT8_MAX = tl.constexpr(INT8_MAX)

_ACTIVATION_BLOCK = 1024  # One program activates this many columns.
_NORM_VALUES_PER_WARP = 512
_MAX_NORM_WARPS = 16


def add_norm(
    residual: Tensor, update: Tensor | None, scale: float, norm: Norm | None
) -> tuple[Tensor, Tensor]:
    """Add a sublayer's scaled output to the residual stream. Return the sum, and its norm."""
    if norm is None:
        return reference.add_norm(residual, update, scale, norm)
    residual = residual.contiguous()
    new_residual = residual
    if update is not None:
        update = update.contiguous()
        new_residual = torch.empty_like(residual)
    normalized = torch.empty_like(residual)
    block = triton.next_power_of_2(norm.group_size)
    with torch.cuda.device_of(residual):
        _add_norm[residual.numel() // norm.group_size,](
            residual,
            update,
            norm.weight,
            norm.bias,
            new_residual,
            normalized,
            float(scale),
            float(norm.epsilon),
            group_size=norm.group_size,
            groups_per_weight=len(norm.weight) // norm.group_size,
            subtract_mean=norm.subtract_mean,
            block=block,
            num_warps=min(_MAX_NORM_WARPS, max(1, block // _NORM_VALUES_PER_WARP)),
        )
    return new_residual, normalized


@triton.jit
def _add_norm(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    new_residual_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    group_size: tl.constexpr,
    groups_per_weight: tl.constexpr,
    subtract_mean: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add and normalize one group of values, which is usually one token's whole row."""
    column = tl.arange(0, block)
    mask = column < group_size
    offsets = tl.program_id(0).to(tl.int64) * group_size + column
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    if update_ptr is not None:
        x += scale * tl.load(update_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(new_residual_ptr + offsets, x.to(new_residual_ptr.dtype.element_ty), mask=mask)
    if subtract_mean:
        x = tl.where(mask, x - tl.sum(x, 0) / group_size, 0.0)
    weight_offsets = tl.program_id(0) % groups_per_weight * group_size + column
    normalized = x * tl.rsqrt(tl.sum(x * x, 0) / group_size + epsilon)
    normalized *= tl.load(weight_ptr + weight_offsets, mask=mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        normalized += tl.load(bias_ptr + weight_offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(normalized_ptr + offsets, normalized.to(normalized_ptr.dtype.element_ty), mask=mask)


def activate(mlp: MLP, up_outputs: list[Tensor]) -> Tensor:
    """Return the input of an MLP's down projection."""
    gate, multiplier = reference.split_gate(mlp, [output.contiguous() for output in up_outputs])
    num_rows, width = gate.shape
    out = gate.new_empty(num_rows, width)
    with torch.cuda.device_of(gate):
        _activate[num_rows, triton.cdiv(width, _ACTIVATION_BLOCK)](
            gate,
            multiplier,
            out,
            gate.stride(0),
            0 if multiplier is None else multiplier.stride(0),
            width=width,
            column_stride=gate.stride(1),
            swiglu_alpha=float(mlp.clamped.alpha) if mlp.clamped else 0.0,
            swiglu_limit=float(mlp.clamped.limit) if mlp.clamped else 0.0,
            activation=_ACTIVATIONS.index(mlp.activation),
            block=_ACTIVATION_BLOCK,
        )
    return out


@triton.jit
def _activate(
    gate_ptr: tl.tensor,
    multiplier_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: tl.tensor,
    multiplier_stride: tl.tensor,
    width: tl.constexpr,
    column_stride: tl.constexpr,
    swiglu_alpha: tl.constexpr,
    swiglu_limit: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Activate one block of one row, and multiply it by the other half of a gated MLP."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    mask = column < width
    offsets = column * column_stride
    x = tl.load(gate_ptr + row * gate_stride + offsets, mask=mask, other=0.0).to(tl.float32)
    if swiglu_alpha > 0:
        x = tl.where(x > swiglu_limit, swiglu_limit, x)
        x *= tl.sigmoid(swiglu_alpha * x)
    elif activation == _SILU:
        x *= tl.sigmoid(x)
    elif activation == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    elif activation == _GELU_TANH:
        # The usual (1 + tanh(u)) / 2 equals sigmoid(2u).
        x *= tl.sigmoid(x * _GELU_TANH_SCALE * (1 + x * _GELU_TANH_CUBIC * x))
    else:
        x = tl.where(x < 0, 0.0, x)  # Unlike a maximum, this ReLU keeps a NaN.
        if activation == _RELU2:
            x *= x
    if multiplier_ptr is not None:
        multiplier_row_ptr = multiplier_ptr + row * multiplier_stride
        multiplier = tl.load(multiplier_row_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        if swiglu_alpha > 0:
            multiplier = tl.where(multiplier > swiglu_limit, swiglu_limit, multiplier)
            multiplier = tl.where(multiplier < -swiglu_limit, -swiglu_limit, multiplier) + 1
        x *= multiplier
    tl.store(out_ptr + row * width + column, x.to(out_ptr.dtype.element_ty), mask=mask)


def rope_and_store_kv(
    attention: Attention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """Write the rotated keys and the values to the cache, and return the rotated queries."""
    heads = attention.heads
    rotary = attention.rotary
    rotated_queries = queries.new_empty(len(queries), heads.num_heads, heads.head_dim)
    if heads.q_gap or any(tensor.stride(-1) != 1 for tensor in (queries, keys, values)):
        queries = queries.contiguous()
        keys = keys.contiguous()
        values = values.contiguous()
    with torch.cuda.device_of(queries):
        _rope_and_store_kv[len(queries), heads.num_kv_heads](
            queries,
            keys,
            values,
            angles if rotary else None,
            slots,
            rotated_queries,
            cache[0],
            cache[1],
            *queries.stride()[:2],
            *keys.stride()[:2],
            *values.stride()[:2],
            angles.stride(0),
            slot_stride=cache.stride(1),
            head_stride=cache.stride(2),
            num_kv_heads=heads.num_kv_heads,
            group_size=heads.group_size,
            head_dim=heads.head_dim,
            rotary_dim=rotary.dim if rotary else 0,
            interleaved=rotary is not None and bool(rotary.interleaved),
            group_block=triton.next_power_of_2(heads.group_size),
            dim_block=triton.next_power_of_2(heads.head_dim),
        )
    return rotated_queries


@triton.jit
def _rope_and_store_kv(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rotated_queries_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    query_row_stride: tl.tensor,
    query_group_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    angles_stride: tl.tensor,
    slot_stride: tl.constexpr,
    head_stride: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group_size: tl.constexpr,
    head_dim: tl.constexpr,
    rotary_dim: tl.constexpr,
    interleaved: tl.constexpr,
    group_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    """Rotate and cache one token's KV head, and rotate the queries that read that head."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    head_in_group = tl.arange(0, group_block)[:, None]
    dim = tl.arange(0, dim_block)[None, :]
    queries_ptr += row * query_row_stride + kv_head * query_group_stride + head_in_group * head_dim
    keys_ptr += row * key_row_stride + kv_head * key_head_stride
    dim_mask = dim < head_dim
    query_mask = (head_in_group < group_size) & dim_mask
    query = tl.load(queries_ptr + dim, mask=query_mask, other=0.0).to(tl.float32)
    key = tl.load(keys_ptr + dim, mask=dim_mask, other=0.0).to(tl.float32)

    if angles_ptr is not None:
        # RoPE turns pairs of dimensions. A row of angles has each pair's cosine, then each sine.
        num_pairs = rotary_dim // 2
        if interleaved:
            is_second = dim % 2 == 1
            pair = dim // 2
            partner = dim ^ 1
        else:
            is_second = dim >= num_pairs
            pair = dim % num_pairs
            partner = (dim + num_pairs) % rotary_dim
        rotates = dim < rotary_dim
        row_angles_ptr = angles_ptr + row * angles_stride
        cos = tl.load(row_angles_ptr + pair, mask=rotates, other=1.0)
        sin = tl.load(row_angles_ptr + num_pairs + pair, mask=rotates, other=0.0)
        sin = tl.where(is_second, sin, -sin)
        query *= cos
        query_partner = tl.load(queries_ptr + partner, mask=query_mask & rotates, other=0.0)
        query += query_partner.to(tl.float32) * sin
        key *= cos
        key_partner = tl.load(keys_ptr + partner, mask=rotates, other=0.0)
        key += key_partner.to(tl.float32) * sin

    query_index = (row * num_kv_heads + kv_head) * group_size + head_in_group
    out_ptr = rotated_queries_ptr + query_index * head_dim + dim
    tl.store(out_ptr, query.to(rotated_queries_ptr.dtype.element_ty), mask=query_mask)
    cache_offset = tl.load(slots_ptr + row) * slot_stride + kv_head * head_stride
    _store_cached(key_cache_ptr + cache_offset, key, dim, head_dim)
    value_ptr = values_ptr + row * value_row_stride + kv_head * value_head_stride
    value = tl.load(value_ptr + dim, mask=dim_mask, other=0.0).to(tl.float32)
    _store_cached(value_cache_ptr + cache_offset, value, dim, head_dim)


@triton.jit
def _store_cached(
    row_ptr: tl.tensor, vector: tl.tensor, dim: tl.tensor, head_dim: tl.constexpr
) -> None:
    """Write one head's key or value to its row of the KV cache, as `kv_cache.to_rows` would."""
    if row_ptr.dtype.element_ty == tl.int8:
        scales_ptr = row_ptr + tl.cdiv(head_dim, _SCALE_BYTES) * _SCALE_BYTES
        scales_ptr = scales_ptr.to(tl.pointer_type(tl.float32))
        for group in tl.static_range((head_dim + _GROUP_SIZE - 1) // _GROUP_SIZE):
            is_in_group = dim // _GROUP_SIZE == group
            members = tl.where(is_in_group, vector, 0.0)
            scale = tl.maximum(tl.max(tl.abs(members)), _MIN_ABSMAX) / _INT8_MAX
            # The maximum may pass over a NaN, which must spoil the scale and not vanish.
            tl.store(scales_ptr + group, scale + tl.sum(members * 0))
            vector = tl.where(is_in_group, tl.floor(vector / scale + 0.5), vector)
    tl.store(row_ptr + dim, vector.to(row_ptr.dtype.element_ty), mask=dim < head_dim)
