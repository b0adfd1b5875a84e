"""Attention in Triton, reading the pages in place.

A program takes a tile of one run's queries to one KV head, and one share of the keys that they see.
The queries of a run are numbered token by token and, within a token, over the heads of the group.
Lengths are read on the device, so a launch depends only on the number of runs.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model.spec import Attention
from worker.runners.backends.torch.device_batch import RUN_TOKENS, AttentionMetadata

_PAGE = tl.constexpr(PAGE_SIZE)
_UNSEEN = tl.constexpr(-1e30)
_SHORTEST_SHARE = tl.constexpr(128)  # keys; fewer would not repay their merging
_MOST_SHARES = 64
_PROGRAMS_PER_CORE = 4
_TILE_BYTES = 8192  # of keys, of values and of queries: all must fit in a T4's shared memory


class PagedAttention:
    def __init__(self, inputs: AttentionMetadata) -> None:
        self._inputs = inputs

    def __call__(self, a: Attention, q: Tensor, cache: Tensor) -> Tensor:
        q, mixed = q.contiguous(), q.new_empty(len(q), a.heads.num_heads * a.heads.head_dim)
        with torch.cuda.device_of(q):
            for runs, tokens in ((self._inputs.decodes, 1), (self._inputs.prefills, RUN_TOKENS)):
                if len(runs):
                    _launch(a, q, cache, runs, tokens, self._inputs.tables, mixed)
        return mixed


@functools.cache
def _cores(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _launch(
    a: Attention, q: Tensor, cache: Tensor, runs: Tensor, tokens: int, tables: Tensor, out: Tensor
) -> None:
    h, dim_block = a.heads, max(16, triton.next_power_of_2(a.heads.head_dim))
    most = min(64, max(16, _TILE_BYTES // (dim_block * q.element_size())))
    tile = 16 if tokens == 1 else most
    tiles = triton.cdiv(tokens * h.group_size, tile)
    # Rows differ in length, so decodes are split as if a quarter of them had all the work.
    busy = tiles * h.num_kv_heads * (triton.cdiv(len(runs), 4) if tokens == 1 else len(runs))
    shares = min(_MOST_SHARES, triton.cdiv(_PROGRAMS_PER_CORE * _cores(q.device), busy))
    # For each query and share: its mixed values, then the logarithm of their weight.
    count = len(runs) * tokens * h.num_heads if shares > 1 else 1
    partial = q.new_empty(count, shares, h.head_dim, dtype=torch.float32)
    weights = q.new_empty(count, shares, dtype=torch.float32)
    sizes = {"count": h.num_heads, "dim": h.head_dim, "tokens": tokens, "dim_block": dim_block}
    _attend[len(runs) * tiles, h.num_kv_heads, shares](
        q,
        cache[0],
        cache[1],
        runs,
        tables,
        a.alibi_slopes,
        out,
        partial,
        weights,
        float(a.scale),
        group=h.group_size,
        cap=float(a.softcap),
        window=a.sliding_window,
        tile=tile,
        tiles=tiles,
        span=most,
        num_stages=2,
        **sizes,
    )
    if shares > 1:
        _merge[len(runs) * tokens, h.num_heads](
            partial, weights, runs, out, shares, most_shares=_MOST_SHARES, **sizes
        )


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    count: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    cap: tl.constexpr,
    window: tl.constexpr,
    tokens: tl.constexpr,
    tile: tl.constexpr,
    tiles: tl.constexpr,
    span: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    run, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * tile
    kv_head, share, shares = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    rows = tl.load(runs + 4 * run + 1)
    if first >= rows * group:
        return
    start = tl.load(runs + 4 * run + 2)
    query = first + tl.arange(0, tile)
    token, head, real = query // group, kv_head * group + query % group, query < rows * group
    mine = ((run * tokens + token) * count + head).to(tl.int64) * shares + share

    begin, end = start * 0, start + tl.minimum(rows, tl.cdiv(first + tile, group))
    if window > 0:
        begin = tl.maximum(0, start + first // group + 1 - window)
    length = tl.cdiv(tl.maximum(tl.cdiv(end - begin, shares), _SHORTEST_SHARE), span) * span
    begin += share * length
    end = tl.minimum(end, begin + length)
    if begin >= end:
        tl.store(weights + mine, _UNSEEN, real)
        return

    d = tl.arange(0, dim_block)[None, :]
    at = ((tl.load(runs + 4 * run) + token).to(tl.int64) * count + head)[:, None] * dim + d
    wanted = real[:, None] & (d < dim)
    queries = tl.load(q + at, wanted, 0.0)
    tables += tl.load(runs + 4 * run + 3)
    if slopes is not None:
        slope = tl.load(slopes + head).to(tl.float32)[:, None]
    top = tl.full([tile], _UNSEEN, tl.float32)
    total, mixed = tl.zeros([tile], tl.float32), tl.zeros([tile, dim_block], tl.float32)
    for oldest in range(begin, end, span):
        key = oldest + tl.arange(0, span)
        # Slots past the end hold whatever the page's last owner left: they are never read.
        page = tl.load(tables + key // _PAGE, key < end, 0).to(tl.int64)
        slot = ((page * _PAGE + key % _PAGE) * (count // group) + kv_head)[:, None] * dim + d
        live = (key < end)[:, None] & (d < dim)
        some_keys = tl.trans(tl.load(keys + slot, live, 0.0))
        scores = tl.dot(queries, some_keys, input_precision="ieee") * scale
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(2 / cap * scores) - 1)
        age = (start + token)[:, None] - key[None, :]
        if slopes is not None:
            scores -= slope * age
        seen = (age >= 0) & (key < end)[None, :]
        if window > 0:
            seen = seen & (age < window)
        scores = tl.where(seen, scores, _UNSEEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weight, fade = tl.where(seen, tl.exp(scores - new_top[:, None]), 0.0), tl.exp(top - new_top)
        some_values = tl.load(values + slot, live, 0.0)
        added = tl.dot(weight.to(some_values.dtype), some_values, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weight, 1)
        mixed = mixed * fade[:, None] + added

    total = tl.where(total == 0, 1.0, total)  # the query sees nothing of this share
    mixed /= total[:, None]
    if shares == 1:
        tl.store(out + at, mixed.to(out.dtype.element_ty), wanted)
    else:
        tl.store(partial + mine[:, None] * dim + d, mixed, wanted)
        tl.store(weights + mine, top + tl.log(total), real)


@triton.jit(do_not_specialize=["shares"])  # or a request might wait for a compilation
def _merge(
    partial: tl.tensor,
    weights: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    count: tl.constexpr,
    dim: tl.constexpr,
    tokens: tl.constexpr,
    most_shares: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    run, token, head = tl.program_id(0) // tokens, tl.program_id(0) % tokens, tl.program_id(1)
    if token >= tl.load(runs + 4 * run + 1):
        return
    share, d = tl.arange(0, most_shares), tl.arange(0, dim_block)
    mine = (tl.program_id(0).to(tl.int64) * count + head) * shares + share
    logarithm = tl.load(weights + mine, share < shares, _UNSEEN)
    weight = tl.exp(logarithm - tl.max(logarithm, 0))
    written = (logarithm != _UNSEEN)[:, None] & (d < dim)[None, :]
    parts = tl.load(partial + mine[:, None] * dim + d[None, :], written, 0.0)
    mixed = tl.sum(parts * weight[:, None], 0) / tl.sum(weight, 0)
    row = (tl.load(runs + 4 * run) + token).to(tl.int64)
    tl.store(out + (row * count + head) * dim + d, mixed.to(out.dtype.element_ty), d < dim)
