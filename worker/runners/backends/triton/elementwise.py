"""layers.py's `Operations` in Triton: one kernel for each, with float32 inside."""

from typing import get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.model import reference
from worker.model.spec import MLP, Activation, Attention, Norm

_SILU, _GELU, _GELU_TANH, _RELU, _RELU2 = map(tl.constexpr, range(len(get_args(Activation))))
_COLUMNS = 1024  # for one program of the activation


def add_norm(
    stream: Tensor, result: Tensor | None, scale: float, n: Norm | None
) -> tuple[Tensor, Tensor]:
    if n is None:
        return reference.add_norm(stream, result, scale, n)
    stream = stream.contiguous()
    total, normed = stream if result is None else torch.empty_like(stream), torch.empty_like(stream)
    block = triton.next_power_of_2(n.group_size)
    with torch.cuda.device_of(stream):
        _add_norm[stream.numel() // n.group_size,](
            stream,
            None if result is None else result.contiguous(),
            n.weight,
            n.bias,
            total,
            normed,
            float(scale),
            float(n.epsilon),
            span=n.group_size,
            spans=len(n.weight) // n.group_size,
            centred=n.subtract_mean,
            block=block,
            num_warps=min(16, max(1, block // 512)),
        )
    return total, normed


@triton.jit
def _add_norm(
    stream: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    span: tl.constexpr,
    spans: tl.constexpr,
    centred: tl.constexpr,
    block: tl.constexpr,
) -> None:
    i = tl.arange(0, block)
    real = i < span
    at = tl.program_id(0).to(tl.int64) * span + i
    x = tl.load(stream + at, real, 0.0).to(tl.float32)
    if result is not None:
        x += scale * tl.load(result + at, real, 0.0).to(tl.float32)
        tl.store(total + at, x.to(total.dtype.element_ty), real)
    if centred:
        x = tl.where(real, x - tl.sum(x, 0) / span, 0.0)
    own = tl.program_id(0) % spans * span + i
    y = x * tl.rsqrt(tl.sum(x * x, 0) / span + epsilon)
    y *= tl.load(weight + own, real, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + own, real, 0.0).to(tl.float32)
    tl.store(normed + at, y.to(normed.dtype.element_ty), real)


def activate(part: MLP, up: list[Tensor]) -> Tensor:
    x, gated = reference.halves(part, [y.contiguous() for y in up])
    out = x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        _activate[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
            x,
            gated,
            out,
            x.stride(0),
            0 if gated is None else gated.stride(0),
            width=x.shape[1],
            kind=get_args(Activation).index(part.activation),
            block=_COLUMNS,
        )
    return out


@triton.jit
def _activate(
    inputs: tl.tensor,
    gated: tl.tensor,
    out: tl.tensor,
    inputs_stride: tl.tensor,
    gated_stride: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    x = tl.load(inputs + row * inputs_stride + i, i < width, 0.0).to(tl.float32)
    if kind == _SILU:
        x *= tl.sigmoid(x)
    elif kind == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif kind == _GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        x *= tl.sigmoid(1.59576912 * x * (1 + 0.044715 * x * x))
    else:
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps a NaN
        if kind == _RELU2:
            x *= x
    if gated is not None:
        x *= tl.load(gated + row * gated_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, x.to(out.dtype.element_ty), i < width)


def rope_and_store_kv(
    a: Attention, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, cache: Tensor, slots: Tensor
) -> Tensor:
    h, queries = a.heads, q.new_empty(len(q), a.heads.num_heads, a.heads.head_dim)
    if any(x.stride(-1) != 1 for x in (q, k, v)):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    with torch.cuda.device_of(q):
        _place[len(q), h.num_kv_heads](
            q,
            k,
            v,
            angles if a.rotary else None,
            slots,
            queries,
            cache[0],
            cache[1],
            *q.stride()[:2],
            *k.stride()[:2],
            *v.stride()[:2],
            angles.stride(0),
            kv_count=h.num_kv_heads,
            group=h.group_size,
            dim=h.head_dim,
            turned=a.rotary.dim if a.rotary else 0,
            adjacent=bool(a.rotary and a.rotary.interleaved),
            group_block=triton.next_power_of_2(h.group_size),
            dim_block=triton.next_power_of_2(h.head_dim),
        )
    return queries


@triton.jit
def _place(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    angles_row: tl.tensor,
    kv_count: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    turned: tl.constexpr,
    adjacent: tl.constexpr,
    group_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    """One token's KV head, and the queries that read it."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    g, d = tl.arange(0, group_block)[:, None], tl.arange(0, dim_block)[None, :]
    q += row * q_row + head * q_head + g * dim
    k += row * k_row + head * k_head
    real = (g < group) & (d < dim)
    query, key = (
        tl.load(q + d, real, 0.0).to(tl.float32),
        tl.load(k + d, d < dim, 0.0).to(tl.float32),
    )
    if angles is not None:
        half = turned // 2
        if adjacent:
            second, pair, partner = d % 2 == 1, d // 2, d ^ 1
        else:
            second, pair, partner = d >= half, d % half, (d + half) % turned
        turns = d < turned
        cos = tl.load(angles + row * angles_row + pair, turns, 1.0)
        sin = tl.load(angles + row * angles_row + half + pair, turns, 0.0)
        sin = tl.where(second, sin, -sin)
        query = query * cos + tl.load(q + partner, real & turns, 0.0).to(tl.float32) * sin
        key = key * cos + tl.load(k + partner, turns, 0.0).to(tl.float32) * sin
    to = queries + ((row * kv_count + head) * group + g) * dim + d
    tl.store(to, query.to(queries.dtype.element_ty), real)
    slot = (tl.load(slots + row) * kv_count + head) * dim + d
    tl.store(keys + slot, key.to(keys.dtype.element_ty), d < dim)
    tl.store(values + slot, tl.load(v + row * v_row + head * v_head + d, d < dim), d < dim)
