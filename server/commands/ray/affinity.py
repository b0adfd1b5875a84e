"""This module chooses a request's replica, preferring the one that has its prefix cached."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

ReplicaT = TypeVar("ReplicaT", bound=Hashable)

_MAX_REMEMBERED_REQUESTS = 50_000
# A conversation leaves its replica only if that has more than twice the requests of the least
# loaded replica, plus this many.
_LOAD_SLACK = 8


class PrefixAffinity(Generic[ReplicaT]):
    """This policy remembers which replica served each recent request.

    Its methods take `prefix_hashes`: the hash of a whole request, and then those of its ever
    shorter prefixes. One of the prefixes is usually the previous request of the same conversation.
    """

    def __init__(self) -> None:
        self._replica_by_hash: dict[str, ReplicaT] = {}  # The oldest request comes first.
        # Among equally loaded replicas, the one with the lowest number here is next in turn.
        self._round_robin_order: Counter[ReplicaT] = Counter()

    def choose(self, prefix_hashes: list[str], loads: Mapping[ReplicaT, int]) -> ReplicaT:
        """Return the replica for a request. `loads` has each live replica's number of requests."""
        order = Counter({replica: self._round_robin_order[replica] for replica in loads})
        self._round_robin_order = order  # This forgets the replicas that are gone.
        least_loaded = min(loads, key=lambda replica: (loads[replica], order[replica]))
        max_load = 2 * loads[least_loaded] + _LOAD_SLACK

        previous = self._replica_with_longest_prefix(prefix_hashes)
        if previous is not None and previous in loads and loads[previous] <= max_load:
            chosen = previous
        else:
            chosen = least_loaded
            if prefix_hashes:  # A request without any, such as a health check, uses up no turn.
                order[chosen] = max(order.values()) + 1
        self.remember(prefix_hashes, chosen)
        return chosen

    def remember(self, prefix_hashes: list[str], replica: ReplicaT) -> None:
        """Record which replica holds this request's prefix, for its conversation's next turn."""
        if not prefix_hashes:
            return
        request_hash = prefix_hashes[0]
        self._replica_by_hash.pop(request_hash, None)  # Inserting it again makes it the newest.
        self._replica_by_hash[request_hash] = replica
        if len(self._replica_by_hash) > _MAX_REMEMBERED_REQUESTS:
            oldest = next(iter(self._replica_by_hash))
            del self._replica_by_hash[oldest]

    def _replica_with_longest_prefix(self, prefix_hashes: list[str]) -> ReplicaT | None:
        for prefix_hash in prefix_hashes:
            if prefix_hash in self._replica_by_hash:
                return self._replica_by_hash[prefix_hash]
        return None
