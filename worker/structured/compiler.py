"""This module compiles the grammars of one request, through a cache that all requests share."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar, cast

from cachetools import LRUCache

from worker.errors import RequestError
from worker.request_types.limits import RequestLimits
from worker.structured.grammar import GrammarBackend, GrammarConstraint, is_valid_rule
from worker.structured.rules import Grammar

T = TypeVar("T")

# These estimate llguidance's memory and time, which grow with the length of a grammar's text.
_BYTES_PER_GRAMMAR = 150_000
_BYTES_PER_CHARACTER = 350
_BYTES_PER_VALIDITY_RESULT = 1000
_SECONDS_PER_GRAMMAR = 0.003
_SECONDS_PER_CHARACTER = 8e-6

CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class _CacheEntry:
    """An entry is one result, with its estimated size."""

    value: object
    nbytes: int


class GrammarCache:
    """This is a thread-safe LRU cache of llguidance's results, bounded by their estimated size."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self.capacity = capacity
        self._entries = LRUCache[Hashable, _CacheEntry](capacity, lambda entry: entry.nbytes)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> object | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry.value if entry else None

    def put(self, key: Hashable, value: object, nbytes: int) -> None:
        with self._lock:
            self._entries[key] = _CacheEntry(value, nbytes)


class GrammarCompiler:
    """This compiles for one request, and charges that request for each cache miss."""

    def __init__(
        self,
        backend: GrammarBackend | None,
        cache: GrammarCache,
        salt: bytes,
        limits: RequestLimits,
    ) -> None:
        """Prepare to compile. `backend` is None for a tokenizer that allows no structured output.

        Only requests with the same `salt` share results, since a hit shows in the response time.
        """
        self._backend = backend
        self._cache = cache
        self._salt = salt
        self._limits = limits
        # One request may fill only half of the cache, so that it cannot evict everything.
        self._cache_bytes_left = cache.capacity // 2

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        """Return a constraint that other requests share. Advance only copies of it."""
        backend = self._backend
        if backend is None:
            raise RequestError("it cannot be enforced with this model's tokenizer", grammar.field)
        characters = len(grammar.start) + len(grammar.rules)
        nbytes = _BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * characters
        return self._get_or_compute(grammar, characters, nbytes, lambda: backend.compile(grammar))

    def is_valid(self, rule: str) -> bool:
        """Return True if llguidance can compile this right-hand side of a rule."""
        nbytes = _BYTES_PER_VALIDITY_RESULT + len(rule)
        return self._get_or_compute(rule, len(rule), nbytes, lambda: is_valid_rule(rule))

    def _get_or_compute(
        self, key: Hashable, characters: int, nbytes: int, compute: Callable[[], T]
    ) -> T:
        salted_key = (self._salt, key)
        cached = self._cache.get(salted_key)
        self._cache_bytes_left -= nbytes
        if cached is not None:
            return cast(T, cached)
        self._limits.raise_if_disconnected()
        self._limits.reserve_seconds(_SECONDS_PER_GRAMMAR + _SECONDS_PER_CHARACTER * characters)
        result = compute()
        if self._cache_bytes_left >= 0:
            self._cache.put(salted_key, result, nbytes)
        return result
