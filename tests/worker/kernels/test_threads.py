"""A trace shows that a step's work is cut finely enough for many threads."""

import pytest

from bench.threads import kernels_of, make_step, trace_phases
from tests.support import save_tiny


def task_counts(worker, function, step, num_threads):
    runner = worker.engine.runner
    phases = trace_phases(runner, kernels_of(runner), make_step(runner, *step), num_threads)
    assert all(nanoseconds >= 0 for phase in phases for nanoseconds in phase.task_ns)
    return [len(phase.task_ns) for phase in phases if phase.function == function]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"num_local_experts": 16, "num_experts_per_tok": 8, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("experts"), "mixtral", **sizes)[0]


@pytest.mark.slow
def test_a_decode_has_a_task_for_each_tile_and_each_segment_of_keys(load, experts):
    worker = load(experts, "int4", startup_checks=False)
    # These are q, k and v, the output, the router, and all eight experts' two matrices at once.
    matmuls = task_counts(worker, "tw_grouped_matmul", (1, 1, 100), num_threads=64)
    assert matmuls[:5] == [8, 4, 1, 8 * 16, 8 * 4]
    # There are four heads, and four segments, which are then merged.
    assert task_counts(worker, "tw_attend", (1, 1, 2000), num_threads=64) == [16, 4]
