"""This module allocates the torch backend's KV cache and recurrent states, on their devices."""

import torch
from torch import Tensor

from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import BufferSpec, CacheSpec, KVCacheLayout
from worker.model import reference
from worker.model.reference.kv_cache import row_size
from worker.model.spec import Attention, Decoder, Recurrent
from worker.runners.backends.cache_specs import buffer_spec_of, cache_dtype, cache_specs


def torch_cache_dtype(decoder: Decoder, is_int8: bool) -> torch.dtype:
    """Return the type of the KV cache, which by default is that of the activations."""
    return torch.int8 if is_int8 else decoder.embedding.weight.dtype


def torch_cache_specs(decoder: Decoder, is_int8: bool = False) -> list[CacheSpec]:
    dtype = torch_cache_dtype(decoder, is_int8)

    def buffer_of(attention: Attention) -> BufferSpec:
        heads = attention.heads
        device = str(reference.mixer_device(attention))
        size = row_size(heads.head_dim, dtype)
        return BufferSpec(heads.num_kv_heads, size, cache_dtype(dtype), device)

    return cache_specs(decoder, buffer_of, lambda mixer: mixer.state_size)


class TorchCaches:
    """This class holds the tensors of all the layers' caches, and gives each layer its view."""

    def __init__(
        self, decoder: Decoder, layout: KVCacheLayout, num_pages: int, num_state_slots: int
    ) -> None:
        self._buffers = [_allocate(spec, num_pages) for spec in layout.buffers]
        # These are [keys or values, slots, KV heads, row size], by the index of their layer.
        self.kv: dict[int, Tensor] = {}
        # These are [state slots, state size], by the index of their layer.
        self.states: dict[int, Tensor] = {}

        specs = torch_cache_specs(decoder, layout.is_int8)
        for index, (layer, placement) in enumerate(
            zip(decoder.layers, layout.placements, strict=True)
        ):
            if placement is not None:
                shape = buffer_spec_of(specs, index)
                columns = self._buffers[placement.buffer].narrow(2, placement.offset, shape.width)
                self.kv[index] = torch.unflatten(columns, 2, (shape.num_kv_heads, shape.head_dim))
            elif isinstance(layer.mixer, Recurrent):
                device = reference.mixer_device(layer.mixer)
                size = (num_state_slots, layer.mixer.state_size)
                self.states[index] = torch.empty(size, dtype=torch.float32, device=device)

    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            # Copying the keys and the values separately allocates no memory.
            for pages in buffer.view(len(buffer), buffer.shape[1] // PAGE_SIZE, -1):
                pages[target].copy_(pages[source])

    def copy_state(self, source: int, target: int) -> None:
        for states in self.states.values():
            states[target].copy_(states[source])


def _allocate(spec: BufferSpec, num_pages: int) -> Tensor:
    """Return a buffer of the shape [keys or values, slots, width]."""
    shape = (2 if spec.has_values else 1, num_pages * PAGE_SIZE, spec.width)
    device = torch.device(spec.device)
    buffer = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device)
    # A draft model may read what it has not written. A CPU's fresh memory is zero already.
    if device.type == "cuda":
        buffer.zero_()
    return buffer
