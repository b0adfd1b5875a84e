"""The native backend runs all the layers of a step in one call into the C kernels, on the CPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from worker.engine.batch import Chunk, ForwardBatch, Int32Array
from worker.kernels.library import Kernels
from worker.kernels.structures import NO_DRAFT
from worker.kv_cache.spec import CacheSpec, KVCacheLayout, SharedCacheSpec
from worker.loading.plan import LoadPlan
from worker.model import reference
from worker.model.spec import Attention, Decoder
from worker.runners.backends.cache_specs import cache_dtype
from worker.runners.backends.native.caches import NativeCaches, native_cache_specs
from worker.runners.backends.native.lm_head import NativeLmHead
from worker.runners.backends.native.model import NativeBatch, NativeModel
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Logits
from worker.sampling.params import FloatArray

# Quantized matmuls use integer instructions, which do this many times the work of attention's.
_QUANTIZED_SPEEDUP = 4.0


class NativeBackend:
    """This backend runs the C kernels. Its activations are float32, whatever the weights are."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        layout: KVCacheLayout,
        num_pages: int,
        num_state_slots: int,
        plan: LoadPlan,
    ) -> None:
        self.layout = layout
        self.kernels = kernels
        self.attention_cost = _QUANTIZED_SPEEDUP if plan.weight_format.is_quantized else 1.0
        self._cache_dtype = cache_dtype(plan.kv_cache_dtype)
        specs = native_cache_specs(decoder, plan.kv_cache_dtype)
        self._caches = NativeCaches(specs, layout, num_pages, num_state_slots)
        self.replace_decoder(decoder)
        # Most of a prompt's tokens need only the layers up to the last that writes a cache. If that
        # has plain attention, they need only its keys and values.
        num_caching_layers = _num_caching_layers(specs)
        last_mixer = decoder.layers[num_caching_layers - 1].mixer
        self._stops_at_kv = num_caching_layers > 1 and isinstance(last_mixer, Attention)
        self._num_prompt_layers = num_caching_layers - self._stops_at_kv
        self._draft_chunks: list[Chunk] = []
        self._draft_log: FloatArray = np.empty((0, self._model.draft_log_width), np.float32)

    def replace_decoder(self, decoder: Decoder) -> None:
        self._model = NativeModel(decoder, self.kernels, self._caches.layers, self._cache_dtype)
        self._decoder = decoder
        self._embedding = self._model.weights.packed(decoder.embedding)
        self._position_embedding = None
        if decoder.position_embedding is not None:
            self._position_embedding = self._model.weights.packed(decoder.position_embedding)
        self._per_layer_table = None
        if decoder.per_layer_embedding is not None:
            self._per_layer_table = self._model.weights.packed(decoder.per_layer_embedding.table)
        # An lm_head with a forward of its own, such as a LoRA layer's, is computed in torch.
        self._lm_head = None
        if decoder.lm_head.forward is None:
            self._lm_head = NativeLmHead(decoder, self._model.weights.packed(decoder.lm_head))

    def hidden_states(self, batch: ForwardBatch) -> FloatArray:
        decoder = self._decoder
        hidden = self._input_embeds(batch)
        images = batch.image_rows
        if images is not None:
            hidden[images.rows] = images.embeds
        if self._position_embedding is not None:
            rows = batch.positions + decoder.first_position
            hidden += self._position_embedding.rows_array(rows.tolist())
        inputs = NativeBatch(
            hidden,
            decoder.angles(batch.spans),
            _chunk_table(batch.chunks, batch.table_offsets),
            batch.page_tables,
            self._per_layer_rows(batch),
            self._start_draft_log(batch),
            batch.last_visible_keys,
        )
        first_layer = 0
        if images is not None:
            for addend in images.layer_addends:
                self._model.forward(inputs, range(first_layer, first_layer + 1))
                hidden[images.rows] += addend
                first_layer += 1
        if (
            self._num_prompt_layers == len(decoder.layers)
            or first_layer >= self._num_prompt_layers
            or batch.is_decode_only
            or batch.return_hidden_states
        ):
            self._model.forward(inputs, range(first_layer, len(decoder.layers)))
        else:
            layers = range(first_layer, self._num_prompt_layers)
            self._model.forward(inputs, layers, self._stops_at_kv)
            self._run_remaining_layers(batch, inputs)
        if decoder.final_scale != 1:
            hidden *= decoder.final_scale
        return hidden

    def commit_drafts(self, num_accepted: list[int]) -> None:
        rows = []
        log_row = 0
        for chunk, count in zip(self._draft_chunks, num_accepted, strict=True):
            if count > 0:
                rows.append((log_row, count, chunk.start, 0, 0, chunk.state_slot, NO_DRAFT))
            log_row += chunk.size
        if rows:
            self._model.commit_drafts(self._draft_log[:log_row], np.array(rows, np.int32))

    def logits(self, hidden: FloatArray) -> Logits:
        decoder = self._decoder
        if self._lm_head is None:
            with torch.inference_mode():
                inputs = torch.from_numpy(hidden).to(decoder.lm_head.weight.dtype)
                return CpuLogits(reference.logits(decoder, inputs).numpy())
        return self._lm_head.logits(hidden)

    def to_numpy(self, hidden: FloatArray) -> FloatArray:
        return hidden.copy()

    def copy_page(self, source: int, target: int) -> None:
        self._caches.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self._caches.copy_state(source, target)

    def _run_remaining_layers(self, batch: ForwardBatch, inputs: NativeBatch) -> None:
        """Run the last layers, whose caches are written already, on only the rows that matter.

        With KV sharing, that spares most of a prompt's tokens more than half of the model.
        """
        tails = []
        rows: list[int] = []
        for chunk, end_row in zip(batch.chunks, batch.first_rows[1:], strict=True):
            size = max(1, chunk.num_logits)
            if chunk.prompt_logprobs is not None:
                size = chunk.size
            tails.append(replace(chunk, start=chunk.end - size, token_ids=chunk.token_ids[-size:]))
            rows.extend(range(end_row - size, end_row))
        per_layer_inputs = inputs.per_layer_inputs
        needed = NativeBatch(
            inputs.hidden[rows],
            inputs.angles[rows],
            _chunk_table(tails, batch.table_offsets),
            inputs.page_tables,
            None if per_layer_inputs is None else per_layer_inputs[rows],
        )
        self._model.forward(needed, range(self._num_prompt_layers, len(self._decoder.layers)))
        inputs.hidden[rows] = needed.hidden

    def _per_layer_rows(self, batch: ForwardBatch) -> FloatArray | None:
        embedding = self._decoder.per_layer_embedding
        if embedding is None or self._per_layer_table is None:
            return None
        rows = self._per_layer_table.rows_array(batch.token_ids.tolist())
        rows *= embedding.table_scale
        return rows

    def _start_draft_log(self, batch: ForwardBatch) -> FloatArray | None:
        """Return room for what the recurrent layers project from each token of a draft."""
        width = self._model.draft_log_width
        if width == 0:
            return None
        self._draft_chunks = [chunk for chunk in batch.chunks if chunk.has_draft]
        num_rows = sum(chunk.size for chunk in self._draft_chunks)
        if num_rows > len(self._draft_log):
            self._draft_log = np.empty((num_rows, width), np.float32)
        return self._draft_log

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
        if decoder.embedding_scale != 1:  # numpy would release the GIL to multiply by 1.
            embeds *= decoder.embedding_scale
        return embeds


def _num_caching_layers(specs: list[CacheSpec]) -> int:
    """Return the number of layers up to the last one that writes a cache, and at least 1."""
    count = len(specs)
    while count > 1 and isinstance(specs[count - 1], SharedCacheSpec | None):
        count -= 1
    return count


def _chunk_table(chunks: Sequence[Chunk], table_offsets: Sequence[int]) -> Int32Array:
    """Return the chunks as an array of the C kernels' `tw_chunk`."""
    rows = []
    first_row = 0
    num_draft_rows = 0
    for chunk, table_offset in zip(chunks, table_offsets, strict=False):
        draft_row = NO_DRAFT
        if chunk.has_draft:
            draft_row = num_draft_rows
            num_draft_rows += chunk.size
        adapter = chunk.sequence.adapter
        rows.append(
            (first_row, chunk.size, chunk.start, table_offset, adapter, chunk.state_slot, draft_row)
        )
        first_row += chunk.size
    return np.array(rows, np.int32)
