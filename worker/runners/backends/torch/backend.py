"""The torch backend runs the reference implementation, with whichever kernels were selected."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch
from worker.kv_cache.page_pool import pages_for
from worker.kv_cache.spec import KVCacheLayout
from worker.model import reference
from worker.model.spec import Attention, Decoder, LinearAttention, MoE, find_parts, map_parts
from worker.runners.backends.torch.attention import GatheredAttention
from worker.runners.backends.torch.caches import TorchCaches
from worker.runners.backends.torch.cuda_graphs import CHECK_NAME, CudaGraphs
from worker.runners.backends.torch.device_batch import StagedBatch
from worker.runners.backends.torch.forward import TorchForward
from worker.runners.backends.torch.kernel_selection import SelectedKernels
from worker.runners.backends.torch.matmul_selection import ExpertKernels
from worker.runners.backends.torch.recurrent import recur_sequentially, recurrent_runs
from worker.runners.checks import Check
from worker.runners.probes import PROBE_PAGES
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
        self._kernels = kernels
        self._make_logits = make_logits
        self._devices = reference.decoder_devices(decoder)
        # The CUDA graphs have pages of their own, for their checks and for rows that pad a batch.
        self._caches = TorchCaches(
            decoder, layout, num_pages + CudaGraphs.NUM_PAGES, num_state_slots
        )
        self._token_params: UploadedParams | None = None
        self._last_batch = ForwardBatch(())
        self._draft_log: dict[int, Tensor] = {}
        self._forward = TorchForward(decoder, layout, self._caches, kernels)
        self.graphs = CudaGraphs(decoder, layout.groups, self._forward, first_page=num_pages)

    def replace_decoder(self, decoder: Decoder) -> None:
        self._decoder = with_constants_on_devices(decoder)
        self._forward = TorchForward(self._decoder, self.layout, self._caches, self._kernels)
        self.graphs.recapture(self._decoder, self._forward)

    def capture_graphs(self, max_rows: int, context_length: int) -> Check:
        """Capture steps of up to so many decodes, unless a plain kernel is in the way."""
        if obstacle := self._obstacle_to_graphs():
            return Check(CHECK_NAME, False, f"not tried: {obstacle}")
        if isinstance(experts := self._kernels.operations.grouped_experts, ExpertKernels):
            max_rows = int(min(max_rows, experts.max_rows))
        return self.graphs.capture(max_rows, PROBE_PAGES + pages_for(context_length))

    def _obstacle_to_graphs(self) -> str | None:
        kernels = self._kernels
        if kernels.attention is GatheredAttention:
            return "plain attention has a shape for each length"
        if find_parts(self._decoder, MoE) and kernels.operations.grouped_experts is None:
            return "the plain loop over experts waits for the host"
        if self._decoder.is_recurrent and kernels.recurrence is recur_sequentially:
            return "the plain recurrence has a loop for each sequence"
        return None

    @torch.inference_mode()
    def hidden_states(self, batch: ForwardBatch) -> Tensor:
        self._draft_log = {}
        if replayed := self.graphs.replay(batch):
            inputs, outputs = replayed
        else:
            staged = StagedBatch(self._decoder, self.layout.groups, batch)
            inputs = {device: staged.upload(device) for device in self._devices}
            outputs = self._forward(inputs)
        # The calls of `logits` and of `commit_drafts` need these next.
        self._token_params = inputs[self._devices[0]].token_params
        self._last_batch = batch
        self._draft_log = outputs.draft_log
        return outputs.hidden_states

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
        draft_runs = [run for run in recurrent_runs(self._last_batch) if not run.updates_state]
        accepted_runs = []
        for run, count in zip(draft_runs, num_accepted, strict=True):
            if count > 0:
                accepted_runs.append(run._replace(num_tokens=count, updates_state=True))
        if accepted_runs:
            self._forward.advance_states(accepted_runs, self._draft_log)
