"""This manager serves the generic runner, whose cache is the model's own, in padded rows."""

from collections.abc import Callable

from worker.kv_cache.manager import KVCacheManager
from worker.kv_cache.page_hashes import share_prefix
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.rope_regime import RopeRegimes
from worker.sequence import Sequence, SequenceInfo

# Given a sequence and a limit, this returns how many of its first tokens the runner has kept.
PrefixLookup = Callable[[SequenceInfo, int], int]

_SHORTEST_PROMPT_TO_WAIT = 2 * PAGE_SIZE


class PaddedCacheManager(KVCacheManager):
    """This manager keeps the books of the generic runner's padded cache.

    Every row counts as long as the longest one. A page is only a unit of memory here.

    The runner keeps its own prefix cache, which `lookup_prefix` consults. It is None for a model
    that cannot reuse prefixes.
    """

    def __init__(
        self, num_pages: int, rope: RopeRegimes, lookup_prefix: PrefixLookup | None
    ) -> None:
        super().__init__(num_pages, rope)
        self._lookup_prefix = lookup_prefix
        self._pages_by_sequence: dict[Sequence, int] = {}
        self._num_used = 0

    @property
    def usage(self) -> float:
        return self._num_used / self.num_pages

    def admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        self._update_rope_regime(sequence)
        if not self.would_fit([*running, sequence]):
            return False
        self.allocate(sequence)
        return True

    def can_allocate(self, running: list[Sequence]) -> bool:
        return self.would_fit(running)

    def allocate(self, sequence: Sequence) -> None:
        num_pages = pages_for(len(sequence.tokens))
        self._num_used += num_pages - self._pages_by_sequence.get(sequence, 0)
        self._pages_by_sequence[sequence] = num_pages

    def would_fit(self, sequences: list[Sequence]) -> bool:
        longest = max(len(sequence.tokens) for sequence in sequences)
        return pages_for(longest) * len(sequences) <= self.num_pages

    def reuse_prefix(self, sequence: Sequence) -> None:
        if self._lookup_prefix is not None:
            sequence.num_computed = self._lookup_prefix(sequence.info, sequence.max_cache_hit)

    def find_leader(self, sequence: Sequence, prefilling: list[Sequence]) -> Sequence | None:
        if self._lookup_prefix is None or len(sequence.tokens) < _SHORTEST_PROMPT_TO_WAIT:
            return None
        # The runner copies a cache only at the end of the leader's prompt. That long a wait pays
        # only if the two share more than half of this prompt.
        shared_length = len(sequence.tokens) // 2 + 1
        if min(shared_length, sequence.max_cache_hit) <= sequence.num_computed:
            return None
        for other in prefilling:
            if share_prefix(sequence, other, shared_length):
                return other
        return None

    def free(self, sequence: Sequence, has_run: bool) -> None:
        self._num_used -= self._pages_by_sequence.pop(sequence)
        sequence.num_computed = 0

    def allows_chunked_prefill(self, sequence: Sequence) -> bool:
        # The model's own code picks its RoPE frequencies from the length of each forward.
        return sequence.rope_regime == 0
