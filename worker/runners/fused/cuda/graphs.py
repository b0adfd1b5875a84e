"""Decode steps of a fixed shape, replayed as CUDA graphs where that works."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from worker.errors import summary
from worker.runners.fused.cuda.inputs import StepInputs

log = logging.getLogger(__name__)

Forward = Callable[[StepInputs], Tensor]
Replay = Callable[[], Tensor]
Capture = Callable[[Forward, StepInputs], Replay]


class StaticSteps:
    """Keeps input buffers for each shape, and a recording of the forward over them.

    Each recording is compared with an eager run before it is used. One that fails or differs
    ends recording for good. A step rewrites the same cache slots, so running it twice is harmless.
    """

    def __init__(self, forward: Forward, device: torch.device, capture: Capture | None) -> None:
        self._forward = forward
        self._device = device
        self._capture = capture
        self._buffers: dict[torch.Size, StepInputs] = {}
        self._replays: dict[torch.Size, Replay] = {}

    def run(self, inputs: StepInputs) -> Tensor:
        """The result is valid until the next call."""
        shape = inputs.spans[0].slots.shape
        if shape in self._buffers:
            for buffer, value in zip(self._buffers[shape].tensors(), inputs.tensors(), strict=True):
                buffer.copy_(value)
        else:
            self._buffers[shape] = inputs.to(self._device)
        if shape in self._replays:
            return self._replays[shape]()
        eager = self._forward(self._buffers[shape])
        if self._capture and bool(eager.isfinite().all()):
            self._record(self._capture, shape, eager)
        return eager

    def _record(self, capture: Capture, shape: torch.Size, eager: Tensor) -> None:
        try:
            replay = capture(self._forward, self._buffers[shape])
            if (replay() - eager).float().norm() <= 0.01 * eager.float().norm():
                self._replays[shape] = replay
                return
            problem = "a graph differs from the eager step"
        except Exception as error:
            problem = f"capture failed ({summary(error)})"
        log.warning("Running without CUDA graphs, because %s", problem)
        self._capture, self._replays = None, {}
        self._forward(self._buffers[shape])  # the replay may have spoilt this step's cache slots


def cuda_capture(device: torch.device) -> Capture:
    pool = torch.cuda.graph_pool_handle()  # steps never overlap, so all graphs share their memory
    stream = torch.cuda.Stream(device)

    def capture(forward: Forward, inputs: StepInputs) -> Replay:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            forward(inputs)  # libraries set up their per-stream state on first use
        graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), recording:  # a failed capture does not restore the stream
            output = forward(inputs)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture
