"""Start-up takes the Triton matmul only where it is right, and faster than the plain one."""

from dataclasses import replace

import pytest
import torch

from bench.gpu.decoders import FLOATS, DecoderBuilder, Limits, Shape, build_runner
from bench.gpu.random_codes import random_codes
from tests.worker.gpu.conftest import GPU, pretend_only
from worker.model import reference
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.runners.backends.torch import cuda_graphs
from worker.runners.backends.torch.comparison import require_close
from worker.runners.backends.torch.matmul_selection import (
    EXPERTS_CHECK,
    MATMUL_CHECK,
    MatmulSelector,
)

pytest.importorskip("triton")
from worker.runners.backends.triton import experts, matmul, nibbles

pytestmark = [pytest.mark.slow, pretend_only]

HALF = torch.float16


@pytest.fixture(autouse=True)
def fast_matmul(gpus):
    gpus.matmul_cost = 0.1
    with torch.inference_mode():
        yield


def coded_matrix(name, num_outputs=24, num_inputs=256):
    return CodedMatrix(random_codes(name, num_outputs, num_inputs), torch.device(GPU), HALF)


def select(matrices, max_rows=8):
    selector = MatmulSelector(HALF, max_rows, as_graph=True)
    selector.select_for_matrices(matrices)
    [check] = selector.checks
    return check


def num_launches(gpus, action):
    gpus.events.clear()
    action()
    return sum(kind == "launch" for kind, _ in gpus.events)


def inputs(num_rows, width=256):
    return torch.randn(num_rows, width).to(GPU, HALF)


def slow_down(monkeypatch, gpus, kernel_class, is_slow):
    sound = kernel_class.__call__

    def call(self, x, *arguments):
        gpus.clock += 10_000 * is_slow(len(x))
        return sound(self, x, *arguments)

    monkeypatch.setattr(kernel_class, "__call__", call)


def test_each_range_of_rows_takes_the_faster_matmul(gpus, monkeypatch):
    slow_down(monkeypatch, gpus, matmul.Matmul, lambda rows: rows in (2, 16))
    matrix = coded_matrix("Q4_0")
    check = select([matrix], max_rows=16)
    assert check.passed
    assert check.detail == (
        "of 1 matrices, in use for 1 up to 1 rows, 0 up to 2 rows, 1 up to 8 rows, 0 up to 16 rows"
    )
    for rows, uses_triton in {0: False, 1: True, 2: False, 3: True, 9: False, 17: False}.items():
        x = inputs(rows)
        assert bool(num_launches(gpus, lambda x=x: matrix.multiply(x))) == uses_triton, rows


def test_a_changed_weight_does_not_keep_its_old_matmul():
    matrix = Nf4Matrix.from_floats(inputs(24), HALF)
    assert select([matrix], max_rows=1).passed
    matrix.assign(2 * inputs(24))
    x = inputs(1)
    require_close(matrix.multiply(x), x @ matrix.rows(torch.arange(24)).T, 0.01)


def test_projections_of_one_format_share_a_launch(gpus):
    """A Q4_K_M file keeps v in another type than q and k."""
    decoder = DecoderBuilder(Shape("Q4_0", num_layers=1), HALF, [GPU]).build()
    [layer] = decoder.layers
    q, k, v = layer.mixer.qkv
    v = replace(v, weight=PackedTensor(coded_matrix("Q8_0", 32, 64), HALF, transposed=False))
    layer = replace(layer, mixer=replace(layer.mixer, qkv=(q, k, v)))
    x = inputs(1, 64)
    expected = torch.cat(reference.project_all((q, k, v), x), 1)

    selector = MatmulSelector(HALF, 1, as_graph=True)
    ops = selector.select_for_decoder(replace(decoder, layers=(layer,)), reference.TORCH_OPERATIONS)
    assert num_launches(gpus, lambda: ops.project_all((q, k, v), x)) == 2
    assert num_launches(gpus, lambda: ops.project_all(layer.mlp.up, x)) == 1
    require_close(torch.cat(ops.project_all((q, k, v), x), 1), expected, 0.01)


def swap_nibbles(monkeypatch):
    sound = nibbles._look_up
    monkeypatch.setattr(nibbles, "_look_up", lambda high_first: sound(not high_first))
    monkeypatch.setattr(nibbles, "dequantizing_ptx", nibbles.dequantizing_ptx.__wrapped__)


def drop_a_split(monkeypatch):
    sound = matmul._sum_splits

    class Faulty:
        def __getitem__(self, grid):
            return lambda *a, **k: sound[grid](*a[:-1], a[-1] - 1, **k)

    monkeypatch.setattr(matmul, "_sum_splits", Faulty())
    launches = matmul.Matmul.launches
    monkeypatch.setattr(
        matmul.Matmul, "launches", lambda *a: [launches(*a)[0]._replace(num_splits=2)]
    )


@pytest.mark.parametrize("plant", [swap_nibbles, drop_a_split])
def test_a_wrong_matmul_leaves_every_matrix_to_the_plain_one(monkeypatch, plant):
    plant(monkeypatch)
    matrices = [coded_matrix("int8", num_inputs=512), coded_matrix("NF4", num_inputs=512)]
    check = select(matrices, max_rows=1)
    assert (check.name, check.passed) == (MATMUL_CHECK, False)
    assert "relative L2 error" in check.detail
    assert [matrix.fast_matmul for matrix in matrices] == [None, None]


def checks_with_experts():
    decoder = DecoderBuilder(Shape(FLOATS, num_layers=1, num_experts=3), HALF, [GPU]).build()
    _, checks = build_runner(decoder, Limits(max_rows=4, context_length=16, num_pages=4))
    return {check.name: check for check in checks}


def test_wrong_routing_leaves_the_experts_to_the_plain_loop(monkeypatch):
    sound = experts.sort_pairs
    monkeypatch.setattr(experts, "sort_pairs", lambda ids, *sizes: sound(ids.flip(1), *sizes))
    checks = checks_with_experts()
    failed = [name for name, check in checks.items() if not check.passed]
    assert failed == [EXPERTS_CHECK, cuda_graphs.CHECK_NAME]


def test_graphs_end_where_the_plain_loop_over_experts_is_faster(gpus, monkeypatch):
    slow_down(monkeypatch, gpus, experts.GroupedExperts, lambda rows: rows > 2)
    checks = checks_with_experts()
    assert checks[EXPERTS_CHECK].detail == "in use up to 2 rows"
    assert checks[cuda_graphs.CHECK_NAME].detail == "for 1, 2 rows"
