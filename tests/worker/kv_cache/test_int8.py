"""An int8 KV cache takes about half of the memory, and changes the logits little."""

import pytest
import torch

from tests.served_logits import served_logits
from tests.support import SMOL, ids_of, save_tiny, staggered, start
from worker.model.reference import kv_cache
from worker.runners.checks import mean_kl


def bytes_per_token(worker):
    layout = worker.engine.runner.traits.cache_layout
    return layout.bytes_per_slot * len(layout.groups)


@pytest.mark.parametrize("head_dim", [10, 64, 576])
def test_rows_keep_their_values_and_their_nans(head_dim):
    torch.manual_seed(0)
    vectors = torch.randn(4, head_dim) * torch.tensor([[1e-3], [50], [0], [1]])
    vectors[3, -1] = torch.nan
    rows = kv_cache.to_rows(vectors, torch.int8)
    assert rows.shape == (4, kv_cache.row_size(head_dim, torch.int8))
    restored = kv_cache.from_rows(rows, head_dim, torch.float32)
    assert ((restored - vectors).abs() <= vectors.abs().amax(1, keepdim=True) / 250)[:3].all()
    assert restored[3, -1].isnan()


@pytest.mark.slow
@pytest.mark.extended
def test_a_real_model_loses_little(load):
    plain = load(SMOL, "bfloat16", startup_checks=False)
    compact = load(SMOL, "bfloat16", kv_cache_dtype="int8")
    assert (plain.info.kv_cache_dtype, compact.info.kv_cache_dtype) == ("float16", "int8")
    assert bytes_per_token(compact) <= 0.55 * bytes_per_token(plain)
    texts = [plain.client.tokenize(kv_cache.__doc__)]
    assert 0 < mean_kl(served_logits(plain, texts), served_logits(compact, texts)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family", ["deepseek-ai/DeepSeek-V3", "google/gemma-4-E2B-it"])
@pytest.mark.sweep(every=3)
def test_latent_shared_and_window_caches_take_it(load, published, family, kernels):
    options = {"kernels": kernels, "max_model_len": 200}
    worker = load(published(family), kv_cache_dtype="int8", **options)
    assert worker.info.kv_cache_dtype == "int8"
    assert all(check.passed for check in worker.info.checks)
    if kernels == "auto":
        prompts = [list(range(20, 70)), [5], list(range(20, 60))]
        together = list(map(ids_of, staggered(worker, prompts, [30] * 3)))
        assert together == [ids_of(start(worker, p, 30, cache_salt=str(p))) for p in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["auto", "generic"])
def test_a_model_that_it_cannot_serve_well_keeps_its_usual_cache(load, tmp_path, caplog, runner):
    folder, model = save_tiny(tmp_path, "qwen2", rope_parameters={"rope_theta": 1e12})
    for layer in model.model.layers:  # This channel of the keys hardly turns, and drowns the rest.
        layer.self_attn.k_proj.bias.data[7::16] = 300
        layer.self_attn.q_proj.weight.data[7::8] = 0
    model.save_pretrained(folder)
    worker = load(folder, kv_cache_dtype="int8", runner=runner)
    assert worker.info.kv_cache_dtype == ("float32" if runner == "auto" else None)
    assert "Ignoring --kv-cache-dtype int8" in caplog.text
