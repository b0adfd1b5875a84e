"""The torch back end, which CUDA uses: the cache, and a step through the chosen pieces."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import Chunk
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model import reference
from worker.model.spec import Attention, Decoder, find_parts, map_parts
from worker.runners.backends.torch.cuda_graphs import CudaGraphs
from worker.runners.backends.torch.device_batch import DeviceBatch, Layout
from worker.runners.backends.torch.kernel_selection import SelectedKernels
from worker.sampling.gpu import LogitsFactory, UploadedParams
from worker.sampling.metadata import Logits


def torch_token_bytes(d: Decoder) -> int:
    values = sum(a.heads.num_kv_heads * a.heads.head_dim for a in find_parts(d, Attention))
    return 2 * values * d.embedding.weight.element_size()


def with_slopes_in_place(decoder: Decoder) -> Decoder:
    """One copy on each device, because layers share a mask only if they share their slopes."""
    moved = functools.cache(lambda slopes, device: slopes.to(device))

    def place(a: Attention) -> Attention:
        return (
            a
            if a.alibi_slopes is None
            else replace(a, alibi_slopes=moved(a.alibi_slopes, a.out.weight.device))
        )

    return map_parts(decoder, Attention, place)


class TorchBackend:
    attention_cost = 1.0

    def __init__(
        self, decoder: Decoder, pages: int, pieces: SelectedKernels, make_logits: LogitsFactory
    ) -> None:
        self._decoder, self._make_logits = decoder, make_logits
        weight = decoder.embedding.weight
        self._device: torch.device = weight.device
        self._caches = [  # [keys or values, slot, KV head, head size]
            weight.new_empty(
                (2, (pages + 1) * PAGE_SIZE, a.heads.num_kv_heads, a.heads.head_dim),
                device=a.out.weight.device,
            )
            for a in find_parts(decoder, Attention)
        ]
        for cache in self._caches if weight.is_cuda else ():
            cache.zero_()  # a draft model may read what it has not written
        self._dials: UploadedParams | None = None
        self._forward = functools.partial(_forward, decoder, self._caches, pieces)
        self.graphs = CudaGraphs(decoder, self._forward, spare_page=pages)

    @torch.inference_mode()
    def hidden_states(self, chunks: list[Chunk]) -> Tensor:
        if replayed := self.graphs.run(chunks):
            hidden, inputs = replayed
        else:
            inputs = Layout(self._decoder, chunks).send(self._device)
            hidden = self._forward(inputs)
        self._dials = inputs.dials
        return hidden

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Logits:
        return self._make_logits(reference.logits(self._decoder, hidden), self._dials)

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            for pages in cache.view(2, cache.shape[1] // PAGE_SIZE, -1):  # it allocates nothing
                pages[target].copy_(pages[source])


def _forward(
    d: Decoder, caches: list[Tensor], pieces: SelectedKernels, inputs: DeviceBatch
) -> Tensor:
    @functools.cache
    def on(device: torch.device) -> tuple[DeviceBatch, Callable[..., Tensor]]:
        here = inputs if device == inputs.tokens.device else Layout(d, inputs.chunks).send(device)
        return here, pieces.attention(here)

    def attend(index: int, projected: list[Tensor]) -> Tensor:
        a, cache, ops = d.layers[index].mixer, caches[index], pieces.operations
        here, attention = on(cache.device)
        angles = reference.layer_angles(d, a, here.angles)
        q = ops.rope_and_store_kv(
            a, *reference.split_heads(a, projected, ops), angles, cache, here.slots
        )
        return attention(a, q, cache)

    with d.adapters.applied_on_device(inputs.adapters) if d.adapters else nullcontext():
        return reference.hidden_states(
            d, inputs.tokens, inputs.positions, attend, pieces.operations
        )
