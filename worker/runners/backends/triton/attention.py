"""This is paged attention in Triton, with an online softmax and KV splits (as in flash-decoding).

A run is consecutive tokens of one sequence. Its queries to one KV head are numbered token by token
and, within a token, over the heads of the group. One program takes one tile of those queries and
one split of the keys that they see. If there are several splits, a second kernel merges them.

A wide head does not fit in shared memory, so it is cut into slices. Each program then sums the
scores over all the slices, and computes the output of only one.

Lengths are read on the device, so a launch depends only on the number of runs. That lets a CUDA
graph replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model.reference import kv_cache
from worker.model.spec import Attention
from worker.runners.backends.torch.device_batch import RUN_TOKENS, AttentionMetadata
from worker.runners.backends.triton import cards

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_MASKED_SCORE = tl.constexpr(-1e30)
_MIN_KEYS_PER_SPLIT = tl.constexpr(128)  # Fewer keys would not repay the merge.
_MAX_KV_SPLITS = 64
_PROGRAMS_PER_CORE = 4
_MIN_BLOCK = 16  # `tl.dot` needs at least this size in each dimension.
_MAX_BLOCK = 64
_MAX_DIM_BLOCK = kv_cache.GROUP_SIZE  # In an int8 cache, each slice of a head has one scale.
_GROUP_SIZE = tl.constexpr(kv_cache.GROUP_SIZE)
_SCALE_BYTES = tl.constexpr(kv_cache.SCALE_BYTES)
# A tile of keys, one of values and one of queries must all fit in a T4's shared memory.
_TILE_BYTES = 8192
# Without tensor cores, a thread holds whole rows of a dot's operands, so those must be short.
_FMA_KEY_BLOCK = 16
_FMA_SCORE_BLOCK = 32

# A run is one row of a table with these columns.
_FIRST_ROW = tl.constexpr(0)
_NUM_TOKENS = tl.constexpr(1)
_FIRST_POSITION = tl.constexpr(2)
_TABLE_OFFSET = tl.constexpr(3)
_RUN_COLUMNS = tl.constexpr(4)


class PagedAttention:
    """Paged attention computes one step's attention, reading the KV cache's pages in place."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata

    def __call__(self, attention: Attention, queries: Tensor, cache: Tensor) -> Tensor:
        """Return the outputs of all heads, shaped [tokens, heads * head_dim]."""
        metadata = self._metadata
        queries = queries.contiguous()
        out = queries.new_empty(len(queries), attention.heads.num_heads * attention.heads.head_dim)
        with torch.cuda.device_of(queries):
            for runs, tokens_per_run in ((metadata.decodes, 1), (metadata.prefills, RUN_TOKENS)):
                last_keys = metadata.last_keys_for(attention) if tokens_per_run > 1 else None
                if len(runs):
                    _launch(
                        attention,
                        queries,
                        cache,
                        runs,
                        tokens_per_run,
                        metadata.tables,
                        out,
                        last_keys,
                    )
        return out


