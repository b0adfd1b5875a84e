"""Attention in plain torch: the keys are gathered from their pages first."""

from collections import defaultdict

import numpy as np
from torch import Tensor

from worker.engine.batch import Chunk
from worker.kernels.transfer import Array, upload
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.model import reference
from worker.model.spec import Attention
from worker.runners.backends.torch.device_batch import DeviceBatch

_SHORTEST = 64
_MOST_KEYS = 8192  # that a group of several sequences gathers


class GatheredAttention:
    """For one step on one device. Chunks of a size share a call if their lengths are alike."""

    def __init__(self, inputs: DeviceBatch) -> None:
        alike: dict[tuple[int, int], list[tuple[int, Chunk]]] = defaultdict(list)
        row = 0
        for chunk in inputs.chunks:
            longest = 1 << (max(chunk.end, _SHORTEST) - 1).bit_length()
            alike[chunk.size, longest].append((row, chunk))
            row += chunk.size
        arrays: list[Array] = []
        for (size, longest), members in alike.items():
            count = max(1, _MOST_KEYS // longest) if size == 1 else 1
            for first in range(0, len(members), count):
                arrays += _rows_and_slots(members[first : first + count])
        sent = upload(arrays, inputs.tokens.device)
        self._groups = list(zip(sent[::2], sent[1::2], strict=True))
        self._positions = inputs.positions
        self._masks: dict[object, list[Tensor]] = {}

    def __call__(self, a: Attention, q: Tensor, cache: Tensor) -> Tensor:
        if (kind := (a.heads, a.sliding_window, id(a.alibi_slopes))) not in self._masks:
            self._masks[kind] = [
                reference.attention_mask(a, self._positions[rows], slots.shape[1], q.dtype)
                for rows, slots in self._groups
            ]
        mixed = q.new_empty(len(q), a.heads.num_heads * a.heads.head_dim)
        for (rows, slots), mask in zip(self._groups, self._masks[kind], strict=True):
            some = reference.attend_to(a, q[rows.flatten()], cache[0, slots], cache[1, slots], mask)
            mixed.index_copy_(0, rows.flatten(), some)
        return mixed


def _rows_and_slots(members: list[tuple[int, Chunk]]) -> list[Array]:
    rows = np.array([range(row, row + chunk.size) for row, chunk in members], np.int64)
    slots = np.empty((len(members), max(chunk.end for _, chunk in members)), np.int64)
    for own, (_, chunk) in zip(slots, members, strict=True):
        pages = np.array(chunk.sequence.pages[: pages_for(chunk.end)])
        own[: chunk.end] = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).flat[: chunk.end]
        own[chunk.end :] = own[0]  # never a stale slot: a NaN there would get through the mask
    return [rows, slots]
