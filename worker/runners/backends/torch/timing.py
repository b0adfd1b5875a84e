"""This module times work on a GPU."""

import time
from collections.abc import Callable

import torch

_REPEATS = 2
# A head start is given in clock cycles. No GPU has more than this in a second.
_CYCLES_PER_SECOND = 3e9


def gpu_seconds(action: Callable[[], object], device: torch.device, *, as_graph: bool) -> float:
    """Return how long an action takes, after a first run that compiles its kernels.

    With `as_graph`, the host queues all the kernels before the GPU starts on them. The time is then
    what a CUDA graph would take. A real graph is not used, because freeing one also frees the
    workspace of cuBLAS, which graphs that were captured earlier still use.
    """
    with torch.cuda.device(device):
        _run(action, head_start=0)
        seconds, launch_seconds = _run(action, head_start=0)
        for _ in range(_REPEATS):
            again, _ = _run(action, head_start=launch_seconds if as_graph else 0)
            seconds = min(seconds, again)
    return seconds


def _run(action: Callable[[], object], head_start: float) -> tuple[float, float]:
    """Return the seconds that the GPU took, and those that the host took to launch the work."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    if head_start:
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
    start.record()
    launches_started_at = time.perf_counter()
    action()
    launch_seconds = time.perf_counter() - launches_started_at
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000, launch_seconds
