"""This module derives each layer's `CacheSpec` from its mixer."""

from collections.abc import Callable
from dataclasses import replace
from typing import assert_never, cast

import torch

from worker.kv_cache.spec import (
    BufferSpec,
    CacheDtype,
    CacheSpec,
    FullAttentionSpec,
    RecurrentSpec,
    SharedCacheSpec,
    SlidingWindowSpec,
)
from worker.model.spec import (
    Attention,
    Decoder,
    LatentAttention,
    LinearAttention,
    Recurrent,
    ShortConv,
)


def cache_dtype(dtype: torch.dtype) -> CacheDtype:
    return cast(CacheDtype, str(dtype).removeprefix("torch."))


def cache_specs(
    decoder: Decoder,
    buffer_of: Callable[[Attention], BufferSpec],
    state_size_of: Callable[[Recurrent], int],
) -> list[CacheSpec]:
    """Return a spec for each layer. The two functions say how the backend stores a cache."""
    specs: list[CacheSpec] = []
    for layer in decoder.layers:
        mixer = layer.mixer
        match mixer:
            case None:
                specs.append(None)
            case Attention(kv_source=int(source)):
                specs.append(SharedCacheSpec(source))
            case Attention(sliding_window=0):
                specs.append(FullAttentionSpec(buffer_of(mixer)))
            case Attention():
                specs.append(SlidingWindowSpec(buffer_of(mixer), mixer.sliding_window))
            case LatentAttention():
                specs.append(
                    FullAttentionSpec(replace(buffer_of(mixer.absorbed), has_values=False))
                )
            case LinearAttention() | ShortConv():
                specs.append(RecurrentSpec(state_size_of(mixer)))
            case _:
                assert_never(mixer)
    return specs


def buffer_spec_of(specs: list[CacheSpec], layer_index: int) -> BufferSpec:
    """Return the shape of the keys and values that a layer with attention reads."""
    spec = specs[layer_index]
    if isinstance(spec, SharedCacheSpec):
        spec = specs[spec.source_layer]
    assert isinstance(spec, FullAttentionSpec | SlidingWindowSpec)
    return spec.buffer
