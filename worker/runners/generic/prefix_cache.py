"""This is the generic runner's prefix caching: when to take snapshots, and which one to restore."""

import numpy as np

from worker.errors import is_out_of_memory
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.runners.capacity import Capacity
from worker.runners.generic.capabilities import Capabilities
from worker.runners.generic.live_caches import LiveCaches
from worker.runners.generic.snapshots import (
    MIN_SNAPSHOT_TOKENS,
    Snapshot,
    SnapshotCache,
    SnapshotHit,
    common_prefix_length,
)
from worker.sequence import SequenceInfo

# A cache that cannot be truncated is also copied this many tokens before the prompt's end. A chat
# template may write the start of a reply in one way, and the same turn of the history in another.
SNAPSHOT_MARGIN = 8
# A running sequence's cache is copied only if it shares this many tokens more than any snapshot.
_MIN_GAIN_FROM_RUNNING = 32
_DECODE_COST = 8  # A token that is fed alone costs as much as this many tokens of a prefill.


class PrefixCache:
    """This is the generic runner's prefix cache, which keeps snapshots of the model's own cache.

    Snapshots take whatever memory the running sequences leave.
    """

    def __init__(self, live: LiveCaches, capabilities: Capabilities, capacity: Capacity) -> None:
        self.snapshots = SnapshotCache()
        self._live = live
        self._capabilities = capabilities
        self._capacity = capacity
        # The scheduler sizes a sequence's first chunk by its hit, so that snapshot must outlive
        # eviction. It takes the memory that is reserved for the sequence, which has no cache yet.
        self._pinned: dict[SequenceInfo, Snapshot] = {}

    def lookup(self, sequence: SequenceInfo, limit: int) -> int:
        """Return the length of the best hit within `limit` tokens, and pin its snapshot."""
        if self._is_long(len(sequence.tokens)):
            return 0
        hit = self._find(sequence, limit)
        min_length = (hit.length if hit else 0) + _MIN_GAIN_FROM_RUNNING
        if snapshot := self._snapshot_of_running(sequence, limit, min_length):
            self._pinned[sequence] = snapshot
            hit = self._find(sequence, limit)
        if hit is None or not self._is_worth_using(hit, len(sequence.tokens)):
            self.unpin(sequence)
            return 0
        self._pinned[sequence] = hit.snapshot
        return hit.length

    def take(self, sequence: SequenceInfo, limit: int) -> SnapshotHit | None:
        """Return the hit that a sequence is about to start from, and unpin it."""
        if self._is_long(len(sequence.tokens)):
            limit = 0
        hit = self._find(sequence, limit)
        self.unpin(sequence)
        return hit

    def unpin(self, sequence: SequenceInfo) -> None:
        self._pinned.pop(sequence, None)

    def early_snapshot_position(self, sequence: SequenceInfo) -> int | None:
        """Return where a prefill must pause to be saved, if its cache cannot be truncated."""
        if not self._capabilities.needs_early_snapshot or self._is_long(len(sequence.tokens)):
            return None
        position = (sequence.prompt_length or 0) - SNAPSHOT_MARGIN
        return position if position >= MIN_SNAPSHOT_TOKENS else None

    def save(self, sequence: SequenceInfo) -> None:
        """Take a snapshot of a sequence's cache, if it is new and the budget has room."""
        length = self._live.length(sequence)
        if not self._capabilities.reuses_prefixes:
            return
        if length < MIN_SNAPSHOT_TOKENS or self._is_long(length):
            return
        hit = self.snapshots.find(sequence, length)
        if hit is not None and hit.length == length:
            return
        room = self._room_beside([]) - self._capacity.footprint.cache_bytes(1, length)
        if room < 0:
            return
        self.snapshots.shrink_to(room)
        if snapshot := self._snapshot_of(sequence):
            self.snapshots.add(snapshot)

    def make_room_for(self, sequences: list[SequenceInfo]) -> None:
        """Evict snapshots until these sequences fit beside the other running ones."""
        self.snapshots.shrink_to(self._room_beside(sequences))

    def _room_beside(self, incoming: list[SequenceInfo]) -> int:
        """Return the bytes left for snapshots. Live rows are padded, and linger after leaving."""
        batches = self._live.batches
        num_rows = sum(len(batch.rows) for batch in set(batches.values()))
        num_rows += len(set(incoming) - batches.keys())
        longest = max(len(sequence.tokens) for sequence in (*batches, *incoming))
        live_bytes = self._capacity.footprint.cache_bytes(num_rows, pages_for(longest) * PAGE_SIZE)
        return self._capacity.cache_bytes - live_bytes

    def _is_long(self, length: int) -> bool:
        return self._capabilities.rope.is_long(length)

    def _find(self, sequence: SequenceInfo, limit: int) -> SnapshotHit | None:
        return self.snapshots.find(sequence, limit, self._pinned.values())

    def _is_worth_using(self, hit: SnapshotHit, length: int) -> bool:
        """Without chunked prefill, the tokens after a hit have to be fed one at a time."""
        return self._capabilities.chunked_prefill or (length - hit.length) * _DECODE_COST < length

    def _snapshot_of_running(
        self, sequence: SequenceInfo, limit: int, min_length: int
    ) -> Snapshot | None:
        """Copy the cache of the running sequence that shares the most, if that is `min_length`.

        When running sequences fill the memory, theirs are the only copies of a shared prompt.
        """
        capabilities = self._capabilities
        if not capabilities.reuses_prefixes or capabilities.needs_early_snapshot:
            return None
        if limit < min_length:
            return None
        tokens = np.array(sequence.tokens[:limit], np.intp)
        best = None
        best_length = min_length - 1
        for other in self._live.batches:
            length = self._live.length(other)
            if length < (other.prompt_length or 0) or self._is_long(length):
                continue
            if other.cache_salt != sequence.cache_salt:
                continue
            if other.tokens[:min_length] != sequence.tokens[:min_length]:
                continue
            shared = common_prefix_length(np.array(other.tokens[:length], np.intp), tokens)
            if shared > best_length:
                best = other
                best_length = shared
        return self._snapshot_of(best) if best else None

    def _snapshot_of(self, sequence: SequenceInfo) -> Snapshot | None:
        """Return a copy of a sequence's cache, unless it holds NaN or there is no memory."""
        try:
            cache = self._live.copy_of(sequence)
            has_nan = any(tensor.sum().isnan() for tensor in cache.tensors.values())
        except Exception as error:
            if is_out_of_memory(error):
                return None
            raise
        if has_nan:
            return None
        length = self._live.length(sequence)
        layout = self._capabilities.layout
        can_truncate = layout is not None and layout.can_truncate(cache, length)
        tokens = np.array(sequence.tokens[:length], np.intp)
        return Snapshot(tokens, sequence.cache_salt, cache, can_truncate)
