"""This is paged attention in plain torch, which gathers the keys and values from their pages."""

from collections import defaultdict

import numpy as np
from torch import Tensor

from worker.engine.batch import Int64Array
from worker.kernels.transfer import Array, upload
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model import reference
from worker.model.reference.kv_cache import from_rows
from worker.model.spec import Attention
from worker.runners.backends.torch.device_batch import AttentionMetadata

_SMALLEST_BUCKET = 64
_MAX_GATHERED_KEYS = 8192  # A call that serves several sequences gathers at most this many keys.


class GatheredAttention:
    """This attention gathers each sequence's keys and values, and calls torch's SDPA.

    One is made for each step, device and KV cache group, and serves all of their layers.
    """

    def __init__(self, metadata: AttentionMetadata) -> None:
        arrays: list[Array] = []
        for chunk_indices in _plan_calls(metadata):
            arrays.append(_query_rows(metadata, chunk_indices))
            arrays.append(_key_slots(metadata, chunk_indices))
        tensors = upload(arrays, metadata.positions.device)
        self._calls = list(zip(tensors[::2], tensors[1::2], strict=True))
        self._metadata = metadata
        self._masks_by_kind: dict[object, list[Tensor]] = {}

    def __call__(self, attention: Attention, queries: Tensor, cache: Tensor) -> Tensor:
        heads = attention.heads
        output = queries.new_empty(len(queries), heads.num_heads * heads.head_dim)
        for (rows, slots), mask in zip(self._calls, self._masks(attention, queries), strict=True):
            flat_rows = rows.flatten()
            keys = from_rows(cache[0, slots], heads.head_dim, queries.dtype)
            # Latent attention has only keys, which are also its values.
            values = from_rows(cache[-1, slots], heads.head_dim, queries.dtype)
            result = reference.scaled_dot_product(attention, queries[flat_rows], keys, values, mask)
            output.index_copy_(0, flat_rows, result)
        return output

    def _masks(self, attention: Attention, queries: Tensor) -> list[Tensor]:
        """Return each call's mask. Layers with the same heads, window and slopes share them."""
        kind = (attention.heads, attention.sliding_window, id(attention.alibi_slopes))
        if kind not in self._masks_by_kind:
            all_last_keys = self._metadata.last_keys_for(attention)
            masks = []
            for rows, slots in self._calls:
                positions = self._metadata.positions[rows]
                last_keys = None if all_last_keys is None else all_last_keys[rows]
                num_keys = slots.shape[1]
                masks.append(
                    reference.attention_mask(
                        attention, positions, num_keys, queries.dtype, last_keys
                    )
                )
            self._masks_by_kind[kind] = masks
        return self._masks_by_kind[kind]


def _plan_calls(metadata: AttentionMetadata) -> list[list[int]]:
    """Return the chunks of each call. Decodes of similar length share one, and are padded."""
    buckets: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, chunk in enumerate(metadata.batch.chunks):
        next_power_of_two = 1 << (max(chunk.end, _SMALLEST_BUCKET) - 1).bit_length()
        buckets[chunk.size, next_power_of_two].append(index)
    calls = []
    for (size, max_length), indices in buckets.items():
        per_call = max(1, _MAX_GATHERED_KEYS // max_length) if size == 1 else 1
        for first in range(0, len(indices), per_call):
            calls.append(indices[first : first + per_call])
    return calls


def _query_rows(metadata: AttentionMetadata, chunk_indices: list[int]) -> Int64Array:
    first_rows = metadata.batch.first_rows
    rows = [range(first_rows[index], first_rows[index + 1]) for index in chunk_indices]
    return np.array(rows, np.int64)


def _key_slots(metadata: AttentionMetadata, chunk_indices: list[int]) -> Int64Array:
    """Return the cache slot of each position, with a row for each chunk.

    Padding, and positions whose pages have been released, get the slot of the first live position.
    They are masked, but a stale slot might hold a NaN, which would get through the mask.
    """
    chunks = [metadata.batch.chunks[index] for index in chunk_indices]
    slots = np.empty((len(chunks), max(chunk.end for chunk in chunks)), np.int64)
    for row, chunk in zip(slots, chunks, strict=True):
        first = metadata.group.first_page(chunk.start) * PAGE_SIZE
        positions = np.arange(first, chunk.end)
        pages = np.array(chunk.page_tables[metadata.group_index], np.int64)[positions // PAGE_SIZE]
        live_slots = pages * PAGE_SIZE + positions % PAGE_SIZE
        row[:] = live_slots[0]
        row[first : chunk.end] = live_slots
    return slots
