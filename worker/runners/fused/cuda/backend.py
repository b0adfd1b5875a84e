"""The torch back end, which CUDA uses: the cache, and each step's inputs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from worker.engine.job import Logits
from worker.engine.pages import PAGE_TOKENS, pages_for
from worker.engine.step import Chunk
from worker.runners.fused.cuda.graphs import StaticSteps, cuda_capture
from worker.runners.fused.cuda.layers import Attention, StepInputs, forward
from worker.runners.fused.decoder import Decoder

_SHORTEST_BUCKET = 256
_GATHER_LIMIT = 1 << 18  # rows times keys that one decode pass may gather from the cache


def torch_token_bytes(d: Decoder) -> int:
    return len(d.layers) * d.kv_heads * 2 * d.head_dim * int(d.embedding.weight.element_size())


def _bucket(n: int) -> int:
    return 1 << (n - 1).bit_length()


class TorchBackend:
    """Decodes run in shapes padded to powers of two; prefills run as they come."""

    def __init__(self, decoder: Decoder, pages: int, max_batch: int, graphs: bool) -> None:
        weight = decoder.embedding.weight
        self._device: torch.device = weight.device
        if decoder.slopes is not None:
            decoder = replace(decoder, slopes=decoder.slopes.to(self._device))
        self._decoder = decoder
        self._max_batch = max_batch
        # Padding reads one extra slot, which stays zero, and writes to another. It must never
        # read a stale slot: a NaN there would get through the mask.
        self._zero_slot, self._spare_slot = pages * PAGE_TOKENS, pages * PAGE_TOKENS + 1
        shape = (2, pages * PAGE_TOKENS + 2, decoder.kv_heads, decoder.head_dim)
        caches = [
            torch.empty(shape, dtype=weight.dtype, device=layer.attention_norm.device)
            for layer in decoder.layers
        ]
        for cache in caches:
            cache[:, self._zero_slot] = 0
        self._forward = partial(forward, decoder, caches)
        one_gpu = self._device.type == "cuda" and all(c.device == self._device for c in caches)
        capture = cuda_capture(self._device) if graphs and one_gpu else None
        self.static = StaticSteps(self._forward, self._device, capture)

    @torch.inference_mode()
    def hidden_states(self, chunks: list[Chunk]) -> Tensor:
        decodes = next((i for i, chunk in enumerate(chunks) if chunk.size > 1), len(chunks))
        parts = []
        if decodes:
            keys = max(_SHORTEST_BUCKET, _bucket(max(chunk.end for chunk in chunks[:decodes])))
            rows = max(1, _GATHER_LIMIT // keys)
            for first in range(0, decodes, rows):
                parts.append(self._decode(chunks[first : min(decodes, first + rows)], keys))
        if prefills := chunks[decodes:]:
            groups = [
                Attention(self._slots(chunk)[None], torch.arange(chunk.start, chunk.end)[None])
                for chunk in prefills
            ]
            written = torch.cat([a.slots[0, a.positions[0]] for a in groups])
            parts.append(self._forward(self._inputs(prefills, written, groups).to(self._device)))
        return torch.cat(parts)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Logits:
        logits: Logits = self._decoder.head(hidden).float().cpu().numpy()
        return logits

    def _decode(self, chunks: list[Chunk], keys: int) -> Tensor:
        rows = min(_bucket(len(chunks)), max(self._max_batch, len(chunks)))
        slots = torch.full((rows, keys), self._zero_slot)
        positions = torch.zeros(rows, 1, dtype=torch.long)
        written = torch.full((rows,), self._spare_slot)
        for row, chunk in enumerate(chunks):
            slots[row, : chunk.end] = self._slots(chunk)
            positions[row], written[row] = chunk.start, slots[row, chunk.start]
        inputs = self._inputs(chunks, written, [Attention(slots, positions)])
        return self.static.run(inputs)[: len(chunks)].clone()

    def _inputs(self, chunks: list[Chunk], written: Tensor, groups: list[Attention]) -> StepInputs:
        tokens = [token for c in chunks for token in c.sequence.tokens[c.start : c.end]]
        padding, rotary = len(written) - len(tokens), self._decoder.rotary
        cos = sin = torch.empty(0)
        if rotary:
            tables = map(torch.from_numpy, rotary.angles(chunks))
            cos, sin = (functional.pad(table, (0, 0, 0, padding)) for table in tables)
        return StepInputs(torch.tensor(tokens + [0] * padding), written, cos, sin, groups)

    @staticmethod
    def _slots(chunk: Chunk) -> Tensor:
        pages = torch.tensor(chunk.sequence.pages[: pages_for(chunk.end)])
        return (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[: chunk.end]
