"""This manager adds recurrent state to the paged KV cache, for hybrid and state-space models.

Each running sequence has a state slot, which a forward updates in place. A state cannot be rewound,
so a cached prefix is of use only up to a position at which a copy of the state was kept. Such a
snapshot takes a slot too, and the least recently used one is evicted first.

A snapshot is kept wherever a later prompt is likely to branch off:

- It is kept where a sequence ends or is preempted, which serves the next turn of a chat.
- It is kept just before a prompt's end, for a chat template that rewrites the last reply.
- It is kept at the end of the system prompt, and at a few even intervals in a long prompt.
- It is kept where the prompt leaves a cached prefix, or the prompt of a waiting sequence.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from worker.kv_cache.page_hashes import prefix_hash, share_prefix
from worker.kv_cache.page_pool import PAGE_SIZE, PagePool
from worker.kv_cache.paged import CacheHit, PagedCacheManager
from worker.kv_cache.spec import KVCacheLayout
from worker.rope_regime import RopeRegimes
from worker.sequence import Sequence

_MIN_SAVED_TOKENS = 32  # Computing fewer tokens again costs less than a snapshot does.
_GENERATION_PROMPT_TOKENS = 8  # A template may end a prompt with up to so many tokens of its own.
_MIN_INTERVAL = 1024
_MAX_INTERVALS = 4


class _Snapshot(NamedTuple):
    """This is all that a sequence needs to continue after its first `length` tokens."""

    length: int
    slot: int | None  # There is none at the length 0.
    full_pages: list[int]
    partial_page: int | None = None


class HybridCacheManager(PagedCacheManager):
    """This manager assigns pages and state slots, and takes and restores snapshots.

    The layout must have one KV cache group. There must be more slots than running sequences, so a
    sequence never waits for one.
    """

    def __init__(
        self,
        num_pages: int,
        num_state_slots: int,
        layout: KVCacheLayout,
        rope: RopeRegimes,
        copy_page: Callable[[int, int], None],
        copy_state: Callable[[int, int], None],
    ) -> None:
        super().__init__(num_pages, layout, rope, copy_page)
        self.state_slots = PagePool(num_state_slots)
        self._copy_state = copy_state
        # Only these lengths are looked up. An entry outlives its snapshot's eviction harmlessly.
        self._snapshot_length_by_slot: dict[int, int] = {}

    def admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        self._update_rope_regime(sequence)
        if not self._restore(sequence, self._find_snapshot(sequence, self._cached_pages(sequence))):
            return False
        prompt_length = sequence.info.prompt_length or len(sequence.tokens)
        interval = max(_MIN_INTERVAL, prompt_length // _MAX_INTERVALS)
        for position in range(interval, prompt_length - interval // 2, interval):
            self._request_snapshot(sequence, position)
        self._request_snapshot(sequence, sequence.system_prompt_length)
        self._request_snapshot(sequence, prompt_length - _GENERATION_PROMPT_TOKENS)
        return True

    def reuse_prefix(self, sequence: Sequence) -> None:
        cached_pages = self._cached_pages(sequence)
        snapshot = self._find_snapshot(sequence, cached_pages)
        if snapshot.length > sequence.num_computed:
            self._restore(sequence, snapshot)
        # An earlier sequence got as far as this, so another is likely to branch off here too.
        branch_point = len(cached_pages) * PAGE_SIZE
        if branch_point >= sequence.num_computed + _MIN_SAVED_TOKENS:
            self._request_snapshot(sequence, branch_point)

    def find_leader(self, sequence: Sequence, prefilling: list[Sequence]) -> Sequence | None:
        for other in prefilling:
            length = _shared_pages(sequence, other) * PAGE_SIZE
            saves_enough = length >= sequence.num_computed + _MIN_SAVED_TOKENS
            if saves_enough and length > other.num_computed:
                self._request_snapshot(other, length)
                return other
        return None

    def max_chunk_size(self, sequence: Sequence) -> int:
        start = sequence.num_computed
        stops = [position for position in sequence.snapshot_positions if position > start]
        return min(stops, default=len(sequence.tokens)) - start

    def record(self, sequence: Sequence, num_computed: int) -> None:
        super().record(sequence, num_computed)
        if num_computed not in sequence.snapshot_positions:
            return
        if self.state_slots.find(prefix_hash(sequence, num_computed)) is None:
            assert sequence.state_slot is not None
            slot = self.state_slots.allocate()
            self._copy_state(sequence.state_slot, slot)
            self._publish_snapshot(sequence, slot)
            self.state_slots.release(slot)

    def free(self, sequence: Sequence, has_run: bool) -> None:
        assert sequence.state_slot is not None
        if has_run and sequence.num_computed >= _MIN_SAVED_TOKENS:
            self._publish_snapshot(sequence, sequence.state_slot)  # The slot needs no copy.
        self.state_slots.release(sequence.state_slot)
        sequence.state_slot = None
        sequence.snapshot_positions.clear()
        super().free(sequence, has_run)

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        [pages] = self._find_longest_hit(sequence).pages_by_group
        return pages

    def _find_snapshot(self, sequence: Sequence, cached_pages: list[int]) -> _Snapshot:
        """Return the longest prefix of which both the state and the pages are cached."""
        for length in sorted(set(self._snapshot_length_by_slot.values()), reverse=True):
            num_full_pages, remainder = divmod(length, PAGE_SIZE)
            if length > sequence.max_cache_hit or num_full_pages > len(cached_pages):
                continue
            key = prefix_hash(sequence, length)
            slot = self.state_slots.find(key)
            if slot is None:
                continue
            full_pages = cached_pages[:num_full_pages]
            if remainder == 0:
                return _Snapshot(length, slot, full_pages)
            last_pages = cached_pages[num_full_pages:] or self._find_in_all_groups(key)
            if last_pages:
                return _Snapshot(length, slot, full_pages, last_pages[0])
        return _Snapshot(0, None, [])

    def _restore(self, sequence: Sequence, snapshot: _Snapshot) -> bool:
        """Make a sequence continue from a snapshot, or return False if its pages do not fit."""
        num_full_pages = len(snapshot.full_pages)
        if not self._start_from(sequence, CacheHit(num_full_pages, [snapshot.full_pages])):
            return False
        if snapshot.partial_page is not None:
            # Allocating may have evicted this page, but nothing has overwritten it yet.
            [table] = sequence.page_tables
            self._copy_page(snapshot.partial_page, table[num_full_pages])
            self._advance(sequence, snapshot.length)

        if snapshot.slot is not None:
            self.state_slots.share(snapshot.slot)  # Then allocating cannot evict it.
        if sequence.state_slot is None:
            sequence.state_slot = self.state_slots.allocate()
        if snapshot.slot is not None:
            self._copy_state(snapshot.slot, sequence.state_slot)
            self.state_slots.release(snapshot.slot)
        return True

    def _request_snapshot(self, sequence: Sequence, position: int) -> None:
        """Have a snapshot taken at the last page boundary up to this position."""
        boundary = position // PAGE_SIZE * PAGE_SIZE
        if boundary >= _MIN_SAVED_TOKENS:
            sequence.snapshot_positions.add(boundary)

    def _publish_snapshot(self, sequence: Sequence, slot: int) -> None:
        self.state_slots.publish(slot, prefix_hash(sequence, sequence.num_computed))
        self._snapshot_length_by_slot[slot] = sequence.num_computed


def _shared_pages(sequence: Sequence, other: Sequence) -> int:
    """Return how many full pages a sequence could take from the other's prompt."""
    page_counts = range(1, sequence.max_cache_hit // PAGE_SIZE + 1)

    def differs(num_pages: int) -> bool:
        return not share_prefix(sequence, other, num_pages * PAGE_SIZE)

    return bisect_left(page_counts, True, key=differs)
