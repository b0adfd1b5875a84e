"""The torch backend runs the reference implementation, with whichever kernels were selected."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import BufferSpec, CacheSpec, KVCacheLayout
from worker.model import reference
from worker.model.spec import Attention, Decoder, map_parts
from worker.runners.backends.cache_specs import cache_dtype, cache_specs
from worker.runners.backends.torch.cuda_graphs import CudaGraphs
from worker.runners.backends.torch.device_batch import DeviceBatch, StagedBatch
from worker.runners.backends.torch.kernel_selection import LayerAttention, SelectedKernels
from worker.sampling.gpu import LogitsFactory, UploadedParams
from worker.sampling.metadata import Logits
from worker.sampling.params import FloatArray


def torch_cache_specs(decoder: Decoder) -> list[CacheSpec]:
    """Return each layer's spec. The cache has the type of the activations."""
    dtype = cache_dtype(decoder.embedding.weight.dtype)

    def buffer_of(attention: Attention) -> BufferSpec:
        device = str(reference.mixer_device(attention))
        return BufferSpec(attention.heads.num_kv_heads, attention.heads.head_dim, dtype, device)

    return cache_specs(decoder, buffer_of)


def with_slopes_on_devices(decoder: Decoder) -> Decoder:
    """Copy ALiBi's slopes once to each device. Layers share a mask only if they share slopes."""

    @functools.cache
    def copy_to(slopes: Tensor, device: torch.device) -> Tensor:
        return slopes.to(device)

    def move_slopes(attention: Attention) -> Attention:
        if attention.alibi_slopes is None:
            return attention
        slopes = copy_to(attention.alibi_slopes, reference.mixer_device(attention))
        return replace(attention, alibi_slopes=slopes)

    return map_parts(decoder, Attention, move_slopes)


class TorchBackend:
    """This backend runs the reference implementation in torch, on any device.

    It replays a CUDA graph for a step of decodes if it has one, and otherwise runs eagerly.
    """

    attention_cost = 1.0

    def __init__(
        self,
        decoder: Decoder,
        layout: KVCacheLayout,
        num_pages: int,
        kernels: SelectedKernels,
        make_logits: LogitsFactory,
    ) -> None:
        self.layout = layout
        self._decoder = decoder
        self._make_logits = make_logits
        self._device: torch.device = decoder.embedding.weight.device
        # One page more is for the rows that pad a batch to the size of a CUDA graph.
        self._buffers = [_allocate(spec, num_pages + 1) for spec in layout.buffers]
        self._token_params: UploadedParams | None = None
        # This is no bound method, so that the graphs do not form a reference cycle with `self`.
        self._forward = functools.partial(_forward, decoder, layout, self._buffers, kernels)
        self.graphs = CudaGraphs(decoder, layout.groups, self._forward, padding_page=num_pages)

    @torch.inference_mode()
    def hidden_states(self, batch: ForwardBatch) -> Tensor:
        if replayed := self.graphs.replay(batch):
            hidden, device_batch = replayed
        else:
            device_batch = StagedBatch(self._decoder, self.layout.groups, batch).upload(
                self._device
            )
            hidden = self._forward(device_batch)
        self._token_params = device_batch.token_params  # The call of `logits` needs these next.
        return hidden

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Logits:
        return self._make_logits(reference.logits(self._decoder, hidden), self._token_params)

    def to_numpy(self, hidden: Tensor) -> FloatArray:
        values: FloatArray = hidden.float().cpu().numpy().copy()
        return values

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            # Copying the keys and the values separately allocates no memory.
            for pages in buffer.view(2, buffer.shape[1] // PAGE_SIZE, -1):
                pages[target].copy_(pages[source])


def _allocate(spec: BufferSpec, num_pages: int) -> Tensor:
    """Return a buffer of the shape [keys or values, slots, KV heads, head_dim]."""
    shape = (2, num_pages * PAGE_SIZE, spec.num_kv_heads, spec.head_dim)
    device = torch.device(spec.device)
    buffer = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device)
    # A draft model may read what it has not written. A CPU's fresh memory is zero already.
    if device.type == "cuda":
        buffer.zero_()
    return buffer


def _forward(
    decoder: Decoder,
    layout: KVCacheLayout,
    buffers: list[Tensor],
    kernels: SelectedKernels,
    inputs: DeviceBatch,
) -> Tensor:
    ops = kernels.operations

    @functools.cache
    def inputs_on(device: torch.device) -> DeviceBatch:
        if device == inputs.token_ids.device:
            return inputs
        return StagedBatch(decoder, layout.groups, inputs.batch).upload(device)

    @functools.cache
    def attention_for(device: torch.device, group: int) -> LayerAttention:
        return kernels.attention(inputs_on(device).attention[group])

    def attend(layer_index: int, qkv_outputs: list[Tensor]) -> Tensor:
        attention = decoder.layers[layer_index].mixer
        group, buffer_index = layout.placements[layer_index]
        cache = buffers[buffer_index]
        local_inputs = inputs_on(cache.device)
        angles = reference.layer_angles(decoder, attention, local_inputs.angles)
        slots = local_inputs.attention[group].slots
        queries, keys, values = reference.split_heads(attention, qkv_outputs, ops)
        queries = ops.rope_and_store_kv(attention, queries, keys, values, angles, cache, slots)
        return attention_for(cache.device, group)(attention, queries, cache)

    input_embeds = None
    if inputs.batch.input_embeds is not None:
        weight = decoder.embedding.weight
        input_embeds = torch.tensor(inputs.batch.input_embeds).to(weight.device, weight.dtype)
    adapted: AbstractContextManager[object] = nullcontext()
    if decoder.adapters:
        adapted = decoder.adapters.activate_from_tensor(inputs.adapters)
    with adapted:
        return reference.hidden_states(
            decoder, inputs.token_ids, inputs.positions, attend, ops, input_embeds=input_embeds
        )
