"""Compiling the grammars of one request, through a cache that all requests share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache

from worker.errors import RequestError
from worker.request_types.limits import RequestLimits
from worker.structured.grammar import GrammarBackend, GrammarConstraint, is_valid_rule
from worker.structured.rules import Grammar

T = TypeVar("T")

# Estimates of what llguidance takes for a grammar, and for each character of its text.
_BYTES, _BYTES_PER_CHARACTER = 150_000, 350
_SECONDS, _SECONDS_PER_CHARACTER = 0.003, 8e-6
_VERDICT_BYTES = 1000
CACHE_BYTES = 128 << 20


class GrammarCache:
    """The most recently used results of llguidance, bounded by their estimated size."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self.capacity = capacity
        self._entries = LRUCache[Hashable, tuple[Any, int]](capacity, lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            self._entries[key] = value, size


class GrammarCompiler:
    """Compiles for one request, and charges it for each result that the cache lacks."""

    def __init__(
        self,
        grammars: GrammarBackend | None,
        cache: GrammarCache,
        salt: bytes,
        terms: RequestLimits,
    ) -> None:
        """`grammars` is None for a tokenizer that allows no structured output.

        Only requests with the same `salt` share results, since a hit shows in the response time.
        """
        self._grammars = grammars
        self._cache = cache
        self._salt = salt
        self._terms = terms
        self._room = cache.capacity // 2  # so that one request cannot evict everything

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        """Return a constraint that other requests share. Advance only copies of it."""
        grammars = self._grammars
        if grammars is None:
            raise RequestError("it cannot be enforced with this model's tokenizer", grammar.field)
        length = len(grammar.start) + len(grammar.rules)
        size = _BYTES + _BYTES_PER_CHARACTER * length
        return self._cached(grammar, length, size, lambda: grammars.compile(grammar))

    def is_valid(self, rule: str) -> bool:
        """True if llguidance can compile this right-hand side of a rule."""
        size = _VERDICT_BYTES + len(rule)
        return self._cached(rule, len(rule), size, lambda: is_valid_rule(rule))

    def _cached(self, key: Hashable, length: int, size: int, compute: Callable[[], T]) -> T:
        result: T | None = self._cache.get((self._salt, key))
        self._room -= size
        if result is None:
            self._terms.proceed()
            self._terms.charge(_SECONDS + _SECONDS_PER_CHARACTER * length)
            result = compute()
            if self._room >= 0:
                self._cache.put((self._salt, key), result, size)
        return result
