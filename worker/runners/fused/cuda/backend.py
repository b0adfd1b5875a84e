"""The torch back end, which CUDA uses: the cache, and each step's inputs."""

import functools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from worker.engine.job import Logits
from worker.engine.pages import PAGE_TOKENS, pages_for
from worker.engine.step import Chunk
from worker.runners.fused import layers
from worker.runners.fused.cuda.graphs import StaticSteps, cuda_capture
from worker.runners.fused.cuda.inputs import Span, StepInputs
from worker.runners.fused.decoder import Attention, Decoder, with_each

_SHORTEST_BUCKET = 256
_GATHER_LIMIT = 1 << 18  # rows times keys that one decode pass may gather from the cache


def torch_token_bytes(d: Decoder) -> int:
    values = sum(layer.attention.heads.kv_count * layer.attention.heads.dim for layer in d.layers)
    return 2 * values * d.embedding.weight.element_size()


def _bucket(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _with_slopes_in_place(decoder: Decoder) -> Decoder:
    """One copy on each device, because layers share a mask only if they share their slopes."""
    moved = functools.cache(lambda slopes, device: slopes.to(device))

    def place(a: Attention) -> Attention:
        return a if a.slopes is None else replace(a, slopes=moved(a.slopes, a.out.weight.device))

    return with_each(decoder, Attention, place)


class TorchBackend:
    """Decodes run in shapes padded to powers of two; prefills run as they come."""

    def __init__(self, decoder: Decoder, pages: int, max_batch: int, graphs: bool) -> None:
        weight = decoder.embedding.weight
        self._device: torch.device = weight.device
        self._decoder = _with_slopes_in_place(decoder)
        # One layer's keys are gathered at a time, and may take a sixteenth of the whole cache.
        self._gathered = min(_GATHER_LIMIT, pages * PAGE_TOKENS * len(decoder.layers) // 16)
        self._max_batch = max_batch
        # Padding reads one extra slot, which stays zero, and writes to another. It must never
        # read a stale slot: a NaN there would get through the mask.
        self._zero_slot, self._spare_slot = pages * PAGE_TOKENS, pages * PAGE_TOKENS + 1
        self._caches = [  # [keys or values, slot, KV head, head size]
            weight.new_empty(
                (2, pages * PAGE_TOKENS + 2, a.heads.kv_count, a.heads.dim),
                device=a.out.weight.device,
            )
            for a in (layer.attention for layer in decoder.layers)
        ]
        for cache in self._caches:
            cache[:, self._zero_slot] = 0
        one_gpu = self._device.type == "cuda" and all(
            c.device == self._device for c in self._caches
        )
        routes = any(layer.experts for layer in decoder.layers)
        capture = cuda_capture(self._device) if graphs and one_gpu and not routes else None
        self.static = StaticSteps(self._forward, self._device, capture)

    @torch.inference_mode()
    def hidden_states(self, chunks: list[Chunk]) -> Tensor:
        decodes = next((i for i, chunk in enumerate(chunks) if chunk.size > 1), len(chunks))
        parts = []
        if decodes:
            keys = max(_SHORTEST_BUCKET, _bucket(max(chunk.end for chunk in chunks[:decodes])))
            rows = max(1, self._gathered // keys)
            for first in range(0, decodes, rows):
                parts.append(self._decode(chunks[first : min(decodes, first + rows)], keys))
        if prefills := chunks[decodes:]:
            groups = [
                Span(self._slots(chunk)[None], torch.arange(chunk.start, chunk.end)[None])
                for chunk in prefills
            ]
            written = torch.cat([a.slots[0, a.positions[0]] for a in groups])
            parts.append(self._forward(self._inputs(prefills, written, groups).to(self._device)))
        return torch.cat(parts)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Logits:
        logits: Logits = layers.logits(self._decoder, hidden).cpu().numpy()
        return logits

    def _decode(self, chunks: list[Chunk], keys: int) -> Tensor:
        rows = min(_bucket(len(chunks)), max(self._max_batch, len(chunks)))
        slots = torch.full((rows, keys), self._zero_slot)
        positions = torch.zeros(rows, 1, dtype=torch.long)
        written = torch.full((rows,), self._spare_slot)
        for row, chunk in enumerate(chunks):
            slots[row, : chunk.end] = self._slots(chunk)
            positions[row], written[row] = chunk.start, slots[row, chunk.start]
        inputs = self._inputs(chunks, written, [Span(slots, positions)])
        return self.static.run(inputs)[: len(chunks)].clone()

    def _inputs(self, chunks: list[Chunk], written: Tensor, groups: list[Span]) -> StepInputs:
        tokens = [token for c in chunks for token in c.sequence.tokens[c.start : c.end]]
        padding = len(written) - len(tokens)
        angles = functional.pad(torch.from_numpy(self._decoder.angles(chunks)), (0, 0, 0, padding))
        return StepInputs(torch.tensor(tokens + [0] * padding), written, angles, groups)

    def _forward(self, inputs: StepInputs) -> Tensor:
        placed = {self._device: inputs}
        masks: dict[object, list[Tensor]] = {}

        def attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            a, cache = self._decoder.layers[index].attention, self._caches[index]
            here = placed[q.device] = placed.get(q.device) or inputs.to(q.device)
            if (kind := (q.device, a.heads, a.window, id(a.slopes))) not in masks:
                masks[kind] = [
                    layers.attention_mask(a, s.positions, s.slots.shape[1], q.dtype)
                    for s in here.spans
                ]
            cache.index_copy_(1, here.write_slots, torch.stack([k, v]))
            queries = q.split([span.positions.numel() for span in here.spans])
            mixed = [
                layers.mix(a, some, cache[0, span.slots], cache[1, span.slots], mask)
                for some, span, mask in zip(queries, here.spans, masks[kind], strict=True)
            ]
            return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

        positions = torch.cat([span.positions.flatten() for span in inputs.spans])
        return layers.hidden_states(self._decoder, inputs.tokens, positions, inputs.angles, attend)

    @staticmethod
    def _slots(chunk: Chunk) -> Tensor:
        pages = torch.tensor(chunk.sequence.pages[: pages_for(chunk.end)])
        return (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[: chunk.end]
