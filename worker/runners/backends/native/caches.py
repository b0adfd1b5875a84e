"""This module allocates the native backend's KV cache and recurrent states.

The memory is anonymous, so it takes no room until it is written.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

from worker.kernels.library import Bytes, Floats, anonymous_memory
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import BufferSpec, CacheSpec, KVCacheLayout, RecurrentSpec
from worker.model.spec import Attention, Decoder, LinearAttention, Recurrent
from worker.runners.backends.cache_specs import buffer_spec_of, cache_dtype, cache_specs

_LANES = 16  # The kernels pad each head, and each layer's state, to whole vectors.
_INT8_GROUP_SIZE = 64  # This many channels share a scale.


@dataclass(frozen=True)
class LayerPages:
    """These are one layer's pages. The memory is a view of the shape [KV head, page, bytes]."""

    memory: Bytes
    group: int  # The layer uses this row of the page tables.


@dataclass(frozen=True)
class LayerStates:
    """These are one recurrent layer's states. The memory is a view of the shape [slot, floats]."""

    memory: Floats


LayerCache = LayerPages | LayerStates | None


def native_cache_specs(decoder: Decoder, dtype: torch.dtype) -> list[CacheSpec]:
    def buffer_of(attention: Attention) -> BufferSpec:
        heads = attention.heads
        size = native_row_size(heads.head_dim, dtype)
        return BufferSpec(heads.num_kv_heads, size, cache_dtype(dtype))

    return cache_specs(decoder, buffer_of, native_state_size)


def native_row_size(head_dim: int, dtype: torch.dtype) -> int:
    """Return how many elements one head's key or value takes, with any scales."""
    if dtype != torch.int8:
        return padded(head_dim)
    return padded(head_dim) + torch.float32.itemsize * ceil(head_dim / _INT8_GROUP_SIZE)


def native_state_size(mixer: Recurrent) -> int:
    size = padded(mixer.conv.state_size)
    if isinstance(mixer, LinearAttention):
        size += mixer.num_heads * mixer.key_dim * padded(mixer.value_dim)
    return size


def padded(size: int) -> int:
    return size + -size % _LANES


class NativeCaches:
    """This class holds the memory of all the layers' caches, and gives each layer its view."""

    def __init__(
        self, specs: list[CacheSpec], layout: KVCacheLayout, num_pages: int, num_state_slots: int
    ) -> None:
        shapes = {}
        for layer, placement in enumerate(layout.placements):
            if placement is not None:
                shapes[layer] = buffer_spec_of(specs, layer)
        # One head's pages are best read in a row. But layers of several shapes can share a buffer
        # only if each page is in one piece.
        self._is_page_major = len(layout.groups) > 1 and len(set(shapes.values())) > 1
        self._buffers = [self._allocate(spec, num_pages) for spec in layout.buffers]
        self._states: Floats = np.empty((0, 0), np.float32)
        if layout.state_bytes:
            memory = anonymous_memory(num_state_slots * layout.state_bytes, huge=True)
            self._states = memory.view(np.float32).reshape(num_state_slots, -1)

        self.layers: list[LayerCache] = []
        state_offset = 0
        for layer, (spec, placement) in enumerate(zip(specs, layout.placements, strict=True)):
            if isinstance(spec, RecurrentSpec):
                state_end = state_offset + spec.state_size
                self.layers.append(LayerStates(self._states[:, state_offset:state_end]))
                state_offset = state_end
            elif placement is None:
                self.layers.append(None)
            else:
                memory = self._view(
                    self._buffers[placement.buffer], shapes[layer], placement.offset
                )
                self.layers.append(LayerPages(memory, placement.group))

    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            buffer[:, target] = buffer[:, source]

    def copy_state(self, source: int, target: int) -> None:
        self._states[target] = self._states[source]

    def _allocate(self, spec: BufferSpec, num_pages: int) -> Bytes:
        memory = anonymous_memory(num_pages * PAGE_SIZE * spec.bytes_per_token, huge=False)
        return memory.reshape(1 if self._is_page_major else spec.num_kv_heads, num_pages, -1)

    def _view(self, buffer: Bytes, shape: BufferSpec, offset: int) -> Bytes:
        if not self._is_page_major:
            return buffer
        page_bytes = PAGE_SIZE * shape.bytes_per_token
        start = offset // shape.width * page_bytes
        pages = buffer[0, :, start : start + page_bytes]
        return pages.reshape(len(pages), shape.num_kv_heads, -1).swapaxes(0, 1)
