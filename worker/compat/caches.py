"""This module restores the `DynamicCache` that code written for transformers 4.36 to 4.5x uses."""

import re
from collections.abc import Iterable, Iterator
from typing import Self

from torch import Tensor
from transformers import DynamicCache

# A layer's entry in a legacy cache is its keys and its values.
LayerKV = tuple[Tensor, Tensor]

_REMOVED_CACHE_API = re.compile(
    r"""
    \.( from_legacy_cache | to_legacy_cache | get_usable_length | _?seen_tokens | get_max_length
      | key_cache | value_cache )\b
    | past_key_values?\[\w+\]   # indexing by layer, as in past_key_values[0]
    """,
    re.VERBOSE,
)


def uses_removed_cache_api(source: str) -> bool:
    """Return True if the source code uses a part of `DynamicCache` that no longer exists."""
    return bool(_REMOVED_CACHE_API.search(source))


class LegacyDynamicCache(DynamicCache):  # type: ignore[misc]
    """This is today's `DynamicCache` with the removed methods and properties added back."""

    @classmethod
    def from_legacy_cache(cls, past_key_values: Iterable[LayerKV] | None = None) -> Self:
        cache = cls()
        for layer_index, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, layer_index)
        return cache

    def to_legacy_cache(self) -> tuple[LayerKV, ...]:
        return tuple(self)

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        return int(self.get_seq_length(layer_idx))

    def get_max_length(self, *_: object) -> None:
        """Return None, which meant unbounded. Today's -1 makes old code cut its attention mask."""

    get_max_cache_shape = get_max_length

    @property
    def seen_tokens(self) -> int:
        return int(self.get_seq_length())

    _seen_tokens = seen_tokens

    @property
    def key_cache(self) -> list[Tensor]:
        return [keys for keys, _ in self]

    @property
    def value_cache(self) -> list[Tensor]:
        return [values for _, values in self]

    def __getitem__(self, layer_index: int) -> LayerKV:
        layer = self.layers[layer_index]
        return layer.keys, layer.values

    def __iter__(self) -> Iterator[LayerKV]:
        for layer_index in range(len(self.layers)):
            yield self[layer_index]
