"""Decode steps run as CUDA graphs. One is captured at start-up for each of a few batch sizes."""

import logging
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch
from worker.errors import is_device_lost, summarize_error
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.spec import CacheGroup
from worker.model.spec import Decoder
from worker.runners.backends.torch.device_batch import DeviceBatch, StagedBatch
from worker.runners.checks import Check
from worker.sequence import SequenceInfo

log = logging.getLogger(__name__)

CHECK_NAME = "CUDA graphs = eager steps"
_TOLERANCE = 0.01  # This is relative to the norm of the hidden states.
_PAGE_TABLE_ENTRY_BYTES = 4


class CapturedGraph(NamedTuple):
    """This is one CUDA graph, with the tensor to which each replay writes its result."""

    graph: torch.cuda.CUDAGraph
    hidden_states: Tensor


def graph_batch_sizes(max_rows: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, max_rows, 128)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class CudaGraphs:
    """This class captures and replays the CUDA graphs of decode steps.

    All graphs read their inputs from one buffer. A batch is padded to the next larger graph.
    """

    def __init__(
        self,
        decoder: Decoder,
        groups: tuple[CacheGroup, ...],
        forward: Callable[[DeviceBatch], Tensor],
        padding_page: int,
    ) -> None:
        self.captured: dict[int, CapturedGraph] = {}
        self._decoder = decoder
        self._groups = groups
        self._forward = forward
        self._device = decoder.embedding.weight.device
        self._padding = self._uncached_decode((0,), padding_page)
        # Freeing any graph frees cuBLAS's workspace, which the others use. So failed ones stay too.
        self._all_graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, max_rows: int, max_pages_per_row: int) -> Check:
        """Capture every size, and leave out any that fails or differs from an eager step."""
        fixed_bytes = self._stage(self._probe_batch(max_rows, page=0)).nbytes
        table_bytes = _PAGE_TABLE_ENTRY_BYTES * max_rows * max_pages_per_row * len(self._groups)
        self._buffer = torch.empty(
            fixed_bytes + table_bytes, dtype=torch.uint8, device=self._device
        )
        self._stream = torch.cuda.Stream(self._device)
        # Steps never overlap, so the graphs share memory. The smaller ones fit in the largest's.
        self._pool = torch.cuda.graph_pool_handle()
        problems = []
        for size in reversed(graph_batch_sizes(max_rows)):
            try:
                self.captured[size] = self._capture_size(size)
            except Exception as error:
                if is_device_lost(error):
                    raise
                problems.append(f"none for {size} rows ({summarize_error(error)})")
                log.warning("CUDA graphs: %s", problems[-1])
                self._pool = torch.cuda.graph_pool_handle()  # The failure may have left it in use.

        details = problems[:1]
        if self.captured:
            details.insert(0, f"for {', '.join(map(str, sorted(self.captured)))} rows")
        return Check(CHECK_NAME, not problems, "; ".join(details))

    def replay(self, batch: ForwardBatch) -> tuple[Tensor, DeviceBatch] | None:
        """Return the hidden states, valid until the next call, or None if no graph fits."""
        num_rows = batch.num_tokens
        size = min((size for size in self.captured if size >= num_rows), default=None)
        if size is None or not batch.is_decode_only or batch.input_embeds is not None:
            return None
        if size > num_rows:
            batch = ForwardBatch(batch.chunks + (self._padding,) * (size - num_rows))
        inputs = self._upload(batch)
        graph, hidden = self.captured[size]
        graph.replay()
        return hidden[:num_rows], inputs

    def _stage(self, batch: ForwardBatch) -> StagedBatch:
        return StagedBatch(self._decoder, self._groups, batch)

    def _upload(self, batch: ForwardBatch) -> DeviceBatch:
        return self._stage(batch).upload(self._device, self._buffer)

    def _capture_size(self, size: int) -> CapturedGraph:
        inputs = self._upload(self._probe_batch(size, page=0))
        graph = torch.cuda.CUDAGraph()
        self._all_graphs.append(graph)
        usual_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual_stream)
        try:
            # A failed capture does not restore the stream, so this outer context has to.
            with torch.cuda.stream(self._stream):
                self._forward(inputs)  # Libraries set up their state for a stream on first use.
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    hidden = self._forward(inputs)
        finally:
            usual_stream.wait_stream(self._stream)

        # The graph is checked on other tokens and another page than it was captured with.
        inputs = self._upload(self._probe_batch(size, page=1))
        graph.replay()
        replayed = hidden.float().clone()
        eager = self._forward(inputs).float()
        if not (replayed - eager).norm() <= _TOLERANCE * eager.norm():
            raise ValueError("it differs from the eager step")
        return CapturedGraph(graph, hidden)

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
            page_tables=(array("i", [page]),) * len(self._groups),
            num_logits=len(token_ids),
            is_decode=True,
        )
