"""What only a CUDA device can show. `make test-gpu` runs these and a benchmark."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.quality import own_logits, passages, served_logits, with_exact_nf4
from tests.old_code import recipes
from tests.support import SMOL, engine_of, ids_of, save_tiny, staggered, start
from tests.worker.runners.test_runners import FUSED, GENERIC, assert_matches
from worker.runners.checks import mean_kl

pytestmark = pytest.mark.gpu
LAST = f"cuda:{torch.cuda.device_count() - 1}"


@pytest.mark.parametrize("name", [*FUSED, *GENERIC])
def test_float32_matches_generate(load, tmp_path, name):
    kind, values = {**FUSED, **GENERIC}[name]
    folder, model = save_tiny(tmp_path, kind, **values)
    assert_matches(load(folder, device=LAST, max_step_tokens=32), model)


@pytest.mark.parametrize("name", ["baichuan", "internlm2", "glm4", "phi"])
def test_old_code(load, old_checkpoint, name):
    worker = load(old_checkpoint(name), device=LAST)
    results = staggered(worker, recipes.PROMPTS, [recipes.NEW_TOKENS] * 3)
    assert list(map(ids_of, results)) == recipes.recorded()[name]["outputs"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int4"])
def test_each_dtype_is_fused_captured_and_close(load, dtype):
    worker = load(SMOL, dtype, LAST)
    assert worker.info.runner == "fused"
    assert bool(engine_of(worker).runner.backend.static._replays) == (dtype != "int8")
    assert "Paris" in "".join(event.text for event in start(worker, "The capital of France is", 8))
    texts = passages(SMOL, 2, 128)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = own_logits(with_exact_nf4(model) if dtype == "int4" else model, texts)
    assert mean_kl(expected, served_logits(worker, texts)) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_layers_over_two_gpus(load, tmp_path, runner):
    folder, model = save_tiny(tmp_path, "llama", num_hidden_layers=6)
    before = torch.cuda.memory_allocated(0)
    worker = load(folder, device="cuda:1,cuda:0", runner=runner)
    assert torch.cuda.memory_allocated(0) > before
    assert_matches(worker, model)
