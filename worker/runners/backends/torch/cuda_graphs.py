"""Decode steps run as CUDA graphs. One is captured at start-up for each of a few batch sizes."""

import logging
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch
from worker.errors import is_device_lost, summarize_error
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import CacheGroup
from worker.model import reference
from worker.model.spec import Decoder, Recurrent
from worker.runners.backends.torch.device_batch import StagedBatch, StepInputs
from worker.runners.backends.torch.forward import StepOutputs, TorchForward
from worker.runners.backends.torch.graph_capture import GraphMemory, PiecewiseGraph
from worker.runners.checks import Check
from worker.sequence import SequenceInfo

log = logging.getLogger(__name__)

CHECK_NAME = "CUDA graphs = eager steps"
_TOLERANCE = 0.01  # This is relative to the norm of the hidden states.
_PAGE_TABLE_ENTRY_BYTES = 4


class CapturedGraph(NamedTuple):
    """This is one captured step, with the tensors to which each replay writes its results."""

    graph: PiecewiseGraph
    outputs: StepOutputs


def graph_batch_sizes(max_rows: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, max_rows, 128)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class CudaGraphs:
    """This class captures and replays the CUDA graphs of decode steps.

    All graphs read their inputs from one buffer on each GPU.
    A batch is padded to the next larger graph.
    """

    NUM_PAGES = 2  # A capture uses only these, so it may happen while sequences are running.

    def __init__(
        self,
        decoder: Decoder,
        groups: tuple[CacheGroup, ...],
        forward: TorchForward,
        first_page: int,
    ) -> None:
        self.captured: dict[int, CapturedGraph] = {}
        self._decoder = decoder
        self._groups = groups
        self._forward = forward
        self._devices = reference.decoder_devices(decoder)
        self._first_page = first_page
        self._padding = self._uncached_decode((0,), page=0)

    def capture(self, max_rows: int, max_pages_per_row: int) -> Check:
        """Capture every size, and leave out any that fails or differs from an eager step."""
        fixed_bytes = StagedBatch(
            self._decoder, self._groups, self._probe_batch(max_rows, page=0)
        ).nbytes
        table_bytes = _PAGE_TABLE_ENTRY_BYTES * max_rows * max_pages_per_row * len(self._groups)
        self._buffers = {}
        for device in self._devices:
            size = fixed_bytes + table_bytes
            self._buffers[device] = torch.empty(size, dtype=torch.uint8, device=device)
        self._draft_buffers = self._allocate_draft_buffers(max_rows)
        self._memory = GraphMemory(self._devices)
        return self._capture_sizes(graph_batch_sizes(max_rows))

    def recapture(self, decoder: Decoder, forward: TorchForward) -> None:
        """Replace the graphs with those of another decoder over the same caches."""
        self._decoder = decoder
        self._forward = forward
        sizes = sorted(self.captured)
        self.captured = {}
        self._capture_sizes(sizes)

    def _capture_sizes(self, sizes: list[int]) -> Check:
        problems = []
        for size in reversed(sizes):
            try:
                self.captured[size] = self._capture_size(size)
            except Exception as error:
                if is_device_lost(error):
                    raise
                problems.append(f"none for {size} rows ({summarize_error(error)})")
                log.warning("CUDA graphs: %s", problems[-1])
                self._memory.start_new_pools()  # The failure may have left the old ones in use.

        details = problems[:1]
        if self.captured:
            details.insert(0, f"for {', '.join(map(str, sorted(self.captured)))} rows")
        return Check(CHECK_NAME, not problems, "; ".join(details))

    def replay(self, batch: ForwardBatch) -> tuple[StepInputs, StepOutputs] | None:
        """Return a step's tensors, valid until the next call, or None if no graph fits."""
        num_rows = batch.num_tokens
        size = min((size for size in self.captured if size >= num_rows), default=None)
        has_embeds = batch.input_embeds is not None or batch.image_rows is not None
        if size is None or not batch.is_decode_only or has_embeds:
            return None
        num_padding = size - num_rows
        if num_padding:
            batch = ForwardBatch(batch.chunks + (self._padding,) * num_padding)
        inputs = self._upload(batch, num_padding)
        graph, outputs = self.captured[size]
        graph.replay()
        return inputs, StepOutputs(outputs.hidden_states[:num_rows], outputs.draft_log)

    def _upload(self, batch: ForwardBatch, num_padding: int = 0) -> StepInputs:
        staged = StagedBatch(self._decoder, self._groups, batch, num_padding)
        return {device: staged.upload(device, buffer) for device, buffer in self._buffers.items()}

    def _upload_probe(self, num_rows: int, page: int) -> StepInputs:
        batch = self._probe_batch(num_rows, page)
        return self._upload(batch, num_padding=len(batch.chunks))  # Padding changes no state.

    def _allocate_draft_buffers(self, max_rows: int) -> dict[int, Tensor]:
        dtype = self._decoder.embedding.weight.dtype
        buffers = {}
        for index, layer in enumerate(self._decoder.layers):
            if isinstance(layer.mixer, Recurrent):
                width = sum(projection.out_features for projection in layer.mixer.inputs)
                device = reference.mixer_device(layer.mixer)
                buffers[index] = torch.empty(max_rows, width, dtype=dtype, device=device)
        return buffers

    def _capture_size(self, size: int) -> CapturedGraph:
        inputs = self._upload_probe(size, page=0)
        graph = PiecewiseGraph(self._memory)
        with self._memory.on_capture_streams():
            self._forward(inputs)  # Libraries set up their state for a stream on first use.
            with graph.capturing(self._devices[0]):
                outputs = self._forward(inputs, graph.move, self._draft_buffers)

        # The graph is checked on other tokens and another page than it was captured with.
        inputs = self._upload_probe(size, page=1)
        graph.replay()
        replayed = outputs.hidden_states.float().clone()
        eager = self._forward(inputs).hidden_states.float()
        if not (replayed - eager).norm() <= _TOLERANCE * eager.norm():
            raise ValueError("it differs from the eager step")
        return CapturedGraph(graph, outputs)

    def _probe_batch(self, num_rows: int, page: int) -> ForwardBatch:
        """Return a batch of decodes with drafts, whose tokens and lengths depend on `page`."""
        vocab_size = self._decoder.embedding.out_features
        token_ids = tuple((7 * index + page) % vocab_size for index in range(PAGE_SIZE))
        chunk_size = PAGE_SIZE // (page + 1)
        chunks = []
        for first_row in range(0, num_rows, chunk_size):
            size = min(chunk_size, num_rows - first_row)
            chunks.append(self._uncached_decode(token_ids[:size], page))
        return ForwardBatch(tuple(chunks))

    def _uncached_decode(self, token_ids: tuple[int, ...], page: int) -> Chunk:
        """Return a decode at position 0. Each layer reads only what it has just written.

        All groups can therefore use the same page.
        """
        return Chunk(
            SequenceInfo([token_ids[0]]),
            start=0,
            token_ids=token_ids,
            page_tables=(array("i", [self._first_page + page]),) * len(self._groups),
            num_logits=len(token_ids),
            is_decode=True,
        )
