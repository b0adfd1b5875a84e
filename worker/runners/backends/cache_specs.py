"""This module derives each layer's `CacheSpec` from its mixer."""

from collections.abc import Callable
from typing import assert_never, cast

import torch

from worker.kv_cache.spec import (
    BufferSpec,
    CacheDtype,
    CacheSpec,
    FullAttentionSpec,
    SlidingWindowSpec,
)
from worker.model.spec import Attention, Decoder


def cache_dtype(dtype: torch.dtype) -> CacheDtype:
    return cast(CacheDtype, str(dtype).removeprefix("torch."))


def cache_specs(decoder: Decoder, buffer_of: Callable[[Attention], BufferSpec]) -> list[CacheSpec]:
    """Return a spec for each layer. `buffer_of` says how the backend stores keys and values."""
    specs: list[CacheSpec] = []
    for layer in decoder.layers:
        mixer = layer.mixer
        match mixer:
            case Attention(sliding_window=0):
                specs.append(FullAttentionSpec(buffer_of(mixer)))
            case Attention():
                specs.append(SlidingWindowSpec(buffer_of(mixer), mixer.sliding_window))
            case _:
                assert_never(mixer)
    return specs
