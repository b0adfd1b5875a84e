"""The n-gram cache counts which tokens followed which in the model's recent replies.

A model has habits of phrasing that hold across topics, so one request's reply helps to draft
another's. As in the prefix cache, requests with different cache salts share nothing.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_CONTEXT_TOKENS = 3
# For each length of context, longest first, this pseudo-count stands for the tokens not yet seen
# after it. Their share of the probability goes to the next shorter context.
_UNSEEN_COUNTS = {3: 2.0, 2: 3.0, 1: 3.0, 0: 100.0}
_MAX_CONTEXTS = 50_000  # They take about 25 MB.
_MAX_SUCCESSORS = 8
_MAX_TOTAL = 256  # A context's counts are halved at this total, so that old replies fade.


@dataclass(slots=True)
class _Successors:
    """This class counts the tokens that most often followed one n-gram."""

    total: float = 0.0  # This also counts the tokens that have been dropped from `counts`.
    counts: dict[int, float] = field(default_factory=dict)

    def add(self, token_id: int) -> None:
        counts = self.counts
        if token_id not in counts and len(counts) == _MAX_SUCCESSORS:
            del counts[min(counts, key=counts.__getitem__)]
        counts[token_id] = counts.get(token_id, 0) + 1
        self.total += 1
        if self.total >= _MAX_TOTAL:
            self.total /= 2
            self.counts = {token: count / 2 for token, count in counts.items()}


class NgramCache:
    """This is an interpolated n-gram model, which forgets its least recently used contexts."""

    def __init__(self) -> None:
        self._contexts: OrderedDict[int, _Successors] = OrderedDict()

    def add(self, salt: bytes, previous: Sequence[int], token_id: int) -> None:
        """Count a generated token after the tokens that came just before it."""
        for length in _UNSEEN_COUNTS:
            key = _context_key(salt, previous, length)
            successors = self._contexts.get(key)
            if successors is None:
                successors = self._contexts[key] = _Successors()
            successors.add(token_id)
            self._contexts.move_to_end(key)
        while len(self._contexts) > _MAX_CONTEXTS:
            self._contexts.popitem(last=False)

    def predict(self, salt: bytes, previous: Sequence[int]) -> tuple[int, float] | None:
        """Return the likeliest next token and its probability, if any has been seen here."""
        probabilities: dict[int, float] = {}
        remaining = 1.0
        for length, unseen_count in _UNSEEN_COUNTS.items():
            successors = self._contexts.get(_context_key(salt, previous, length))
            if successors is None:
                continue
            share_per_count = remaining / (successors.total + unseen_count)
            for token_id, count in successors.counts.items():
                probabilities[token_id] = probabilities.get(token_id, 0) + count * share_per_count
            remaining = unseen_count * share_per_count
        if not probabilities:
            return None
        best = max(probabilities, key=probabilities.__getitem__)
        return best, probabilities[best]


def _context_key(salt: bytes, previous: Sequence[int], length: int) -> int:
    """Return a hash, which is smaller to keep. A collision could only spoil a draft."""
    return hash((salt, length, *previous[max(0, len(previous) - length) :]))
