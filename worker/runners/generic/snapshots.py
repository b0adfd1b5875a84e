"""The generic runner's prefix cache holds snapshots: copies of earlier sequences' caches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worker.model.cache_tree import FlatCache
from worker.sampling.params import IdArray
from worker.sequence import SequenceInfo

MIN_SNAPSHOT_TOKENS = 8  # Fewer tokens are quicker to compute than to copy.
_MAX_SNAPSHOTS = 256  # Each request is compared with all of them.


def common_prefix_length(first: IdArray, second: IdArray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Snapshot:
    """A snapshot is a model's cache after these tokens."""

    tokens: IdArray
    cache_salt: bytes
    cache: FlatCache
    # An attention cache can be truncated to serve a shorter prefix. Recurrent state cannot.
    can_truncate: bool

    def hit_length(self, tokens: IdArray, cache_salt: bytes) -> int:
        """Return how many of these tokens the snapshot can supply."""
        if cache_salt != self.cache_salt:
            return 0
        length = common_prefix_length(self.tokens, tokens)
        if self.can_truncate or length == len(self.tokens):
            return length
        return 0


class SnapshotHit(NamedTuple):
    """The snapshot supplies the first `length` tokens of a sequence."""

    snapshot: Snapshot
    length: int


class SnapshotCache:
    """This store of snapshots evicts the least recently used one first."""

    def __init__(self) -> None:
        self._sizes: dict[Snapshot, int] = {}  # The least recently used is first.

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def find(
        self, sequence: SequenceInfo, limit: int, pinned: Iterable[Snapshot] = ()
    ) -> SnapshotHit | None:
        """Return the longest hit within the first `limit` tokens. `pinned` are searched too."""
        tokens = np.array(sequence.tokens[:limit], np.intp)
        best = None
        best_length = MIN_SNAPSHOT_TOKENS - 1
        for snapshot in [*self._sizes, *pinned]:
            length = snapshot.hit_length(tokens, sequence.cache_salt)
            if length > best_length:
                best = snapshot
                best_length = length
        if best is None:
            return None
        if best in self._sizes:
            self._sizes[best] = self._sizes.pop(best)
        return SnapshotHit(best, best_length)

    def add(self, snapshot: Snapshot) -> None:
        """Add a snapshot, and drop the older ones that it makes redundant."""
        while len(self._sizes) >= _MAX_SNAPSHOTS:
            self._evict()
        for older in list(self._sizes):
            if snapshot.hit_length(older.tokens, older.cache_salt) == len(older.tokens):
                del self._sizes[older]
        self._sizes[snapshot] = snapshot.cache.nbytes

    def shrink_to(self, nbytes: int) -> None:
        while self._sizes and self.nbytes > nbytes:
            self._evict()

    def _evict(self) -> None:
        del self._sizes[next(iter(self._sizes))]
