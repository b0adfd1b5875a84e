"""The torch backend runs the reference implementation, with whichever kernels were selected."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch
from worker.kv_cache.spec import KVCacheLayout
from worker.model import reference
from worker.model.spec import Attention, Decoder, LinearAttention, map_parts
from worker.runners.backends.torch.caches import TorchCaches
from worker.runners.backends.torch.cuda_graphs import CudaGraphs
from worker.runners.backends.torch.device_batch import StagedBatch
from worker.runners.backends.torch.forward import TorchForward
from worker.runners.backends.torch.kernel_selection import SelectedKernels
from worker.sampling.gpu import LogitsFactory, UploadedParams
from worker.sampling.metadata import Logits
from worker.sampling.params import FloatArray


def with_constants_on_devices(decoder: Decoder) -> Decoder:
    """Copy the spec's own tensors, such as ALiBi's slopes, to their layers' devices."""

    @functools.cache  # Layers share an attention mask only if they share their slopes.
    def copy_to(values: Tensor, device: torch.device) -> Tensor:
        return values.to(device)

    def move_slopes(attention: Attention) -> Attention:
        if attention.alibi_slopes is None:
            return attention
        slopes = copy_to(attention.alibi_slopes, reference.mixer_device(attention))
        return replace(attention, alibi_slopes=slopes)

    def move_columns(mixer: LinearAttention) -> LinearAttention:
        device = reference.mixer_device(mixer)
        return replace(
            mixer,
            conv_columns=mixer.conv_columns.to(device),
            gate_columns=mixer.gate_columns.to(device),
            a_columns=mixer.a_columns.to(device),
            b_columns=None if mixer.b_columns is None else mixer.b_columns.to(device),
        )

    decoder = map_parts(decoder, Attention, move_slopes)
    return map_parts(decoder, LinearAttention, move_columns)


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
        num_state_slots: int,
        kernels: SelectedKernels,
        make_logits: LogitsFactory,
    ) -> None:
        self.layout = layout
        self._decoder = decoder
        self._make_logits = make_logits
        self._device: torch.device = decoder.embedding.weight.device
        # One page more is for the rows that pad a batch to the size of a CUDA graph.
        self._caches = TorchCaches(decoder, layout, num_pages + 1, num_state_slots)
        self._token_params: UploadedParams | None = None
        self._forward = TorchForward(decoder, layout, self._caches, kernels)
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
        self._caches.copy_page(source, target)

    @torch.inference_mode()
    def copy_state(self, source: int, target: int) -> None:
        self._caches.copy_state(source, target)

    @torch.inference_mode()
    def commit_drafts(self, num_accepted: list[int]) -> None:
        self._forward.commit_drafts(num_accepted)
