"""The torch back end, which CUDA uses: the cache, and a step through the chosen pieces."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.draws import Rows
from worker.engine.pages import PAGE_TOKENS
from worker.engine.step import Chunk
from worker.runners.device_rows import RowsOf, SentDials
from worker.runners.fused import layers
from worker.runners.fused.cuda.graphs import Graphs
from worker.runners.fused.cuda.inputs import Layout, StepInputs
from worker.runners.fused.cuda.pieces import Pieces
from worker.runners.fused.decoder import Attention, Decoder, each, with_each


def torch_token_bytes(d: Decoder) -> int:
    values = sum(a.heads.kv_count * a.heads.dim for a in each(d, Attention))
    return 2 * values * d.embedding.weight.element_size()


def with_slopes_in_place(decoder: Decoder) -> Decoder:
    """One copy on each device, because layers share a mask only if they share their slopes."""
    moved = functools.cache(lambda slopes, device: slopes.to(device))

    def place(a: Attention) -> Attention:
        return a if a.slopes is None else replace(a, slopes=moved(a.slopes, a.out.weight.device))

    return with_each(decoder, Attention, place)


class TorchBackend:
    attention_cost = 1.0

    def __init__(self, decoder: Decoder, pages: int, pieces: Pieces, rows_of: RowsOf) -> None:
        self._decoder, self._rows_of = decoder, rows_of
        weight = decoder.embedding.weight
        self._device: torch.device = weight.device
        self._caches = [  # [keys or values, slot, KV head, head size]
            weight.new_empty(
                (2, (pages + 1) * PAGE_TOKENS, a.heads.kv_count, a.heads.dim),
                device=a.out.weight.device,
            )
            for a in each(decoder, Attention)
        ]
        for cache in self._caches if weight.is_cuda else ():
            cache.zero_()  # a draft model may read what it has not written
        self._dials: SentDials | None = None
        self._forward = functools.partial(_forward, decoder, self._caches, pieces)
        self.graphs = Graphs(decoder, self._forward, spare_page=pages)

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
    def logits(self, hidden: Tensor) -> Rows:
        return self._rows_of(layers.logits(self._decoder, hidden), self._dials)

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            for pages in cache.view(2, cache.shape[1] // PAGE_TOKENS, -1):  # it allocates nothing
                pages[target].copy_(pages[source])


def _forward(d: Decoder, caches: list[Tensor], pieces: Pieces, inputs: StepInputs) -> Tensor:
    @functools.cache
    def on(device: torch.device) -> tuple[StepInputs, Callable[..., Tensor]]:
        here = inputs if device == inputs.tokens.device else Layout(d, inputs.chunks).send(device)
        return here, pieces.attention(here)

    def attend(index: int, projected: list[Tensor]) -> Tensor:
        a, cache, ops = d.layers[index].attention, caches[index], pieces.operations
        here, attention = on(cache.device)
        angles = layers.own_angles(d, a, here.angles)
        q = ops.place(a, *layers.split_heads(a, projected, ops), angles, cache, here.slots)
        return attention(a, q, cache)

    with d.adapters.applied_on_device(inputs.adapters) if d.adapters else nullcontext():
        return layers.hidden_states(d, inputs.tokens, inputs.positions, attend, pieces.operations)
