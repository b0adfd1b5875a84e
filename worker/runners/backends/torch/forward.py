"""This module runs the reference implementation over the torch backend's paged caches."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from worker.kv_cache.spec import KVCacheLayout
from worker.model import reference
from worker.model.reference.kv_cache import to_rows
from worker.model.spec import Attention, Decoder, LatentAttention, Recurrent
from worker.runners.backends.torch.caches import TorchCaches
from worker.runners.backends.torch.device_batch import DeviceBatch, StagedBatch
from worker.runners.backends.torch.kernel_selection import LayerAttention, SelectedKernels
from worker.runners.backends.torch.recurrent import LayerRecurrence, RecurrentRun, recurrent_runs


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

        # The rest belongs to the current step. Each device gets its inputs at their first use.
        self._inputs_by_device: dict[torch.device, DeviceBatch] = {}
        self._attentions: dict[tuple[torch.device, int], LayerAttention] = {}
        self._recurrences: dict[torch.device, LayerRecurrence] = {}
        self._runs: list[RecurrentRun] = []
        # If the step has drafts, this keeps what each recurrent layer projected, by its index.
        self._draft_log: dict[int, tuple[Recurrent, Tensor]] = {}

    def __call__(self, inputs: DeviceBatch) -> Tensor:
        decoder = self._decoder
        self._inputs_by_device = {inputs.token_ids.device: inputs}
        self._attentions = {}
        self._recurrences = {}
        self._runs = recurrent_runs(inputs.batch) if self._caches.states else []
        self._draft_log = {}

        input_embeds = None
        if inputs.batch.input_embeds is not None:
            weight = decoder.embedding.weight
            input_embeds = torch.tensor(inputs.batch.input_embeds).to(weight.device, weight.dtype)
        adapted: AbstractContextManager[object] = nullcontext()
        if decoder.adapters:
            adapted = decoder.adapters.activate_from_tensor(inputs.adapters)
        try:
            with adapted:
                return reference.hidden_states(
                    decoder,
                    inputs.token_ids,
                    inputs.positions,
                    self,
                    self._kernels.operations,
                    input_embeds=input_embeds,
                )
        finally:  # The step's masks and index tensors may be large.
            self._inputs_by_device = {}
            self._attentions = {}

    def commit_drafts(self, num_accepted: list[int]) -> None:
        """Run the recurrences again over the accepted tokens, and this time keep the states."""
        draft_runs = [run for run in self._runs if not run.updates_state]
        self._runs = []
        for run, count in zip(draft_runs, num_accepted, strict=True):
            if count > 0:
                self._runs.append(run._replace(num_tokens=count, updates_state=True))
        self._recurrences = {}
        if self._runs:
            for layer_index, (mixer, projected) in self._draft_log.items():
                self.recur(layer_index, mixer, projected)
        self._draft_log = {}

    def attend(self, layer_index: int, attention: Attention, qkv_outputs: list[Tensor]) -> Tensor:
        ops = self._kernels.operations
        cache = self._caches.kv[layer_index]
        # With KV sharing, the cache may lie on an earlier GPU than the layer.
        layer_device = qkv_outputs[0].device
        all_angles = self._inputs_on(layer_device).angles
        angles = reference.layer_angles(self._decoder, attention, all_angles)
        if attention.kv_source is None:
            queries, keys, values = reference.split_heads(attention, qkv_outputs, ops.norm)
            slots = self._slots(layer_index)
            queries = ops.rope_and_store_kv(attention, queries, keys, values, angles, cache, slots)
        else:
            queries = reference.split_queries(attention, qkv_outputs, ops.norm)
            queries = reference.rotate(attention, queries, angles)
        queries = reference.scale_queries(self._decoder, attention, queries, all_angles)
        return self._attend_to_cache(layer_index, attention, queries.to(cache.device)).to(
            layer_device
        )

    def attend_latent(
        self, layer_index: int, latent: LatentAttention, down_outputs: list[Tensor]
    ) -> Tensor:
        """Compute the absorbed form, in which the cached latents are never expanded."""
        cache = self._caches.kv[layer_index]
        key_up, value_up = self._kv_up[layer_index]
        all_angles = self._inputs_on(cache.device).angles
        angles = reference.layer_angles(self._decoder, latent.absorbed, all_angles)
        normalize = self._kernels.operations.norm
        queries, vectors = reference.latent_inputs(latent, down_outputs, angles, normalize)
        cache.index_copy_(1, self._slots(layer_index), to_rows(vectors[None, :, None], cache.dtype))

        absorbed = torch.einsum("thn,hnr->thr", queries[..., : latent.nope_dim], key_up)
        queries = torch.cat([absorbed, queries[..., latent.nope_dim :]], -1)
        results = self._attend_to_cache(layer_index, latent.absorbed, queries).view(queries.shape)
        return torch.einsum("thr,hvr->thv", results[..., : latent.rank], value_up).flatten(1)

    def recur(self, layer_index: int, mixer: Recurrent, projected: Tensor) -> Tensor:
        states = self._caches.states[layer_index]
        if not all(run.updates_state for run in self._runs):
            self._draft_log[layer_index] = (mixer, projected)
        if states.device not in self._recurrences:
            self._recurrences[states.device] = self._kernels.recurrence(self._runs, states.device)
        return self._recurrences[states.device](mixer, projected, states)

    def _inputs_on(self, device: torch.device) -> DeviceBatch:
        if device not in self._inputs_by_device:
            batch = next(iter(self._inputs_by_device.values())).batch
            staged = StagedBatch(self._decoder, self._layout.groups, batch)
            self._inputs_by_device[device] = staged.upload(device)
        return self._inputs_by_device[device]

    def _group_of(self, layer_index: int) -> int:
        placement = self._layout.placements[layer_index]
        assert placement is not None
        return placement.group

    def _slots(self, layer_index: int) -> Tensor:
        inputs = self._inputs_on(self._caches.kv[layer_index].device)
        return inputs.attention[self._group_of(layer_index)].slots

    def _attend_to_cache(self, layer_index: int, attention: Attention, queries: Tensor) -> Tensor:
        cache = self._caches.kv[layer_index]
        group = self._group_of(layer_index)
        if (cache.device, group) not in self._attentions:
            metadata = self._inputs_on(cache.device).attention[group]
            self._attentions[cache.device, group] = self._kernels.attention(metadata)
        return self._attentions[cache.device, group](attention, queries, cache)