def _launch(
    attention: Attention,
    queries: Tensor,
    cache: Tensor,
    runs: Tensor,
    tokens_per_run: int,
    page_tables: Tensor,
    out: Tensor,
    last_keys: Tensor | None,
) -> None:
    """Compute attention for runs of at most `tokens_per_run` tokens, into their rows of `out`."""
    heads = attention.heads
    card = cards.card_of(queries.device)
    padded_dim = max(_MIN_BLOCK, triton.next_power_of_2(heads.head_dim))
    dim_block = min(padded_dim, _MAX_DIM_BLOCK)
    num_slices = triton.cdiv(heads.head_dim, dim_block)
    vectors_that_fit = _TILE_BYTES // (dim_block * queries.element_size())
    key_block = min(_MAX_BLOCK, max(_MIN_BLOCK, vectors_that_fit))
    query_block = _MIN_BLOCK if tokens_per_run == 1 else key_block
    score_block = dim_block
    num_warps = 4 if num_slices == 1 else 8  # A head of several slices needs more registers.
    if not card.uses_tensor_cores(queries.dtype):
        num_warps = 4
        query_block = _MIN_BLOCK
        key_block = _FMA_KEY_BLOCK
        score_block = min(dim_block, _FMA_SCORE_BLOCK)
    # Sequences differ in length, so decodes are split as if a quarter of them had all the work.
    busy_runs = triton.cdiv(len(runs), 4) if tokens_per_run == 1 else len(runs)
    tiles_per_run = triton.cdiv(tokens_per_run * heads.group_size, query_block)
    busy_programs = tiles_per_run * heads.num_kv_heads * num_slices * busy_runs
    wanted_programs = _PROGRAMS_PER_CORE * card.cores
    num_splits = min(_MAX_KV_SPLITS, triton.cdiv(wanted_programs, busy_programs))

    # Each query gets an output and a log-sum-exp of its scores from each split. A single split
    # writes straight to `out`, and leaves these unused.
    num_queries = len(runs) * tokens_per_run * heads.num_heads if num_splits > 1 else 1
    split_outputs = queries.new_empty(num_queries, num_splits, heads.head_dim, dtype=torch.float32)
    split_lse = queries.new_empty(num_queries, num_splits, dtype=torch.float32)
    _attend[len(runs) * tiles_per_run, heads.num_kv_heads * num_slices, num_splits](
        queries,
        cache[0],
        cache[-1],
        runs,
        page_tables,
        last_keys,
        attention.alibi_slopes,
        attention.sinks.values if attention.sinks else None,
        out,
        split_outputs,
        split_lse,
        float(attention.scale),
        slot_stride=cache.stride(1),
        head_stride=cache.stride(2),
        num_heads=heads.num_heads,
        group_size=heads.group_size,
        head_dim=heads.head_dim,
        softcap=float(attention.softcap),
        sliding_window=attention.sliding_window,
        tokens_per_run=tokens_per_run,
        query_block=query_block,
        tiles_per_run=tiles_per_run,
        key_block=key_block,
        dim_block=dim_block,
        score_block=score_block,
        num_slices=num_slices,
        num_stages=2,
        num_warps=num_warps,
        maxnreg=cards.MAX_REGISTERS,
    )
    if num_splits > 1:
        _merge[len(runs) * tokens_per_run, heads.num_heads](
            split_outputs,
            split_lse,
            runs,
            out,
            num_splits,
            num_heads=heads.num_heads,
            head_dim=heads.head_dim,
            tokens_per_run=tokens_per_run,
            split_block=_MAX_KV_SPLITS,
            dim_block=padded_dim,
        )


