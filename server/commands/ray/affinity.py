"""Which replica a conversation goes to."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)

_REMEMBERED = 50_000  # requests
_SLACK = 8  # requests; with twice the load of another and this many more, a replica is much busier


class Affinity(Generic[R]):
    def __init__(self) -> None:
        self._homes: dict[str, R] = {}  # by a request's name, the oldest first
        self._turns: Counter[R] = Counter()

    def choose(self, names: list[str], loads: Mapping[R, int]) -> R:
        """`names` has the request's own, and then those of its starts."""
        self._turns = Counter({replica: self._turns[replica] for replica in loads})
        chosen = min(loads, key=lambda replica: (loads[replica], self._turns[replica]))
        home = next((self._homes[name] for name in names if name in self._homes), None)
        if home is not None and home in loads and loads[home] <= 2 * loads[chosen] + _SLACK:
            chosen = home
        elif names:
            self._turns[chosen] = max(self._turns.values()) + 1
        self.remember(names, chosen)
        return chosen

    def remember(self, names: list[str], replica: R) -> None:
        """Record which replica holds this request's prefix, for its conversation's next turn."""
        for name in names[:1]:
            self._homes.pop(name, None)
            self._homes[name] = replica
        if len(self._homes) > _REMEMBERED:
            del self._homes[next(iter(self._homes))]
