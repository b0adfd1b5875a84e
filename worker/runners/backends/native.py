"""The CPU back end: one call into the C kernels for all the layers of a step."""

from array import array

import numpy as np
import torch

from worker.engine.batch import Chunk, adapters_of
from worker.kernels.library import Bytes, Floats, Kernels, anonymous_memory
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.loading.plan import QUANTIZED
from worker.model import reference
from worker.model.spec import (
    Decoder,
)
from worker.runners.backends.native_model import LayerCache, NativeModel, cache_bytes_per_token
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Logits


def native_token_bytes(d: Decoder, dtype: str) -> int:
    return sum(cache_bytes_per_token(layer.mixer, dtype) for layer in d.layers)


class NativeBackend:
    """Activations are float32. The cache is float16, except under float32 weights."""

    def __init__(self, decoder: Decoder, kernels: Kernels, pages: int, dtype: str) -> None:
        d = self._decoder = decoder
        self._caches: list[Bytes] = []  # [KV head, page, its bytes]
        for layer in d.layers:
            size = pages * PAGE_SIZE * cache_bytes_per_token(layer.mixer, dtype)
            memory = anonymous_memory(size, huge=False)
            self._caches.append(memory.reshape(layer.mixer.heads.num_kv_heads, pages, -1))
        caches = [LayerCache(memory, pages, group=0) for memory in self._caches]
        self._model = NativeModel(decoder, kernels, caches, dtype)
        self.attention_cost = 4.0 if dtype in QUANTIZED else 1.0
        self._embedding = self._model.packed(d.embedding)
        self._positions = d.position_embedding and self._model.packed(d.position_embedding)
        self._head = None if d.lm_head.forward else self._model.packed(d.lm_head)
        self._head_bias = None if d.lm_head.bias is None else d.lm_head.bias.float().numpy()

    def hidden_states(self, chunks: list[Chunk]) -> Floats:
        d = self._decoder
        tokens: list[int] = []
        spans, tables = array("i"), array("i")
        for chunk in chunks:
            adapter = chunk.sequence.adapter
            spans.extend((len(tokens), chunk.size, chunk.start, len(tables), adapter))
            tokens += chunk.tokens
            tables.extend(chunk.sequence.pages[: pages_for(chunk.end)])
        hidden, angles = self._embedded(chunks, tokens), d.angles(chunks)
        hidden *= d.embedding_scale
        if self._positions:
            rows = [d.first_position + p for chunk in chunks for p in range(chunk.start, chunk.end)]
            hidden += self._positions.rows_array(rows)
        chunk_table = np.frombuffer(spans, np.int32).reshape(-1, 5)
        self._model.forward(hidden, angles, chunk_table, np.frombuffer(tables, np.int32)[None])
        hidden *= d.final_scale
        return hidden

    def logits(self, hidden: Floats) -> Logits:
        return CpuLogits(self._logits(hidden))

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[:, target] = cache[:, source]

    def _embedded(self, chunks: list[Chunk], tokens: list[int]) -> Floats:
        if (own := self._decoder.embedding.forward) is None:
            return self._embedding.rows_array(tokens)
        with torch.inference_mode(), self._decoder.adapted(adapters_of(chunks)):
            return own(torch.tensor(tokens)).float().numpy()

    def _logits(self, hidden: Floats) -> Floats:
        d = self._decoder
        if self._head is None:
            with torch.inference_mode():
                return reference.logits(
                    d, torch.from_numpy(hidden).to(d.lm_head.weight.dtype)
                ).numpy()
        logits = self._head.multiply_array(hidden)
        if self._head_bias is not None:
            logits += self._head_bias
        if d.logit_softcap:
            np.tanh(logits * (d.logit_scale / d.logit_softcap), out=logits)
        if (factor := d.logit_softcap or d.logit_scale) != 1:
            logits *= factor
        return logits
