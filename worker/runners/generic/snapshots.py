"""Caches of past sequences, kept for later ones that start the same way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from worker.engine.sequence import Sequence
from worker.model.cache_tree import CacheParts
from worker.sampling.params import Ids

SHORTEST = 8  # tokens; fewer are quicker to compute than to copy
_MOST = 256  # entries, since each request looks at all of them


def common_length(first: Ids, second: Ids) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


@dataclass(eq=False)
class Snapshot:
    tokens: Ids
    salt: bytes
    parts: CacheParts
    cuttable: bool  # serves any shorter start too

    def shared_with(self, tokens: Ids, salt: bytes) -> int:
        """How many of these tokens it can stand for."""
        shared = common_length(self.tokens, tokens) if salt == self.salt else 0
        return shared if self.cuttable or shared == len(self.tokens) else 0


class SnapshotCache:
    def __init__(self) -> None:
        self._sizes: dict[Snapshot, int] = {}  # least recently used first

    def find(
        self, sequence: Sequence, limit: int, also: Iterable[Snapshot] = ()
    ) -> tuple[Snapshot | None, int]:
        """Return the prefix that serves most of the first `limit` tokens, and how many."""
        tokens = np.array(sequence.tokens[:limit], np.intp)
        candidates = dict.fromkeys([*self._sizes, *also])
        shares = {prefix: prefix.shared_with(tokens, sequence.salt) for prefix in candidates}
        best = max(shares, key=shares.__getitem__, default=None)
        if best is None or shares[best] < SHORTEST:
            return None, 0
        if best in self._sizes:
            self._sizes[best] = self._sizes.pop(best)
        return best, shares[best]

    def add(self, new: Snapshot) -> None:
        self._sizes = {
            old: size
            for old, size in list(self._sizes.items())[1 - _MOST :]
            if new.shared_with(old.tokens, old.salt) < len(old.tokens)
        }
        self._sizes[new] = new.parts.nbytes

    def shrink_to(self, size: int) -> None:
        while self._sizes and sum(self._sizes.values()) > size:
            del self._sizes[next(iter(self._sizes))]