@triton.jit(do_not_specialize=["last_keys_ptr"])
def _attend(
    queries_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    last_keys_ptr: tl.tensor,
    alibi_slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    split_outputs_ptr: tl.tensor,
    split_lse_ptr: tl.tensor,
    scale: tl.tensor,
    slot_stride: tl.constexpr,
    head_stride: tl.constexpr,
    num_heads: tl.constexpr,
    group_size: tl.constexpr,
    head_dim: tl.constexpr,
    softcap: tl.constexpr,
    sliding_window: tl.constexpr,
    tokens_per_run: tl.constexpr,
    query_block: tl.constexpr,
    tiles_per_run: tl.constexpr,
    key_block: tl.constexpr,
    dim_block: tl.constexpr,
    score_block: tl.constexpr,
    num_slices: tl.constexpr,
) -> None:
    """Compute attention for one tile of queries, one slice of a KV head and one KV split."""
    run = tl.program_id(0) // tiles_per_run
    first_query = tl.program_id(0) % tiles_per_run * query_block
    kv_head = tl.program_id(1) // num_slices
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    run_ptr = runs_ptr + _RUN_COLUMNS * run
    num_tokens = tl.load(run_ptr + _NUM_TOKENS)
    if first_query >= num_tokens * group_size:
        return
    first_position = tl.load(run_ptr + _FIRST_POSITION)
    query = first_query + tl.arange(0, query_block)
    token = query // group_size
    head = kv_head * group_size + query % group_size
    query_mask = query < num_tokens * group_size
    query_in_launch = (run * tokens_per_run + token) * num_heads + head
    split_index = query_in_launch.to(tl.int64) * num_splits + split

    # The tile sees the keys in [key_start, key_end), and this program takes one split of them.
    # No other slot and no other entry of the page table is read: they may be another sequence's.
    key_start = first_position * 0  # This is a zero of the positions' type.
    end_token = tl.minimum(num_tokens, tl.cdiv(first_query + query_block, group_size))
    key_end = first_position + end_token
    row = (tl.load(run_ptr + _FIRST_ROW) + token).to(tl.int64)
    last_key = first_position + token
    if last_keys_ptr is not None:  # The tokens of an image may see each other both ways.
        last_key = tl.load(last_keys_ptr + row, mask=query_mask, other=0)
        key_end = tl.max(last_key) + 1
    if sliding_window > 0:
        key_start = tl.maximum(0, first_position + first_query // group_size + 1 - sliding_window)
    keys_per_split = tl.maximum(tl.cdiv(key_end - key_start, num_splits), _MIN_KEYS_PER_SPLIT)
    keys_per_split = tl.cdiv(keys_per_split, key_block) * key_block
    key_start += split * keys_per_split
    key_end = tl.minimum(key_end, key_start + keys_per_split)
    if key_start >= key_end:
        tl.store(split_lse_ptr + split_index, _MASKED_SCORE, mask=query_mask)
        return

    dim = tl.arange(0, score_block)[None, :]
    query_offsets = (row * num_heads + head)[:, None] * head_dim
    queries = _load_slice(queries_ptr + query_offsets, query_mask, dim, head_dim)
    output_slice = tl.program_id(1) % num_slices
    output_dim = output_slice * dim_block + tl.arange(0, dim_block)[None, :]
    page_table_ptr = page_tables_ptr + tl.load(run_ptr + _TABLE_OFFSET)
    if alibi_slopes_ptr is not None:
        alibi_slope = tl.load(alibi_slopes_ptr + head).to(tl.float32)[:, None]

    max_score = tl.full([query_block], _MASKED_SCORE, tl.float32)
    weight_sum = tl.zeros([query_block], tl.float32)
    if sinks_ptr is not None:
        # A sink counts as one more key of the first split, whose value is zero.
        sinks = tl.load(sinks_ptr + head).to(tl.float32)
        max_score = tl.where(split == 0, sinks, max_score)
        weight_sum = tl.where(split == 0, 1.0, weight_sum)
    output = tl.zeros([query_block, dim_block], tl.float32)
    for block_start in range(key_start, key_end, key_block):
        key_position = block_start + tl.arange(0, key_block)
        page_ptr = page_table_ptr + key_position // _PAGE_SIZE
        page = tl.load(page_ptr, mask=key_position < key_end, other=0).to(tl.int64)
        slot = page * _PAGE_SIZE + key_position % _PAGE_SIZE
        cache_offsets = slot * slot_stride + kv_head * head_stride
        key_mask = key_position < key_end
        keys_ptr = key_cache_ptr + cache_offsets
        keys = _load_cached(keys_ptr, key_mask, 0, score_block, head_dim).to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        for later_slice in range(1, (head_dim + score_block - 1) // score_block):
            later_dim = later_slice * score_block + dim
            more_queries = _load_slice(queries_ptr + query_offsets, query_mask, later_dim, head_dim)
            more_keys = _load_cached(keys_ptr, key_mask, later_slice, score_block, head_dim)
            more_keys = more_keys.to(queries.dtype)
            scores += tl.dot(more_queries, tl.trans(more_keys), input_precision="ieee")
        scores *= scale
        if softcap > 0:
            # This is softcap * tanh(scores / softcap).
            scores = softcap * (2 * tl.sigmoid(2 / softcap * scores) - 1)
        distance = (first_position + token)[:, None] - key_position[None, :]
        if alibi_slopes_ptr is not None:
            scores -= alibi_slope * distance
        visible = (key_position[None, :] <= last_key[:, None]) & key_mask[None, :]
        if sliding_window > 0:
            visible = visible & (distance < sliding_window)
        scores = tl.where(visible, scores, _MASKED_SCORE)

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.where(visible, tl.exp(scores - new_max_score[:, None]), 0.0)
        rescale = tl.exp(max_score - new_max_score)
        values_ptr = value_cache_ptr + cache_offsets
        values = _load_cached(values_ptr, key_mask, output_slice, dim_block, head_dim)
        values = values.to(queries.dtype)
        block_output = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        max_score = new_max_score
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + block_output

    # A query that sees no key of this split has a sum of zero.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    output /= weight_sum[:, None]
    output_mask = query_mask[:, None] & (output_dim < head_dim)
    if num_splits == 1:
        tile_ptr = out_ptr + query_offsets + output_dim
        tl.store(tile_ptr, output.to(out_ptr.dtype.element_ty), mask=output_mask)
    else:
        split_tile_ptr = split_outputs_ptr + split_index[:, None] * head_dim + output_dim
        tl.store(split_tile_ptr, output, mask=output_mask)
        tl.store(split_lse_ptr + split_index, max_score + tl.log(weight_sum), mask=query_mask)


@triton.jit
def _load_slice(
    heads_ptr: tl.tensor, row_mask: tl.tensor, dim: tl.tensor, head_dim: tl.constexpr
) -> tl.tensor:
    """Load some dimensions of a head for each row of a tile, with zeros past the head's end."""
    return tl.load(heads_ptr + dim, mask=row_mask[:, None] & (dim < head_dim), other=0.0)


@triton.jit
def _load_cached(
    rows_ptr: tl.tensor,
    row_mask: tl.tensor,
    slice_index: tl.tensor,
    dim_block: tl.constexpr,
    head_dim: tl.constexpr,
) -> tl.tensor:
    """Load one slice of some rows of the KV cache. Those of an int8 cache come in float32."""
    dim = slice_index * dim_block + tl.arange(0, dim_block)[None, :]
    vectors = _load_slice(rows_ptr[:, None], row_mask, dim, head_dim)
    if rows_ptr.dtype.element_ty == tl.int8:
        group = slice_index * dim_block // _GROUP_SIZE
        scales_ptr = rows_ptr + (tl.cdiv(head_dim, _SCALE_BYTES) + group) * _SCALE_BYTES
        scales = tl.load(scales_ptr.to(tl.pointer_type(tl.float32)), mask=row_mask, other=0.0)
        vectors = vectors.to(tl.float32) * scales[:, None]
    return vectors


# Specializing on the number of splits could make a request wait for a compilation.
@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    split_outputs_ptr: tl.tensor,
    split_lse_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_splits: tl.tensor,
    num_heads: tl.constexpr,
    head_dim: tl.constexpr,
    tokens_per_run: tl.constexpr,
    split_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    """Merge the KV splits of one token and one head, each weighted by its part of the softmax."""
    run = tl.program_id(0) // tokens_per_run
    token = tl.program_id(0) % tokens_per_run
    head = tl.program_id(1)
    run_ptr = runs_ptr + _RUN_COLUMNS * run
    if token >= tl.load(run_ptr + _NUM_TOKENS):
        return
    split = tl.arange(0, split_block)
    dim = tl.arange(0, dim_block)
    split_index = (tl.program_id(0).to(tl.int64) * num_heads + head) * num_splits + split
    lse = tl.load(split_lse_ptr + split_index, mask=split < num_splits, other=_MASKED_SCORE)
    weights = tl.exp(lse - tl.max(lse, 0))
    # A split that had no keys wrote no output.
    written = (lse != _MASKED_SCORE)[:, None] & (dim < head_dim)[None, :]
    outputs_ptr = split_outputs_ptr + split_index[:, None] * head_dim + dim[None, :]
    split_outputs = tl.load(outputs_ptr, mask=written, other=0.0)
    output = tl.sum(split_outputs * weights[:, None], 0) / tl.sum(weights, 0)
    row = (tl.load(run_ptr + _FIRST_ROW) + token).to(tl.int64)
    head_ptr = out_ptr + (row * num_heads + head) * head_dim
    tl.store(head_ptr + dim, output.to(out_ptr.dtype.element_ty), mask=dim < head_dim)
