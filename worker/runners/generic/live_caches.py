"""This module holds the running sequences' caches, and merges and splits them into batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.loading.hardware import trim_heap
from worker.model.cache_tree import FlatCache, clone_leaf
from worker.runners.generic.cache_layout import CacheLayout, RowSource
from worker.runners.generic.module_state import ModuleState
from worker.runners.generic.snapshots import Snapshot
from worker.sequence import SequenceInfo


@dataclass(eq=False)
class PaddedBatch:
    """These sequences share one of the model's cache objects, and are padded on the left."""

    rows: list[SequenceInfo | None]  # A row is None once its sequence has left.
    lengths: list[int]
    input_ids: Tensor
    cache: object
    capacity: int = 0  # The cache can grow to this many positions in place.
    module_state: ModuleState = field(default_factory=ModuleState)


class LiveCaches:
    """This class holds the caches of the running sequences, merged into padded batches.

    Without a `layout`, caches cannot be merged, so each sequence stays in a batch of its own.
    """

    def __init__(self, layout: CacheLayout | None, grows_in_place: bool) -> None:
        self.batches: dict[SequenceInfo, PaddedBatch] = {}
        self._layout = layout
        self._grows_in_place = grows_in_place

    def length(self, sequence: SequenceInfo) -> int:
        """Return how many of a sequence's tokens its cache holds."""
        batch = self.batches.get(sequence)
        if batch is None:
            return 0
        return batch.lengths[batch.rows.index(sequence)]

    def is_shared(self, sequence: SequenceInfo) -> bool:
        return sequence in self.batches and len(self.batches[sequence].rows) > 1

    def drop(self, sequence: SequenceInfo) -> None:
        """Forget a sequence. Its row takes memory until its batch is next rebuilt."""
        if batch := self.batches.pop(sequence, None):
            batch.rows[batch.rows.index(sequence)] = None

    def gather(self, sequences: list[SequenceInfo], min_capacity: int) -> PaddedBatch:
        """Return a batch of exactly these sequences, with room for `min_capacity` positions."""
        old_batches = list(dict.fromkeys(self.batches[sequence] for sequence in sequences))
        first = old_batches[0]
        has_same_rows = len(old_batches) == 1 and len(first.rows) == len(sequences)
        if has_same_rows and (not self._grows_in_place or first.capacity >= min_capacity):
            return first

        wanted = set(sequences)
        width = max(self.length(sequence) for sequence in sequences)
        rows: list[SequenceInfo | None] = []
        lengths = []
        input_ids = []
        sources = []
        for old in old_batches:
            taken = [index for index, row in enumerate(old.rows) if row in wanted]
            sources.append(RowSource(FlatCache.flatten(old.cache), taken, len(old.rows)))
            for index in taken:
                rows.append(old.rows[index])
                lengths.append(old.lengths[index])
                padding = width - old.input_ids.shape[1]  # It is negative where padding is cut.
                input_ids.append(functional.pad(old.input_ids[index], (padding, 0)))
                old.rows[index] = None
            if not any(old.rows):
                old.cache = None  # The copy can then free each old tensor as it goes.

        batch = PaddedBatch(rows, lengths, torch.stack(input_ids), cache=None)
        if has_same_rows:  # Rows that part must not go on sharing their modules' state.
            batch.module_state = first.module_state
        self.batches.update(dict.fromkeys(sequences, batch))
        self._build_cache(batch, sources, min_capacity)
        return batch

    def restore(self, sequence: SequenceInfo, snapshot: Snapshot, input_ids: Tensor) -> None:
        """Give a sequence a copy of a snapshot, truncated to the length of `input_ids`."""
        length = input_ids.shape[1]
        batch = PaddedBatch([sequence], [length], input_ids, cache=None)
        self.batches[sequence] = batch
        if self._layout is None:
            batch.cache = snapshot.cache.unflatten(clone_leaf)
            return
        if snapshot.can_truncate:
            parts = self._layout.truncate(snapshot.cache, length)
        else:  # Copying empties the dict that it reads, so it gets one of its own.
            parts = FlatCache(snapshot.cache.structure, dict(snapshot.cache.tensors))
        self._build_cache(batch, [RowSource(parts, [0], 1)], len(sequence.tokens))

    def copy_of(self, sequence: SequenceInfo) -> FlatCache:
        """Return a copy of one sequence's cache, without padding."""
        batch = self.batches[sequence]
        parts = FlatCache.flatten(batch.cache)
        if self._layout is None:
            return FlatCache.flatten(parts.unflatten(clone_leaf))
        source = RowSource(parts, [batch.rows.index(sequence)], len(batch.rows))
        return FlatCache.flatten(self._layout.combine([source], self.length(sequence), None))

    def _build_cache(self, batch: PaddedBatch, sources: list[RowSource], min_capacity: int) -> None:
        assert self._layout is not None
        batch.capacity = pages_for(min_capacity) * PAGE_SIZE
        width = max(batch.lengths)
        spare_positions = batch.capacity - width if self._grows_in_place else None
        trim_heap()  # Freed memory goes back to the system before a larger cache is allocated.
        batch.cache = self._layout.combine(sources, width, spare_positions)
