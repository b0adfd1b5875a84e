"""The scheduler asks a KV cache manager what fits, and what has been computed already.

`paged.py` and `hybrid.py` implement this for the fused runner, and `padded.py` for the generic
runner.
"""

from abc import ABC, abstractmethod

from worker.rope_regime import RopeRegimes
from worker.sequence import Sequence


class KVCacheManager(ABC):
    """A manager keeps the books of the KV cache. It never touches a tensor."""

    def __init__(self, num_pages: int, rope: RopeRegimes) -> None:
        self.num_pages = num_pages
        self._rope = rope

    @property
    @abstractmethod
    def usage(self) -> float:
        """Return the share of the cache that running sequences hold. Any thread may read it."""

    @abstractmethod
    def admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Reserve room for a waiting sequence's whole prompt, or return False if there is none."""

    @abstractmethod
    def can_allocate(self, running: list[Sequence]) -> bool:
        """Return True if all the running sequences can get room for their next step."""

    @abstractmethod
    def allocate(self, sequence: Sequence) -> None:
        """Give a running sequence room for its next step, after `can_allocate` has agreed."""

    @abstractmethod
    def would_fit(self, sequences: list[Sequence]) -> bool:
        """Return True if these sequences would fit in an otherwise empty cache."""

    @abstractmethod
    def reuse_prefix(self, sequence: Sequence) -> None:
        """Advance a sequence that has not run yet past the longest prefix that is cached."""

    @abstractmethod
    def find_leader(self, sequence: Sequence, prefilling: list[Sequence]) -> Sequence | None:
        """Return a sequence that is about to compute what this one needs next, if there is one.

        Waiting for it is cheaper than computing the same tokens twice.
        """

    @abstractmethod
    def free(self, sequence: Sequence, has_run: bool) -> None:
        """Take back what a finished or preempted sequence holds."""

    def record(self, sequence: Sequence, num_computed: int) -> None:
        """Note that the cache now holds this many of a sequence's tokens."""
        sequence.num_computed = num_computed

    def allocate_draft(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Find room for draft tokens after a sequence's last token, and return how many fit."""
        return 0

    def free_draft(self, sequence: Sequence) -> None:  # noqa: B027
        """Take back the room that only rejected draft tokens used."""

    def is_stale(self, sequence: Sequence) -> bool:
        """Return True if a running sequence has to be recomputed from its start."""
        return False

    def allows_chunked_prefill(self, sequence: Sequence) -> bool:
        """Return True if this sequence's prompt may be split over several steps."""
        return True

    def max_chunk_size(self, sequence: Sequence) -> int:
        """Return the most tokens that this sequence's next prefill chunk may have."""
        return sequence.num_uncomputed

    def _rope_regime(self, sequence: Sequence) -> int:
        return self._rope.regime_of(len(sequence.tokens), sequence.info.prompt_length)

    def _update_rope_regime(self, sequence: Sequence) -> None:
        """Set the regime of a sequence that is about to be admitted. Its hashes depend on it."""
        regime = self._rope_regime(sequence)
        if regime != sequence.rope_regime:
            sequence.rope_regime = regime
            sequence.page_hashes = []
