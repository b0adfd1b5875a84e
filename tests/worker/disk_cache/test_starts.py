"""A start from the disk cache skips the work, and serves the same bits as one without it."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.quantizers import gptq, quantize_checkpoint
from tests.served_logits import served_logits
from tests.support import save_tiny
from worker import ModelWorker
from worker.loading import model_cache
from worker.model.hf_forward import HfForward
from worker.model.tracing import structure
from worker.quantization.factory import MatrixFactory

pytestmark = pytest.mark.slow

ALL_WORK = {"create", "trace_structure", "reference_logits"}


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Return a function that starts a model, and returns its logits, its info and the work done."""
    monkeypatch.setattr(model_cache, "MIN_CACHED_BYTES", 0)
    calls = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count_calls(MatrixFactory, "create")
    count_calls(structure, "trace_structure")
    count_calls(HfForward, "reference_logits")

    def start(folder, dtype="int4", **options):
        calls.clear()
        options = {"disk_cache_dir": tmp_path / "cache", "max_model_len": 200, **options}
        with ModelWorker(folder, dtype, "cpu", **options) as worker:
            logits = served_logits(worker, [list(range(10, 110))])
            return logits, worker.info, set(calls)

    return start


def assert_second_start_is_the_same(serve, folder):
    logits, info, work = serve(folder)
    assert (work, info.runner) == (ALL_WORK, "fused")
    cached_logits, cached_info, work = serve(folder)
    assert work == set()
    assert torch.equal(cached_logits, logits)
    assert cached_info.checks == info.checks
    assert cached_info.runner_reason == info.runner_reason


@pytest.mark.parametrize(
    "family",
    [
        "ibm-granite/granite-4.0-h-small",
        "google/gemma-4-E2B-it",
        "deepseek-ai/DeepSeek-V3",
        "openai/gpt-oss-20b",
        "Qwen/Qwen3.5-0.8B",
        "mistralai/Ministral-3-3B-Instruct-2512",
    ],
)
@pytest.mark.sweep(every=6)
def test_published_families_start_from_the_cache(serve, published, family):
    assert_second_start_is_the_same(serve, published(family))


def test_changed_custom_code_is_checked_again(serve, old_checkpoint, tmp_path):
    folder = shutil.copytree(old_checkpoint("chatglm3"), tmp_path / "model")
    assert_second_start_is_the_same(serve, folder)
    with next(folder.glob("model*.py")).open("a") as file:
        file.write("\n")
    assert serve(folder)[2] == ALL_WORK


def test_a_checkpoint_with_reordered_inputs_starts_from_the_cache(serve, tmp_path):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    quantize_checkpoint(folder, gptq, desc_act=True, group_size=32)
    assert_second_start_is_the_same(serve, folder)


def test_each_entry_depends_on_what_it_was_made_from(serve, tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    logits, info, _ = serve(folder)
    assert serve(folder, max_model_len=300)[2] == {"trace_structure", "reference_logits"}
    # AVX2's packed weights have a smaller codebook than the others'.
    repacks = {"create"} if info.kernels == "avx2" else set()
    assert serve(folder, kernels="portable")[2] == {"reference_logits", *repacks}
    assert serve(folder, kv_cache_dtype="int8")[2] == {"reference_logits"}
    assert serve(folder, "int8")[2] == ALL_WORK
    assert serve(folder, disk_cache=False)[2] == ALL_WORK

    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] *= -1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(serve(folder)[0], -logits, atol=0.05, rtol=0)
    monkeypatch.setattr(model_cache, "software_identity", lambda: "the next release")
    assert serve(folder)[2] == ALL_WORK


def test_a_damaged_or_unwritable_cache_only_costs_time(serve, tmp_path, caplog):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    expected, _, _ = serve(folder)
    for entry in (tmp_path / "cache").iterdir():
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    logits, _, work = serve(folder)
    assert torch.equal(logits, expected)
    assert work == ALL_WORK
    assert "is damaged" in caplog.text

    assert serve(folder)[2] == {"create"}
    [weights] = (tmp_path / "cache").glob("*.weights")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert torch.equal(serve(folder)[0], expected)
    assert serve(folder)[2] == set()

    (tmp_path / "file").touch()
    assert torch.equal(serve(folder, disk_cache_dir=tmp_path / "file" / "cache")[0], expected)
    assert "cannot go into the disk cache" in caplog.text


def test_a_failed_start_leaves_no_entry(serve, tmp_path):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][0, 0] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(Exception, match="NaN"):
        serve(folder)
    assert list((tmp_path / "cache").iterdir()) == []
