"""The native backend runs all the layers of a step in one call into the C kernels, on the CPU."""

import numpy as np
import torch

from worker.engine.batch import ForwardBatch, Int32Array
from worker.kernels.library import Bytes, Kernels, anonymous_memory
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import BufferSpec, CacheSpec, KVCacheLayout
from worker.loading.plan import LoadPlan
from worker.model import reference
from worker.model.spec import Attention, Decoder
from worker.runners.backends.cache_specs import cache_dtype, cache_specs
from worker.runners.backends.native_model import LayerCache, NativeModel
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Logits
from worker.sampling.params import FloatArray

_HEAD_DIM_ALIGNMENT = 16  # The KV cache pads each head to whole vectors.
# Quantized matmuls use integer instructions, which do this many times the work of attention's.
_QUANTIZED_SPEEDUP = 4.0


def native_cache_specs(decoder: Decoder, dtype: torch.dtype) -> list[CacheSpec]:
    def buffer_of(attention: Attention) -> BufferSpec:
        heads = attention.heads
        padding = -heads.head_dim % _HEAD_DIM_ALIGNMENT
        return BufferSpec(heads.num_kv_heads, heads.head_dim + padding, cache_dtype(dtype))

    return cache_specs(decoder, buffer_of)


class NativeBackend:
    """This backend runs the C kernels. Its activations are float32, whatever the weights are."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        layout: KVCacheLayout,
        num_pages: int,
        plan: LoadPlan,
    ) -> None:
        self.layout = layout
        self.attention_cost = _QUANTIZED_SPEEDUP if plan.weight_format.is_quantized else 1.0
        self._decoder = decoder
        self._buffers = [_allocate(spec, num_pages) for spec in layout.buffers]
        caches = []
        for group, buffer_index in layout.placements:
            caches.append(LayerCache(self._buffers[buffer_index], num_pages, group))
        self._model = NativeModel(decoder, kernels, caches, cache_dtype(plan.kv_cache_dtype))

        self._embedding = self._model.packed(decoder.embedding)
        self._position_embedding = None
        if decoder.position_embedding is not None:
            self._position_embedding = self._model.packed(decoder.position_embedding)
        # An lm_head with a forward of its own, such as a LoRA layer's, is computed in torch.
        lm_head = decoder.lm_head
        self._lm_head = None if lm_head.forward else self._model.packed(lm_head)
        self._lm_head_bias = None if lm_head.bias is None else lm_head.bias.float().numpy()

    def hidden_states(self, batch: ForwardBatch) -> FloatArray:
        decoder = self._decoder
        hidden = self._input_embeds(batch)
        if self._position_embedding is not None:
            rows = batch.positions + decoder.first_position
            hidden += self._position_embedding.rows_array(rows.tolist())
        angles = decoder.angles(batch.spans)
        self._model.forward(hidden, angles, _chunk_table(batch), batch.page_tables)
        hidden *= decoder.final_scale
        return hidden

    def logits(self, hidden: FloatArray) -> Logits:
        decoder = self._decoder
        if self._lm_head is None:
            with torch.inference_mode():
                inputs = torch.from_numpy(hidden).to(decoder.lm_head.weight.dtype)
                return CpuLogits(reference.logits(decoder, inputs).numpy())

        logits = self._lm_head.multiply_array(hidden)
        if self._lm_head_bias is not None:
            logits += self._lm_head_bias
        if decoder.logit_softcap:
            np.tanh(logits * (decoder.logit_scale / decoder.logit_softcap), out=logits)
            logits *= decoder.logit_softcap
        elif decoder.logit_scale != 1:
            logits *= decoder.logit_scale
        return CpuLogits(logits)

    def to_numpy(self, hidden: FloatArray) -> FloatArray:
        return hidden.copy()

    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            buffer[:, target] = buffer[:, source]

    def _input_embeds(self, batch: ForwardBatch) -> FloatArray:
        """Return a new array, which the kernels turn into the hidden states in place."""
        decoder = self._decoder
        if batch.input_embeds is not None:
            if batch.input_embeds.shape != (batch.num_tokens, decoder.hidden_size):
                raise ValueError("the input embeddings need one row of hidden_size for each token")
            return np.array(batch.input_embeds, np.float32, order="C")
        token_ids = batch.token_ids.tolist()
        if decoder.embedding.forward is None:
            embeds = self._embedding.rows_array(token_ids)
        else:
            with torch.inference_mode(), decoder.activate_adapters(batch.adapters.tolist()):
                embeds = decoder.embedding.forward(torch.tensor(token_ids)).float().numpy()
        embeds *= decoder.embedding_scale
        return embeds


def _allocate(spec: BufferSpec, num_pages: int) -> Bytes:
    """Return a buffer of the shape [KV heads, pages, bytes]. It takes no memory until written."""
    memory = anonymous_memory(num_pages * PAGE_SIZE * spec.bytes_per_token, huge=False)
    return memory.reshape(spec.num_kv_heads, num_pages, -1)


def _chunk_table(batch: ForwardBatch) -> Int32Array:
    """Return the chunks as an array of the C kernels' `tw_chunk`."""
    rows = []
    for index, chunk in enumerate(batch.chunks):
        first_row = batch.first_rows[index]
        table_offset = batch.table_offsets[index]
        rows.append((first_row, chunk.size, chunk.start, table_offset, chunk.sequence.adapter))
    return np.array(rows, np.int32)
