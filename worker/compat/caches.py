"""DynamicCache as code written for transformers 4.36 to 4.5x knows it."""

import re
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor
from transformers import DynamicCache

__all__ = ["DynamicCache", "OldDynamicCache", "wants_old_cache"]

_REMOVED = re.compile(
    r"\.(from_legacy_cache|to_legacy_cache|get_usable_length|_?seen_tokens|get_max_length"
    r"|key_cache|value_cache)\b|past_key_values?\[\w+\]"
)


def wants_old_cache(source: str) -> bool:
    return bool(_REMOVED.search(source))


class OldDynamicCache(DynamicCache):  # type: ignore[misc]
    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None) -> Self:
        cache = cls()
        for index, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, index)
        return cache

    def to_legacy_cache(self) -> tuple[tuple[Tensor, Tensor], ...]:
        return tuple(self)

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        return int(self.get_seq_length(layer_idx))

    def get_max_length(self, *_: object) -> None:
        """None meant unbounded. Today's -1 would make old code cut its attention mask."""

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

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.layers[index].keys, self.layers[index].values

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (self[index] for index in range(len(self.layers)))
