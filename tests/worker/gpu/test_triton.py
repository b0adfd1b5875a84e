"""The Triton kernels beside plain torch, over seeded random shapes, page tables and features."""

import os
import random
import subprocess
import sys
from dataclasses import replace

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
def test_attention(seed, pretend_card):
    dice = random.Random(seed)
    cores = dice.choice([1, 4, 16])  # so that keys are split in many ways, and not at all
    pretend_card(cores, capability=(7, 5) if seed % 4 == 1 else (8, 0))
    starts = [dice.choice([0, 15, 16, dice.randrange(40), dice.randrange(420)]) for _ in range(3)]
    spans = [(start, start + dice.choice([1, 1, 2, dice.randrange(1, 20)])) for start in starts]
    spans += [(dice.randrange(20), 90)] * (seed % 8 == 0)
    trials = KernelTrials(random_decoder(seed, DTYPES[seed % 3], GPU))
    trials.attention(triton_attention.PagedAttention, spans)


@pytest.mark.parametrize(("window", "cores"), [(0, 1), (24, 16)])
def test_the_tokens_of_an_image_see_each_other_both_ways(window, cores, pretend_card, monkeypatch):
    pretend_card(cores)
    trials = KernelTrials(random_decoder(0, torch.float32, GPU, kv=1, group=2, window=window))
    upload = trials._upload
    positions = torch.arange(110, 190, device=GPU)
    last_keys = torch.where((positions >= 115) & (positions < 185), 184, positions)

    def upload_with_an_image(batch, attention):
        inputs = upload(batch, attention)
        metadata = replace(inputs.attention[0], last_visible_keys=torch.stack([last_keys] * 2))
        return replace(inputs, attention=(metadata,))

    monkeypatch.setattr(trials, "_upload", upload_with_an_image)
    trials.attention(triton_attention.PagedAttention, [(110, 190)])


@pytest.mark.parametrize("cores", [1, 16])
@pytest.mark.parametrize("dim", [512, 576])
def test_attention_over_heads_that_are_cut_into_slices(dim, cores, pretend_card):
    pretend_card(cores)
    decoder = random_decoder(0, torch.float32, GPU, kv=2, group=2, dim=dim, window=0)
    KernelTrials(decoder).attention(triton_attention.PagedAttention, [(140, 141), (17, 20)])


@pytest.mark.parametrize("dim", [10, 576, 128, 512])
@pytest.mark.sweep(every=3)
def test_an_int8_cache(dim, pretend_card):
    pretend_card(4)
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
    trials.recurrence(triton_recurrent.recur)


def compile_for(architecture, what, folder):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    arguments = [sys.executable, "-m", "tests.worker.gpu.compiling", str(architecture), what]
    subprocess.run(arguments, cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
@pytest.mark.sweep(every=6)
def test_the_main_job_compiles_without_spills(architecture, tmp_path):
    compile_for(architecture, "the main job", tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_every_kernel_compiles_without_spills(architecture, tmp_path):
    compile_for(architecture, "everything", tmp_path)
