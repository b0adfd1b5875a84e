"""This manager runs the paged KV cache of the fused runner, with automatic prefix caching.

Sequences share full pages. A partly filled page is copied instead, since each sequence continues it
differently. Such a page is published only where a prompt or a sequence ended, and is found only by
all of its tokens. Otherwise `cached_tokens` would let one client spell out another's prompt, a
token at a time.

A sliding-window group releases each page that falls out of its window. The page stays in the prefix
cache until its memory is needed.
"""

from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from worker.kv_cache.manager import KVCacheManager
from worker.kv_cache.page_hashes import full_page_hash, prefix_hash, share_prefix
from worker.kv_cache.page_pool import PAGE_SIZE, PagePool, pages_for
from worker.kv_cache.spec import CacheGroup, KVCacheLayout
from worker.rope_regime import RopeRegimes
from worker.sequence import PageTable, Sequence

# A page table has this entry for a page that lies before the window. No kernel reads that page.
_OUT_OF_WINDOW = 0


class CacheHit(NamedTuple):
    """A hit covers the first `num_pages` pages of a sequence."""

    num_pages: int
    # Each group has a list of the pages that it needs to continue from there.
    pages_by_group: list[list[int]]


class PagedCacheManager(KVCacheManager):
    """This manager assigns pages to sequences, and finds cached prefixes.

    All KV cache groups take their pages from one pool. `copy_page` copies a page's tensors.
    """

    def __init__(
        self,
        num_pages: int,
        layout: KVCacheLayout,
        rope: RopeRegimes,
        copy_page: Callable[[int, int], None],
    ) -> None:
        super().__init__(num_pages, rope)
        self.pool = PagePool(num_pages)
        self._layout = layout
        self._groups = layout.groups
        self._copy_page = copy_page

    @property
    def usage(self) -> float:
        return self.pool.num_used / self.num_pages

    def admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        self._update_rope_regime(sequence)
        return self._start_from(sequence, self._find_longest_hit(sequence))

    def can_allocate(self, running: list[Sequence]) -> bool:
        num_missing = 0
        for sequence in running:
            for group, table in self._tables(sequence):
                needed = group.page_range(sequence.num_computed, len(sequence.tokens))
                num_missing += max(0, needed.stop - len(table))
        return num_missing <= self.pool.num_free

    def allocate(self, sequence: Sequence) -> None:
        for group, table in self._tables(sequence):
            needed = group.page_range(sequence.num_computed, len(sequence.tokens))
            self._extend(table, needed.stop)

    def would_fit(self, sequences: list[Sequence]) -> bool:
        total = sum(self._layout.peak_pages(len(sequence.tokens)) for sequence in sequences)
        return total <= self.num_pages

    def allocate_draft(self, sequence: Sequence, num_draft_tokens: int) -> int:
        length = len(sequence.tokens)
        # A decode's tables all reach its last token. Nothing is preempted to make them longer.
        table_length = min(len(table) for table in sequence.page_tables)
        max_length = (table_length + self.pool.num_free // len(self._groups)) * PAGE_SIZE
        boundary = self._rope.original_context
        if boundary is not None and length <= boundary:
            # A draft that crossed the boundary would change how the tokens before it are rotated.
            max_length = min(max_length, boundary)
        num_draft_tokens = min(num_draft_tokens, max_length - length)
        for table in sequence.page_tables:
            self._extend(table, pages_for(length + num_draft_tokens))
        return num_draft_tokens

    def free_draft(self, sequence: Sequence) -> None:
        num_pages = pages_for(len(sequence.tokens))
        for table in sequence.page_tables:
            while len(table) > num_pages:
                self.pool.release(table.pop())

    def is_stale(self, sequence: Sequence) -> bool:
        # When a sequence crosses LongRoPE's boundary, every cached key has the wrong rotation.
        return sequence.rope_regime != self._rope_regime(sequence)

    def record(self, sequence: Sequence, num_computed: int) -> None:
        self._advance(sequence, num_computed)
        if num_computed == sequence.info.prompt_length:
            self._publish_partial_page(sequence)

    def free(self, sequence: Sequence, has_run: bool) -> None:
        if has_run:
            self._publish_partial_page(sequence)
        for page in self.held_pages(sequence):
            self.pool.release(page)
        sequence.page_tables = []
        sequence.num_computed = 0
        sequence.num_published_pages = 0

    def reuse_prefix(self, sequence: Sequence) -> None:
        hit = self._find_longest_hit(sequence)
        if hit.num_pages > sequence.num_published_pages:
            self._start_from(sequence, hit)
        self._copy_partial_page(sequence)

    def find_leader(self, sequence: Sequence, prefilling: list[Sequence]) -> Sequence | None:
        next_page_end = (sequence.num_computed // PAGE_SIZE + 1) * PAGE_SIZE
        shared_length = min(len(sequence.tokens), next_page_end)
        if min(shared_length, sequence.max_cache_hit) <= sequence.num_computed:
            return None
        is_partial_page = shared_length % PAGE_SIZE != 0
        for other in prefilling:
            if is_partial_page and len(other.tokens) != shared_length:
                continue  # The other sequence will publish a partial page only at its own end.
            if share_prefix(sequence, other, shared_length):
                return other
        return None

    def held_pages(self, sequence: Sequence) -> list[int]:
        """Return the pages that a sequence holds, from its end to its start.

        Releasing them in this order evicts the end first. That is right, because under full
        attention a page is of no use once the page before it has been evicted.
        """
        indexed_pages: list[tuple[int, int]] = []
        for group, table in self._tables(sequence):
            first = group.first_page(sequence.num_computed)
            indexed_pages.extend(enumerate(table[first:], first))
        indexed_pages.sort(reverse=True)
        return [page for _, page in indexed_pages]

    def _tables(self, sequence: Sequence) -> Iterator[tuple[CacheGroup, PageTable]]:
        """Pair each group with the sequence's page table for it. A waiting sequence has none."""
        return zip(self._groups, sequence.page_tables, strict=False)

    def _extend(self, table: PageTable, num_pages: int) -> None:
        while len(table) < num_pages:
            table.append(self.pool.allocate())

    def _find_page(self, sequence: Sequence, group_index: int, page_index: int) -> int | None:
        return self.pool.find((group_index, full_page_hash(sequence, page_index)))

    def _find_longest_hit(self, sequence: Sequence) -> CacheHit:
        """Return the longest prefix, in whole pages, from which every group can continue."""
        num_pages = sequence.max_cache_hit // PAGE_SIZE
        while True:
            pages_by_group = []
            for group_index, group in enumerate(self._groups):
                first = group.first_page(num_pages * PAGE_SIZE)
                pages = self._find_run(sequence, group_index, range(first, num_pages))
                if first + len(pages) < num_pages:
                    # Shorten the hit to the missing page, and check every group again.
                    num_pages = first + len(pages)
                    break
                pages_by_group.append(pages)
            else:
                return CacheHit(num_pages, pages_by_group)

    def _find_run(self, sequence: Sequence, group_index: int, indices: range) -> list[int]:
        """Return the cached pages at these indices, up to the first one that is missing."""
        pages = []
        for index in indices:
            page = self._find_page(sequence, group_index, index)
            if page is None:
                break
            pages.append(page)
        return pages

    def _start_from(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Replace a sequence's page tables with a hit's pages and new ones, if there is room."""
        num_computed = hit.num_pages * PAGE_SIZE
        old_pages = self.held_pages(sequence)
        hit_pages = {page for pages in hit.pages_by_group for page in pages}

        num_needed = sum(self.pool.ref_count(page) == 0 for page in hit_pages)
        for group in self._groups:
            num_needed += group.page_range(num_computed, len(sequence.tokens)).stop - hit.num_pages
        num_freed = sum(self.pool.ref_count(page) == 1 for page in set(old_pages) - hit_pages)
        if num_needed > self.pool.num_free + num_freed:
            return False

        # The hit's pages are taken first, so that allocating cannot evict them.
        for page in hit_pages:
            self.pool.share(page)
        for page in old_pages:
            self.pool.release(page)
        sequence.page_tables = []
        for pages in hit.pages_by_group:
            skipped = [_OUT_OF_WINDOW] * (hit.num_pages - len(pages))
            sequence.page_tables.append(array("i", skipped + pages))
        sequence.num_computed = num_computed
        sequence.num_published_pages = hit.num_pages
        self.allocate(sequence)
        return True

    def _copy_partial_page(self, sequence: Sequence) -> None:
        """Fill the sequence's first unshared page from the longest cached page that matches it."""
        index = sequence.num_published_pages
        longest = min((index + 1) * PAGE_SIZE, len(sequence.tokens))
        for length in range(longest, sequence.num_computed, -1):
            usable_length = min(length, sequence.max_cache_hit)
            if usable_length <= sequence.num_computed:
                return
            sources = self._find_in_all_groups(prefix_hash(sequence, length))
            if sources is None:
                continue
            for source, table in zip(sources, sequence.page_tables, strict=True):
                self._copy_page(source, table[index])
            self._advance(sequence, usable_length)
            return

    def _advance(self, sequence: Sequence, num_computed: int) -> None:
        """Publish the pages that have been filled, and release those that have left a window."""
        previously_computed = sequence.num_computed
        sequence.num_computed = num_computed
        self._publish_full_pages(sequence)
        for group, table in self._tables(sequence):
            old_first = group.first_page(previously_computed)
            for index in range(old_first, group.first_page(num_computed)):
                self.pool.release(table[index])
                table[index] = _OUT_OF_WINDOW

    def _find_in_all_groups(self, page_hash: bytes) -> list[int] | None:
        pages = []
        for group_index in range(len(self._groups)):
            page = self.pool.find((group_index, page_hash))
            if page is None:
                return None
            pages.append(page)
        return pages

    def _publish_full_pages(self, sequence: Sequence) -> None:
        num_full_pages = sequence.num_computed // PAGE_SIZE
        for index in range(sequence.num_published_pages, num_full_pages):
            self._publish(sequence, index, full_page_hash(sequence, index))
        sequence.num_published_pages = num_full_pages

    def _publish_partial_page(self, sequence: Sequence) -> None:
        index, num_filled = divmod(sequence.num_computed, PAGE_SIZE)
        if num_filled:
            self._publish(sequence, index, prefix_hash(sequence, sequence.num_computed))

    def _publish(self, sequence: Sequence, index: int, page_hash: bytes) -> None:
        for group_index, table in enumerate(sequence.page_tables):
            self.pool.publish(table[index], (group_index, page_hash))
