"""This module runs the reference implementation over the torch backend's paged caches."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from worker.kernels.transfer import upload
from worker.kv_cache.spec import KVCacheLayout
from worker.model import reference
from worker.model.reference.kv_cache import to_rows
from worker.model.spec import Attention, Decoder, LatentAttention, Recurrent
from worker.runners.backends.torch.caches import TorchCaches
from worker.runners.backends.torch.device_batch import StepInputs
from worker.runners.backends.torch.kernel_selection import LayerAttention, SelectedKernels
from worker.runners.backends.torch.recurrent import RecurrentMetadata, RecurrentRun


class StepOutputs(NamedTuple):
    """A step's outputs are its hidden states, and what is needed to commit its drafts."""

    hidden_states: Tensor
    # If the step may have drafts, this has what each recurrent layer projected, by its index.
    draft_log: dict[int, Tensor]


class TorchForward:
    """This class computes one step after another. It is `reference.CachedMixers` for each."""

    def __init__(
        self, decoder: Decoder, layout: KVCacheLayout, caches: TorchCaches, kernels: SelectedKernels
    ) -> None:
        self._decoder = decoder
        self._layout = layout
        self._caches = caches
        self._kernels = kernels
        # These are the two halves of each latent attention's `kv_up`, by the index of its layer.
        self._kv_up: dict[int, list[Tensor]] = {}
        for index, layer in enumerate(decoder.layers):
            if isinstance(layer.mixer, LatentAttention):
                halves = reference.kv_up_by_head(layer.mixer)
                self._kv_up[index] = [half.to(decoder.embedding.weight.dtype) for half in halves]

        # The rest belongs to the current step.
        self._inputs: StepInputs = {}
        self._ops = kernels.operations
        self._attentions: dict[tuple[torch.device, int], LayerAttention] = {}
        self._draft_log: dict[int, Tensor] = {}
        self._draft_buffers: dict[int, Tensor] = {}

    def __call__(
        self,
        inputs: StepInputs,
        move: reference.Move = reference.TORCH_OPERATIONS.move,
        draft_buffers: dict[int, Tensor] | None = None,
    ) -> StepOutputs:
        """Run one step. The capture of a CUDA graph gives the last two arguments.

        The draft log then lies in those buffers, which all the graphs share.
        """
        decoder = self._decoder
        weight = decoder.embedding.weight
        first = inputs[weight.device]
        input_embeds = None
        if first.batch.input_embeds is not None:
            input_embeds = torch.tensor(first.batch.input_embeds).to(weight.device, weight.dtype)
        images = None
        if rows := first.batch.image_rows:
            indices, embeds, *addends = upload(
                [rows.rows, rows.embeds, *rows.layer_addends], weight.device
            )
            images = reference.ImageTensors(indices, embeds, addends)
        adapted: AbstractContextManager[object] = nullcontext()
        if decoder.adapters:
            row_ids = {device: batch.adapters for device, batch in inputs.items()}
            adapted = decoder.adapters.activate_from_tensors(row_ids)

        self._inputs = inputs
        self._ops = replace(self._kernels.operations, move=move)
        self._draft_buffers = draft_buffers or {}
        try:
            with adapted:
                hidden = reference.hidden_states(
                    decoder,
                    first.token_ids,
                    first.positions,
                    self,
                    self._ops,
                    input_embeds=input_embeds,
                    images=images,
                )
            return StepOutputs(hidden, self._draft_log)
        finally:  # The step's masks and index tensors may be large.
            self._inputs = {}
            self._attentions = {}
            self._draft_log = {}

    def advance_states(self, runs: list[RecurrentRun], draft_log: dict[int, Tensor]) -> None:
        """Run the recurrences again over the accepted tokens of drafts, and keep the states."""
        metadata = {}
        for layer_index, projected in draft_log.items():
            mixer = self._decoder.layers[layer_index].mixer
            assert isinstance(mixer, Recurrent)
            states = self._caches.states[layer_index]
            if states.device not in metadata:
                metadata[states.device] = RecurrentMetadata.upload(runs, states.device)
            self._kernels.recurrence(mixer, projected, states, metadata[states.device])

    def attend(self, layer_index: int, attention: Attention, qkv_outputs: list[Tensor]) -> Tensor:
        ops = self._ops
        cache = self._caches.kv[layer_index]
        # With KV sharing, the cache may lie on an earlier GPU than the layer.
        layer_device = qkv_outputs[0].device
        all_angles = self._inputs[layer_device].angles
        angles = reference.layer_angles(self._decoder, attention, all_angles)
        if attention.kv_source is None:
            queries, keys, values = reference.split_heads(attention, qkv_outputs, ops.norm)
            slots = self._slots(layer_index)
            queries = ops.rope_and_store_kv(attention, queries, keys, values, angles, cache, slots)
        else:
            queries = reference.split_queries(attention, qkv_outputs, ops.norm)
            queries = reference.rotate(attention, queries, angles)
        queries = reference.scale_queries(self._decoder, attention, queries, all_angles)
        [queries] = ops.move([queries], cache.device)
        [output] = ops.move([self._attend_to_cache(layer_index, attention, queries)], layer_device)
        return output

    def attend_latent(
        self, layer_index: int, latent: LatentAttention, down_outputs: list[Tensor]
    ) -> Tensor:
        """Compute the absorbed form, in which the cached latents are never expanded."""
        cache = self._caches.kv[layer_index]
        key_up, value_up = self._kv_up[layer_index]
        all_angles = self._inputs[cache.device].angles
        angles = reference.layer_angles(self._decoder, latent.absorbed, all_angles)
        normalize = self._ops.norm
        queries, vectors = reference.latent_inputs(latent, down_outputs, angles, normalize)
        cache.index_copy_(1, self._slots(layer_index), to_rows(vectors[None, :, None], cache.dtype))

        absorbed = torch.einsum("thn,hnr->thr", queries[..., : latent.nope_dim], key_up)
        queries = torch.cat([absorbed, queries[..., latent.nope_dim :]], -1)
        results = self._attend_to_cache(layer_index, latent.absorbed, queries).view(queries.shape)
        return torch.einsum("thr,hvr->thv", results[..., : latent.rank], value_up).flatten(1)

    def recur(self, layer_index: int, mixer: Recurrent, projected: Tensor) -> Tensor:
        states = self._caches.states[layer_index]
        inputs = self._inputs[states.device]
        # A graph is captured once for steps with and without drafts, so every decode is logged.
        if inputs.batch.is_decode_only or any(chunk.has_draft for chunk in inputs.batch.chunks):
            if layer_index in self._draft_buffers:
                projected = self._draft_buffers[layer_index][: len(projected)].copy_(projected)
            self._draft_log[layer_index] = projected
        return self._kernels.recurrence(mixer, projected, states, inputs.recurrent)

    def _group_of(self, layer_index: int) -> int:
        placement = self._layout.placements[layer_index]
        assert placement is not None
        return placement.group

    def _slots(self, layer_index: int) -> Tensor:
        inputs = self._inputs[self._caches.kv[layer_index].device]
        return inputs.attention[self._group_of(layer_index)].slots

    def _attend_to_cache(self, layer_index: int, attention: Attention, queries: Tensor) -> Tensor:
        cache = self._caches.kv[layer_index]
        group = self._group_of(layer_index)
        if (cache.device, group) not in self._attentions:
            metadata = self._inputs[cache.device].attention[group]
            self._attentions[cache.device, group] = self._kernels.attention(metadata)
        return self._attentions[cache.device, group](attention, queries, cache)
