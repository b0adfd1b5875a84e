"""Experts and recurrent layers run in CUDA graphs, with padding, drafts and several GPUs."""

from collections import Counter

import pytest
import torch

from bench.gpu.decoders import FLOATS, DecoderBuilder, Limits, Shape, build_runner, require_passed
from tests.worker.gpu.conftest import GPU, REAL, needs_two, pretend_only
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.runners.backends.torch import device_batch
from worker.runners.backends.torch.comparison import require_close
from worker.runners.backends.torch.recurrent import recurrent_runs
from worker.sequence import SequenceInfo

pytestmark = pytest.mark.slow

HYBRID_WITH_EXPERTS = Shape(FLOATS, num_experts=3, is_hybrid=True)
LIMITS = Limits(max_rows=4, context_length=16, num_pages=4)


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def backend_on(*devices, shape=HYBRID_WITH_EXPERTS):
    runner, checks = build_runner(DecoderBuilder(shape, torch.float32, devices).build(), LIMITS)
    require_passed(checks)
    return runner.backend


def chunk(slot, start, token_ids, is_decode=True):
    return Chunk(
        SequenceInfo([0] * (start + 1)),
        start,
        tuple(token_ids),
        page_tables_on([slot]),
        num_logits=len(token_ids) if is_decode else 1,
        is_decode=is_decode,
        state_slot=slot,
    )


def run_script(backend):
    """Return the hidden states of some steps. Slot 0, which padding also names, is in use."""
    results = []

    def step(*chunks):
        results.append(backend.hidden_states(ForwardBatch(chunks)).cpu().clone())

    step(chunk(0, 0, [5, 6], is_decode=False), chunk(1, 0, [7], is_decode=False))
    step(chunk(1, 1, [8, 9, 10]))  # A draft, in a batch that is padded to four rows.
    backend.commit_drafts([2])
    step(chunk(0, 2, [11]), chunk(1, 3, [12]))
    return torch.cat(results)


def test_a_hybrid_with_experts_decodes_in_one_replay(gpus):
    backend = backend_on(GPU)
    require_close(run_script(backend), run_script(backend_on("cpu")), 1e-4)
    if not REAL:
        gpus.events.clear()
        backend.hidden_states(ForwardBatch((chunk(0, 3, [13]),)))
        assert Counter(kind for kind, _ in gpus.events) == {"in": 1, "replay": 1}


@needs_two
def test_each_gpu_has_graphs_for_its_own_layers(gpus):
    backend = backend_on("cuda:1", "cuda:0")
    require_close(run_script(backend), run_script(backend_on("cpu")), 1e-4)
    if not REAL:
        gpus.events.clear()
        backend.hidden_states(ForwardBatch((chunk(0, 3, [13]),)))
        assert Counter(kind for kind, _ in gpus.events) == {"in": 2, "replay": 3, "across": 4}


@pretend_only
def test_padding_that_wrote_to_a_state_would_be_noticed(monkeypatch):
    monkeypatch.setattr(device_batch, "recurrent_runs", lambda batch, _: recurrent_runs(batch))
    backend = backend_on(GPU, shape=Shape(FLOATS, num_layers=1, is_hybrid=True))
    plain = backend_on("cpu", shape=Shape(FLOATS, num_layers=1, is_hybrid=True))
    with pytest.raises(ValueError, match="relative L2 error"):
        require_close(run_script(backend), run_script(plain), 1e-4)
