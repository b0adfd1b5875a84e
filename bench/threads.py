"""Trace the C kernels' tasks, and work out how evenly many cores could share them.

The kernels plan their tasks for the given number of threads, but one thread runs them all, so that
each is timed undisturbed. Each phase's tasks are then dealt out on paper, each to the first
free thread. The result shows barriers and imbalance. It leaves out the memory's bandwidth and
the cost of a barrier, so it is no measurement of a larger machine.
"""

import argparse
import ctypes
import heapq
from collections import Counter
from dataclasses import dataclass

from worker import ModelWorker
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.engine.runner import Runner
from worker.kernels.library import Kernels
from worker.kernels.structures import Trace, TraceEvent
from worker.kv_cache.page_pool import pages_for
from worker.options import DEFAULT_MODEL
from worker.runners.backends.native.backend import NativeBackend
from worker.runners.fused import FusedRunner
from worker.sequence import SequenceInfo

_THREAD_COUNTS = (2, 16, 64)
_MAX_EVENTS = 2_000_000
_REPEATS = 3  # A task counts with the least of its times, which leaves out interruptions.
# Each step has so many sequences, each with so many new tokens, which end at this position.
_STEPS = {
    "decode at 256": (1, 1, 256),
    "decode at 4,000": (1, 1, 4000),
    "16 decodes at 256": (16, 1, 256),
    "prefill of 256": (1, 256, 256),
}
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@ctypes.CFUNCTYPE(None, _Body, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _launch_one_thread(body, team, _threads, _flags):  # type: ignore[no-untyped-def]
    body(team)


@dataclass
class Phase:
    """A phase is the tasks between two barriers."""

    function: str
    task_ns: list[int]

    def span_ns(self, num_threads: int) -> int:
        """Return the time until the last task ends, if each goes to the first free thread."""
        free_at = [0] * num_threads
        for nanoseconds in self.task_ns:
            heapq.heapreplace(free_at, free_at[0] + nanoseconds)
        return max(free_at)


def trace_phases(
    runner: Runner, kernels: Kernels, batch: ForwardBatch, num_threads: int
) -> list[Phase]:
    """Run a step as it would be planned for so many threads, and return its phases."""
    context = kernels.context
    usual = (context.launch, context.threads)
    events = (TraceEvent * _MAX_EVENTS)()
    trace = Trace(events=events, capacity=_MAX_EVENTS)
    context.launch = ctypes.cast(_launch_one_thread, ctypes.c_void_p).value
    context.threads = num_threads
    context.trace = ctypes.pointer(trace)
    try:
        runner.run(batch).logits.numpy()
    finally:
        context.trace = None
        context.launch, context.threads = usual
    phases: list[Phase] = []
    for event in events[: min(trace.num_events, _MAX_EVENTS)]:
        if event.task == 0:
            phases.append(Phase(event.function.decode(), []))
        phases[-1].task_ns.append(event.end_ns - event.start_ns)
    return phases


def kernels_of(runner: Runner) -> Kernels:
    if not isinstance(runner, FusedRunner) or not isinstance(runner.backend, NativeBackend):
        raise SystemExit("The model does not run in the C kernels.")
    return runner.backend.kernels


def make_step(runner: Runner, num_sequences: int, size: int, end: int) -> ForwardBatch:
    num_groups = len(runner.traits.cache_layout.groups) if runner.traits.cache_layout else 0
    chunks = []
    for index in range(num_sequences):
        pages = range(index * pages_for(end), (index + 1) * pages_for(end))
        tokens = [(100 + 37 * index + 11 * position) % 256 for position in range(end)]
        tables = page_tables_on(pages, num_groups)
        chunks.append(Chunk.of(SequenceInfo(tokens), end - size, end, tables, state_slot=index))
    return ForwardBatch(tuple(chunks))


def _report(name: str, runs: list[list[Phase]], num_threads: int) -> None:
    phases = []
    for repeats in zip(*runs, strict=True):
        times = zip(*(phase.task_ns for phase in repeats), strict=True)
        phases.append(Phase(repeats[0].function, [min(task_times) for task_times in times]))
    work = sum(sum(phase.task_ns) for phase in phases)
    span = sum(phase.span_ns(num_threads) for phase in phases)
    idle: Counter[str] = Counter()
    for phase in phases:
        idle[phase.function] += phase.span_ns(num_threads) - sum(phase.task_ns) // num_threads
    waits = ", ".join(f"{function} {ns / span:.0%}" for function, ns in idle.most_common(3))
    print(
        f"{name:<18} {num_threads:>2} threads: {len(phases)} barriers, speed-up {work / span:.1f}, "
        f"threads busy {work / span / num_threads:.0%}; idle in {waits}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="int4")
    arguments = parser.parse_args()
    with ModelWorker(arguments.model_path, arguments.dtype, "cpu", max_model_len=4096) as worker:
        runner = worker.engine.runner
        kernels = kernels_of(runner)
        for name, shape in _STEPS.items():
            batch = make_step(runner, *shape)
            for num_threads in _THREAD_COUNTS:
                runs = [trace_phases(runner, kernels, batch, num_threads) for _ in range(_REPEATS)]
                _report(name, runs, num_threads)


if __name__ == "__main__":
    main()
