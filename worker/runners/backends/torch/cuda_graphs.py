"""Decode steps as CUDA graphs: one for each of a few batch sizes, all captured at start-up."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.errors import is_device_lost, summary
from worker.kernels.transfer import packed_bytes
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model.spec import Decoder
from worker.runners.backends.torch.device_batch import DeviceBatch, Layout
from worker.runners.checks import Check

log = logging.getLogger(__name__)

CHECK = "CUDA graphs = eager steps"
Forward = Callable[[DeviceBatch], Tensor]


def batch_sizes(most: int) -> list[int]:
    steps = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, most, 128))
    return [*(size for size in steps if size < most), most]


class CudaGraphs:
    """All of them read their inputs from one buffer. Rows that pad a batch use a spare page."""

    def __init__(self, d: Decoder, forward: Forward, spare_page: int) -> None:
        self._d, self._forward, self._spare_page = d, forward, spare_page
        self._device = d.embedding.weight.device
        self.recorded: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # Failed ones too: freeing any graph frees cuBLAS's workspace, which the others use.
        self._kept: list[torch.cuda.CUDAGraph] = []

    def capture(self, rows: int, pages_per_row: int) -> Check:
        """A size that fails, or differs from an eager step, is left out."""
        size = packed_bytes(Layout(self._d, self._probe(rows, 0)).arrays)
        self._buffer = torch.empty(
            size + 4 * rows * pages_per_row, dtype=torch.uint8, device=self._device
        )
        self._stream = torch.cuda.Stream(self._device)
        self._pool = torch.cuda.graph_pool_handle()  # steps never overlap, so they share memory
        problems = []
        for size in reversed(batch_sizes(rows)):  # the smaller ones fit in the first one's memory
            try:
                self.recorded[size] = self._record(size)
            except Exception as error:
                if is_device_lost(error):
                    raise
                problems.append(f"none for {size} rows ({summary(error)})")
                log.warning("CUDA graphs: %s", problems[-1])
                self._pool = torch.cuda.graph_pool_handle()  # the failure may have left it in use
        sizes = [f"for {', '.join(map(str, sorted(self.recorded)))} rows"] * bool(self.recorded)
        return Check(CHECK, not problems, "; ".join(sizes + problems[:1]))

    def run(self, chunks: list[Chunk]) -> tuple[Tensor, DeviceBatch] | None:
        """The hidden states, valid until the next call; or None, if no graph serves this step."""
        rows = sum(chunk.size for chunk in chunks)
        size = min((size for size in self.recorded if size >= rows), default=0)
        if not size or not all(chunk.decodes for chunk in chunks):
            return None
        padding = Chunk(Sequence([0], pages=[self._spare_page]), 0, 1)
        inputs = self._send(chunks + [padding] * (size - rows))
        graph, hidden = self.recorded[size]
        graph.replay()
        return hidden[:rows], inputs

    def _send(self, chunks: list[Chunk]) -> DeviceBatch:
        return Layout(self._d, chunks).send(self._device, self._buffer)

    def _record(self, size: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        inputs, graph = self._send(self._probe(size, 0)), torch.cuda.CUDAGraph()
        self._kept.append(graph)
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):  # a failed capture does not restore the stream
                self._forward(inputs)  # libraries set up their state for a stream on first use
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    hidden = self._forward(inputs)
        finally:
            usual.wait_stream(self._stream)
        inputs = self._send(self._probe(size, 1))  # other tokens and pages than it was made with
        graph.replay()
        replayed, eager = hidden.float().clone(), self._forward(inputs).float()
        if not (replayed - eager).norm() <= 0.01 * eager.norm():
            raise ValueError("it differs from the eager step")
        return graph, hidden

    def _probe(self, rows: int, page: int) -> list[Chunk]:
        """Decodes that need nothing cached: a first token, and a draft after it."""
        draft = tuple((7 * at + page) % self._d.embedding.out_features for at in range(PAGE_SIZE))
        sequence = Sequence([draft[0]], pages=[page])
        longest = PAGE_SIZE >> page
        sizes = (min(longest, rows - first) for first in range(0, rows, longest))
        return [Chunk(sequence, 0, size, draft[1:size]) for size in sizes]
