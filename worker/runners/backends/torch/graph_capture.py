"""A CUDA graph belongs to one GPU, so a forward over several is captured in pieces.

The capture cuts the forward wherever a tensor crosses to another GPU. A replay then alternates
between graphs and those copies. On one GPU there is a single graph.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor


class GraphMemory:
    """This holds what all the graphs of a model share: a stream and a memory pool on each GPU."""

    def __init__(self, devices: list[torch.device]) -> None:
        self.streams = {device: torch.cuda.Stream(device) for device in devices}
        # Freeing any graph frees cuBLAS's workspace, which the others use. So failed ones stay too.
        self.all_graphs: list[torch.cuda.CUDAGraph] = []
        self.start_new_pools()

    def start_new_pools(self) -> None:
        # Steps never overlap, so the graphs share memory. The smaller ones fit in the largest's.
        self.pools = {device: torch.cuda.graph_pool_handle() for device in self.streams}

    @contextlib.contextmanager
    def on_capture_streams(self) -> Iterator[None]:
        """Switch every GPU to its capture stream. A failed capture would not switch back."""
        with contextlib.ExitStack() as stack:
            for device, stream in self.streams.items():
                usual_stream = torch.cuda.current_stream(device)
                stream.wait_stream(usual_stream)
                stack.callback(usual_stream.wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            yield


class PiecewiseGraph:
    """This is one captured forward."""

    def __init__(self, memory: GraphMemory) -> None:
        self._memory = memory
        self._pieces: list[Callable[[], object]] = []
        self._open_capture = contextlib.ExitStack()

    @contextlib.contextmanager
    def capturing(self, first_device: torch.device) -> Iterator[None]:
        """Capture a forward, which must use `move` to reach any other GPU."""
        with self._open_capture:
            self._begin_graph(first_device)
            yield

    def move(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """End the current graph, copy the tensors to a GPU, and begin a graph on that one."""
        if all(tensor.device == device for tensor in tensors):
            return tensors
        self._open_capture.close()
        copies = []
        for tensor in tensors:
            copy = tensor.to(device, copy=True)
            self._pieces.append(partial(copy.copy_, tensor, non_blocking=True))
            copies.append(copy)
        self._begin_graph(device)
        return copies

    def replay(self) -> None:
        """Queue all the pieces. torch orders a copy between GPUs with the streams of both."""
        for piece in self._pieces:
            piece()

    def _begin_graph(self, device: torch.device) -> None:
        graph = torch.cuda.CUDAGraph()
        memory = self._memory
        memory.all_graphs.append(graph)
        self._pieces.append(graph.replay)
        self._open_capture.enter_context(torch.cuda.device(device))
        self._open_capture.enter_context(
            torch.cuda.graph(graph, memory.pools[device], memory.streams[device], "thread_local")
        )
