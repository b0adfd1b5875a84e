"""The Triton kernels beside plain torch, over seeded random shapes, page tables and features."""

import os
import random
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tests.worker.gpu.conftest import GPU
from tests.worker.gpu.parts import RECURRENT_KINDS, random_decoder, random_recurrent_decoder
from worker.runners.backends.torch.kernel_selection import KernelTrials

pytest.importorskip("triton")
from worker.runners.backends.triton import attention as triton_attention
from worker.runners.backends.triton import elementwise as triton_rows
from worker.runners.backends.triton import recurrent as triton_recurrent

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("seed", range(30))
def test_the_small_operations(seed):
    trials = KernelTrials(random_decoder(seed, DTYPES[seed % 3], GPU))
    trials.add_norm(triton_rows.add_norm)
    trials.activate(triton_rows.activate)
    trials.rope_and_store_kv(triton_rows.rope_and_store_kv)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(every=3)
def test_attention(seed, monkeypatch):
    dice = random.Random(seed)
    cores = dice.choice([1, 4, 16])  # so that keys are split in many ways, and not at all
    monkeypatch.setattr(triton_attention, "_cores", lambda _: cores)
    starts = [dice.choice([0, 15, 16, dice.randrange(40), dice.randrange(420)]) for _ in range(3)]
    spans = [(start, start + dice.choice([1, 1, 2, dice.randrange(1, 20)])) for start in starts]
    spans += [(dice.randrange(20), 90)] * (seed % 8 == 0)
    trials = KernelTrials(random_decoder(seed, DTYPES[seed % 3], GPU))
    trials.attention(triton_attention.PagedAttention, spans)


@pytest.mark.parametrize("cores", [1, 16])
@pytest.mark.parametrize("dim", [512, 576])
def test_attention_over_heads_that_are_cut_into_slices(dim, cores, monkeypatch):
    monkeypatch.setattr(triton_attention, "_cores", lambda _: cores)
    decoder = random_decoder(0, torch.float32, GPU, kv=2, group=2, dim=dim, window=0)
    KernelTrials(decoder).attention(triton_attention.PagedAttention, [(140, 141), (17, 20)])


@pytest.mark.parametrize("dim", [10, 576, 128, 512])
@pytest.mark.sweep(every=3)
def test_an_int8_cache(dim, monkeypatch):
    monkeypatch.setattr(triton_attention, "_cores", lambda _: 4)
    decoder = random_decoder(dim, DTYPES[dim % 3], GPU, kv=2, group=2, dim=dim)
    trials = KernelTrials(decoder, has_int8_cache=True)
    trials.rope_and_store_kv(triton_rows.rope_and_store_kv)
    trials.attention(triton_attention.PagedAttention, [(140, 141), (17, 20)])


@pytest.mark.parametrize("kind", RECURRENT_KINDS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(every=2)
def test_recurrence(seed, kind):
    trials = KernelTrials(random_recurrent_decoder(seed, DTYPES[seed % 3], GPU, kind))
    assert trials.recurrent_mixers
    trials.recurrence(triton_recurrent.ParallelRecurrence)


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.sweep(every=3)
def test_every_kernel_compiles_and_fits(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    arguments = [sys.executable, "-m", "tests.worker.gpu.compiling", str(capability)]
    subprocess.run(arguments, cwd=ROOT, env=environment, check=True)
