"""Planted faults. Each piece must fall back alone, and the pretend GPUs must notice the rest."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.support import Tap, ids_of, save_tiny, start
from tests.worker.gpu.conftest import GPU, pretend_only
from tests.worker.gpu.test_serving import (
    GRAPHS,
    NARROW,
    PIECES,
    SAMPLER,
    assert_exact,
    assert_plain_step,
    failed,
)
from worker import LoadError
from worker.model import reference
from worker.runners.backends import triton as triton_kernels
from worker.runners.backends.torch import cuda_graphs
from worker.sampling import gpu as device_rows

pytest.importorskip("triton")
from worker.runners.backends.triton import attention as triton_attention
from worker.runners.backends.triton import elementwise as triton_rows

pytestmark = pytest.mark.slow

SMALL = {"max_batch_size": 2, "max_step_tokens": 8, "max_model_len": 32}
SMALL |= {"startup_checks": False, "speculation": False}


@pytest.fixture
def tiny(tmp_path):
    return save_tiny(tmp_path, "llama", num_hidden_layers=1, **NARROW)


def spoil(monkeypatch, owner, name, change):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(sound, *args))


FAULTS = {
    "norms": (triton_rows, "add_norm", lambda f, x, y, _, n: f(x, y, 1.0, n)),
    "activation": (triton_rows, "activate", lambda f, part, up: f(part, up[::-1])),
    "rotary": (triton_rows, "rope_and_store_kv", lambda f, *args: f(*args[:-1], args[-1] - 1)),
    "attention": (triton_attention, "_launch", lambda f, *a: f(*a[:5], a[5].flip(0), *a[6:])),
    "sampler": (device_rows, "_sample", lambda f, *args: f(*args[:-1], False)),
}


@pytest.mark.parametrize("piece", FAULTS)
@pytest.mark.sweep(every=3)
def test_a_wrong_piece_falls_back_alone(load, tiny, monkeypatch, caplog, piece):
    spoil(monkeypatch, *FAULTS[piece])
    worker = load(tiny[0], device=GPU, **SMALL)
    [name] = [name for name in (*PIECES, SAMPLER) if piece in name]
    assert failed(worker) == [name, *[GRAPHS] * (piece == "attention")]
    assert caplog.text.count("Using the plain path") == 1
    assert worker.info.runner == "fused"
    assert_exact(worker, tiny[1])


@pytest.mark.parametrize("lacking", ["Triton", "a C compiler"])
def test_without_its_tools_the_plain_path_serves(load, tiny, monkeypatch, lacking):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    if lacking == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        for module in (triton_rows, triton_attention):
            monkeypatch.delitem(sys.modules, module.__name__)
            monkeypatch.setattr(triton_kernels, module.__name__.rpartition(".")[2], module)
    else:
        monkeypatch.setattr(type(triton_rows._rope_and_store_kv), "run", launch)
    worker = load(tiny[0], device=GPU, **SMALL)
    assert (worker.info.runner, failed(worker)) == ("fused", [*PIECES, GRAPHS])
    assert_exact(worker, tiny[1])


@pytest.mark.parametrize("fault", ["stale inputs", "memory"])
@pytest.mark.sweep(every=2)
def test_a_failed_capture_costs_only_its_own_size(load, tiny, monkeypatch, fault):
    def record(sound, self, size):
        forward, first = self._forward, []

        def faulty(inputs, *capture):
            if fault == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            [(device, batch)] = inputs.items()
            if len(first) < 2:  # while it is captured
                first.append(batch.token_ids.clone())
                inputs = {device: replace(batch, token_ids=first[0])}
            return forward(inputs, *capture)

        self._forward = faulty if size == 2 else forward
        try:
            return sound(self, size)
        finally:
            self._forward = forward

    spoil(monkeypatch, cuda_graphs.CudaGraphs, "_capture_size", record)
    worker = load(tiny[0], device=GPU, **{**SMALL, "max_batch_size": 4})
    assert failed(worker) == [GRAPHS]
    assert sorted(worker.engine.runner.backend.graphs.captured) == [1, 4]
    assert len(worker.engine.runner.backend.graphs._memory.all_graphs) == 2 + (fault != "memory")
    assert_exact(worker, tiny[1])


def test_sequences_that_run_again_alone_keep_their_own_settings(load, tiny):
    def replies(worker):
        tap = Tap(worker)
        tap.hold()
        streams = [start(worker, [5 + n], 4, temperature=2, seed=n) for n in range(2)]
        tap.before = lambda chunks: 1 / (len(chunks) == 1)
        tap.release()
        return list(map(ids_of, streams))

    assert replies(load(tiny[0], device=GPU, **SMALL)) == replies(load(tiny[0]))


@pretend_only
def test_a_wait_inside_the_forward_is_noticed(load, tiny, monkeypatch):
    spoil(monkeypatch, reference.decoder, "project", lambda f, p, x: (x.sum().item(), f(p, x))[1])
    assert failed(load(tiny[0], device=GPU, **SMALL)) == [GRAPHS]


@pretend_only
def test_a_second_copy_is_noticed(load, gpus, tiny, monkeypatch):
    spoil(monkeypatch, device_rows.GpuLogits, "__init__", lambda f, rows, x, *_: f(rows, x))
    with pytest.raises(AssertionError, match="'in': 2"):
        assert_plain_step(load(tiny[0], device=GPU, **SMALL), gpus)


@pretend_only
def test_a_tensor_left_on_the_other_gpu_is_noticed(load, tmp_path, monkeypatch):
    monkeypatch.setattr(reference.decoder._ResidualStream, "move_to", lambda stream, device: None)
    with pytest.raises(LoadError, match=r"one device|pointer"):
        load(save_tiny(tmp_path, "llama", **NARROW)[0], device="cuda:0,cuda:1", **SMALL)
