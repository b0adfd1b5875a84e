"""Start-up and generation. A fallback would hide a fault, so each test says what must be in use."""

import gc
import os
import shutil
import subprocess
import sys
import warnings
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from bench.glm_shape import write_checkpoint
from bench.gpu import throughput as benchmark
from bench.published_shapes import load_with_transformers
from tests.old_code import recipes
from tests.oracles import dequantized_model, load_reference, reference_logits, with_exact_nf4
from tests.quantizers import gptq, quantize_checkpoint
from tests.served_logits import served_logits
from tests.support import ROOT, Tap, ids_of, reference_ids, save_tiny, staggered, start
from tests.worker.gpu.conftest import GPU, REAL, needs_two, pretend_only
from tests.worker.loading.gguf.test_architectures import mixed_types
from tests.worker.loading.gguf.writing import rewrite
from tests.worker.runners.test_published import FAMILIES
from tests.worker.runners.test_runners import FUSED, GENERIC
from worker import LoadError
from worker.engine.speculative.planner import DraftPlanner
from worker.engine.speculative.proposer import DraftProposer, DraftToken
from worker.quantization.linear.bnb import Int8Matrix
from worker.runners.backends.torch import builder
from worker.runners.checks import mean_kl

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9, 200] * 5, [7], [30, 31, 32]]
TEXT = list(range(10, 50))
PIECES = [f"Triton {name} = torch" for name in ("norms", "activation", "rotary", "attention")]
GRAPHS, SAMPLER = "CUDA graphs = eager steps", "GPU sampler = host's"
MATMUL, EXPERTS = "Triton matmul = plain", "Triton experts = plain"
# Triton's interpreter is slow.
SMALL = {"max_batch_size": 2, "max_step_tokens": 16, "max_model_len": 64, "speculation": False}
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}


def failed(worker):
    return [check.name for check in worker.info.checks if not check.passed]


def assert_all_in_use(worker, runner):
    assert worker.info.runner == runner, worker.info.runner_reason
    assert failed(worker) == [], worker.info.checks
    wanted = {SAMPLER, *PIECES, GRAPHS} if runner == "fused" else {SAMPLER}
    if worker.info.kernels == "bitsandbytes":
        wanted.add(MATMUL)
    assert wanted <= {check.name for check in worker.info.checks}


def assert_exact(worker, model, count=4):
    results = staggered(worker, PROMPTS, [count] * 3)
    assert list(map(ids_of, results)) == [reference_ids(model, p, count) for p in PROMPTS]


def decode_step(worker, gpus, prompts=PROMPTS[1:]):
    """What happens in one step of plain sampled decodes."""
    tap = Tap(worker)
    tap.hold()
    streams = [start(worker, prompt, 4, temperature=0.8, top_p=0.9) for prompt in prompts]
    tap.allow(2)
    tap.wait_until_held()
    with warnings.catch_warnings(record=True, action="always") as waits:
        if REAL:
            torch.cuda.set_sync_debug_mode("warn")
        else:
            gpus.events.clear()
        tap.allow(1)
        tap.wait_until_held()
    if REAL:
        torch.cuda.set_sync_debug_mode("default")
        events = Counter("wait" for w in waits if w.filename.startswith(str(ROOT / "worker")))
    else:
        events = Counter(kind for kind, module in gpus.events if module.startswith("worker."))
    tap.reset()
    assert [len(list(stream)) for stream in streams] == [4] * len(prompts)
    return events


def assert_plain_step(worker, gpus, *prompts):
    events = decode_step(worker, gpus, *prompts)
    assert events["wait"] == 1
    if worker.info.runner == "fused" and not REAL:
        assert events == {"in": 1, "replay": 1, "out": 1, "wait": 1}


@pytest.mark.parametrize("dtype", ["int4", "int8", "bfloat16"])
@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.sweep(every=6)
def test_each_type_on_one_gpu(load, gpus, tmp_path, runner, dtype):
    folder, model = save_tiny(tmp_path, "llama", attention_bias=True, **NARROW)
    if not REAL:
        gpus.matmul_cost = 0.1
    worker = load(folder, dtype, GPU, runner=runner, **SMALL)
    assert_all_in_use(worker, runner)
    if runner == "fused":
        assert sorted(worker.engine.runner.backend.graphs.captured) == [1, 2]
    assert_plain_step(worker, gpus)
    assert REAL or gpus.asked == {1}
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert REAL or not torch.backends.python_native.triton.enabled
    model = model.bfloat16().float()
    expected = reference_logits(with_exact_nf4(model) if dtype == "int4" else model, [TEXT])
    assert mean_kl(expected, served_logits(worker, [TEXT])) < 0.005


@pytest.mark.parametrize("name", [*FUSED, *GENERIC] if REAL else ["gemma", "gated shared"])
@pytest.mark.sweep(every=2)
def test_float32_matches_generate(load, gpus, tmp_path, name):
    kind, values = {**FUSED, **GENERIC}[name]
    folder, model = save_tiny(tmp_path, kind, **values | ({} if REAL else NARROW))
    worker = load(folder, device=GPU, **{**SMALL, "max_batch_size": 4})  # three rows are padded
    if name in FUSED:
        assert worker.info.runner == "fused", worker.info.runner_reason
        assert {*failed(worker)} <= {"tokenizer round trip"}
    assert_exact(worker, model, 5)
    if name in FUSED and not failed(worker):
        assert_plain_step(worker, gpus, [[7], [8], [9]])


@pytest.mark.extended
@pytest.mark.parametrize("name", FAMILIES if REAL else list(FAMILIES)[:7])
def test_published_families_match_generate(load, gpus, published, name):
    worker = load(published(name), device=GPU, runner="fused", **{**SMALL, "max_batch_size": 4})
    reason = worker.info.runner_reason
    is_recurrent = any(part in reason for part in ("delta rule", "Mamba", "convolution"))
    assert ("Triton recurrence = torch" in {c.name for c in worker.info.checks}) == is_recurrent
    assert (EXPERTS in {check.name for check in worker.info.checks}) == ("experts" in reason)
    assert failed(worker) == []
    assert_exact(worker, load_with_transformers(published(name)), 3)
    assert_plain_step(worker, gpus, [[7], [8], [9]])


@pytest.mark.extended
def test_an_image_passes_its_start_up_check(load, multimodal):
    options = {**SMALL, "max_step_tokens": 64, "max_model_len": 128}
    worker = load(multimodal, device=GPU, **options)
    assert worker.info.takes_images, worker.info.images_reason
    assert failed(worker) == []


@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("falcon", {}),  # its linear layers are of a class of their own
        ("mamba", {"time_step_rank": 64}),  # it multiplies by a layer's weight itself
        ("mixtral", {"num_local_experts": 4}),
    ],
)
@pytest.mark.sweep(every=3)
def test_every_matrix_is_quantized_as_planned(load, tmp_path, caplog, kind, values, dtype):
    folder, model = save_tiny(tmp_path, kind, **values)
    worker = load(folder, dtype, GPU, runner="generic", **SMALL)
    floats = sum(p.numel() for p in model.parameters() if p.dim() == 1 or len(p) == 384)
    each = (worker.info.weight_bytes - 2 * floats) / (model.num_parameters() - floats)
    assert each < (0.7 if dtype == "int4" else 1.15)
    assert "was planned" not in caplog.text
    on_cpu = served_logits(load(folder, dtype, runner="generic"), [TEXT])
    assert torch.tensor(list(map(mean_kl, on_cpu, served_logits(worker, [TEXT])))).median() < 0.02


@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.sweep(every=2)
def test_a_checkpoint_that_was_saved_quantized(load, tmp_path, dtype):
    folder, _ = save_tiny(tmp_path / "floats", "llama")
    load_reference(folder, dtype, "cpu").save_pretrained(saved := tmp_path / "saved")
    for file in folder.glob("tokenizer*"):
        (saved / file.name).write_bytes(file.read_bytes())
    both = [load(path, dtype, GPU, runner="generic", **SMALL) for path in (folder, saved)]
    assert mean_kl(*(served_logits(worker, [TEXT]) for worker in both)) < 0.002


def test_int8_keeps_large_values_and_a_bad_row_to_itself():
    torch.manual_seed(0)
    weight, x = torch.randn(64, 256), torch.randn(3, 256)
    x[:, :8] *= 300
    x[1] *= 4000  # beyond float16, as Gemma's values are
    x[2] = torch.nan
    matrix = Int8Matrix.from_floats(weight.to(GPU))
    actual = matrix.multiply(x.to(GPU))[:2].cpu()
    exact = x[:2] @ matrix.rows(torch.arange(64)).cpu().T
    assert ((actual - exact).norm(dim=1) < 0.003 * exact.norm(dim=1)).all()


@pytest.mark.extended
def test_code_that_slices_a_quantized_weight(load, old_checkpoint):
    whole, sliced = (
        served_logits(load(old_checkpoint(name), "int4", GPU, runner="generic"), [TEXT])
        for name in ("baichuan", "baichuan+slicing")
    )
    assert mean_kl(whole, sliced) < 0.005


@needs_two
@pytest.mark.parametrize(
    ("name", "runner"),
    [("glm4", "generic"), ("glm4", "fused"), ("alibi", "generic"), ("prefix", "generic")],
)
@pytest.mark.sweep(every=3)
def test_old_code_on_two_gpus(load, gpus, old_checkpoint, name, runner):
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]
    worker = load(old_checkpoint(name), device="cuda:0,cuda:1", runner=runner, **SMALL)
    assert all(torch.cuda.memory_allocated(index) > before[index] for index in (0, 1))
    assert worker.info.runner == runner
    assert worker.info.batching, [check for check in worker.info.checks if not check.passed]
    assert not {SAMPLER, *PIECES} & set(failed(worker))
    expected = [ids[:6] for ids in recipes.recorded()[name]["outputs"][:2]]
    assert list(map(ids_of, staggered(worker, recipes.PROMPTS[:2], [6, 6]))) == expected
    assert decode_step(worker, gpus, recipes.PROMPTS[:1] * 2)["wait"] == 1


@needs_two
@pytest.mark.parametrize(
    ("kind", "runner"), [("olmo", "fused"), ("bloom", "fused"), ("llama", "generic")]
)
@pytest.mark.sweep(every=4)
def test_two_gpus_in_the_order_given(load, gpus, tmp_path, kind, runner):
    """OLMo's norms have no weights to tell their device by, and Bloom's layers share slopes."""
    folder, model = save_tiny(tmp_path, kind, **NARROW)
    worker = load(folder, device="cuda:1,cuda:0", runner=runner, **SMALL)
    assert_all_in_use(worker, runner)
    assert_exact(worker, model)
    if runner == "fused" and not REAL:
        # The last graph is the final norm, back on the first GPU. Two tensors cross each way.
        expected = {"in": 2, "replay": 3, "out": 1, "wait": 1}
        assert decode_step(worker, gpus) == {**expected, "across": 4}


@needs_two
@pytest.mark.extended
@pytest.mark.parametrize("seed", ["0", "1"])  # they order the set of both devices differently
def test_two_gpus_whatever_the_hash_seed(seed):
    test = f"{__file__}::test_old_code_on_two_gpus[glm4-generic]"
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    environment.pop("PYTEST_XDIST_WORKER", None)
    # Nor may these tests need more than the worker does.
    code = (
        "import sys, pytest; sys.modules.update(fastapi=None, server=None); "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    subprocess.run(
        [sys.executable, "-c", code, "-q", "--all-cases", test],
        cwd=ROOT,
        env=environment,
        check=True,
    )


def test_every_field_means_what_it_does_on_a_cpu(load, tmp_path):
    folder, _ = save_tiny(tmp_path, "llama")
    common = {"temperature": 0.9, "seed": 4, "logprobs": 3, "ignore_eos": False}
    requests = [
        {"top_k": 20, "repetition_penalty": 1.3, "min_tokens": 5, "logit_bias": {2: 30}},
        {"top_p": 0.8, "presence_penalty": 1, "frequency_penalty": 0.5, "logprobs": None},
        {"min_p": 0.1, "regex": "[a-f]{5}"},
        {"temperature": 0, "logprobs": 1},
    ]

    def replies(worker):
        streams = [start(worker, [5, 6, 7], 8, **common | fields) for fields in requests]
        return [list(stream) for stream in streams]

    on_gpu = load(folder, device=GPU, runner="generic")
    assert_all_in_use(on_gpu, "generic")
    for ours, expected in zip(replies(on_gpu), replies(load(folder)), strict=True):
        assert ids_of(ours) == ids_of(expected)
        for a, b in zip(ours, expected, strict=True):
            assert (a.score is None) == (b.score is None)
            assert not a.score or dict(a.score.top) == pytest.approx(dict(b.score.top), abs=1e-3)


def test_drafts_run_in_the_graphs_and_parts_of_pages_are_reused(load, gpus, tmp_path, monkeypatch):
    folder, model = save_tiny(tmp_path, "llama", num_hidden_layers=1, **NARROW)
    worker, prompt = load(folder, device=GPU, **SMALL | {"speculation": True}), PROMPTS[0]
    assert_all_in_use(worker, "fused")
    expected = reference_ids(model, prompt, 9)
    script = [*expected[:5], 0, *expected[6:]]
    monkeypatch.setattr(DraftPlanner, "draft_lengths", lambda _, __, each: list(map(len, each)))
    monkeypatch.setattr(
        DraftProposer,
        "propose",
        lambda d, _: [DraftToken(t, 1) for t in script[len(d._text) - len(prompt) :]],
    )
    for cached in (0, len(prompt) - 1):
        tap, seen = Tap(worker), 0 if REAL else len(gpus.events)
        events = list(start(worker, prompt, 9))
        assert (ids_of(events), events[-1].usage.cached_tokens, tap.steps) == (expected, cached, 3)
    assert REAL or Counter(kind for kind, _ in gpus.events[seen:])["launch"] == 0


@pytest.mark.extended
def test_a_draft_model(load, tmp_path, monkeypatch):
    folder, model = save_tiny(tmp_path, "llama", num_hidden_layers=1, **NARROW)
    monkeypatch.setattr(DraftPlanner, "draft_lengths", lambda _, __, each: list(map(len, each)))
    monkeypatch.setattr(DraftPlanner, "draft_model_passes", lambda *_: 2)
    monkeypatch.setattr(builder, "max_decode_rows", lambda _: 4)
    options = SMALL | {"speculation": True, "startup_checks": False}
    tap = Tap(worker := load(folder, device=GPU, draft_model=folder, **options))
    assert ids_of(start(worker, TEXT[:14], 7)) == reference_ids(model, TEXT[:14], 7)
    assert tap.steps == 3


@pretend_only
def test_a_layer_takes_four_matmuls_and_six_other_kernels(load, gpus, tmp_path):
    folder, _ = save_tiny(tmp_path, "llama", num_hidden_layers=1, **NARROW)
    gpus.matmul_cost = 0.1
    backend = load(folder, "int4", GPU, startup_checks=False, **SMALL).engine.runner.backend
    calls = [call[0] for call in backend.graphs._memory.all_graphs[0].tape]
    launches = sum("GridExecutor" in getattr(call, "__qualname__", "") for call in calls)
    products = sum("gemm_4bit" in str(call) for call in calls)
    assert (launches, products) == (4 + 6 + 1, 0)  # The last one is the final norm.
    assert not {"cat", "stack", "index_copy_", "add", "mul"} & {call.__name__ for call in calls}


@pretend_only
def test_the_cache_takes_what_the_dearest_step_leaves(load, gpus, tmp_path):
    folder, _ = save_tiny(tmp_path, "llama", vocab_size=20_000, num_hidden_layers=1, **NARROW)
    gpus.memory, options = 20 << 20, {**SMALL, "max_batch_size": 4}
    with pytest.raises(LoadError, match="budget leaves") as refusal:
        load(folder, device=GPU, kv_cache_size="1GB", **options)
    room = float(str(refusal.value).split("leaves ")[1].split(" MB")[0]) - 0.1
    del refusal
    gc.collect()
    worker = load(folder, device=GPU, kv_cache_size=f"{room:.1f}MB", **options)
    assert worker.info.cache_bytes + worker.info.weight_bytes < 0.85 * gpus.memory  # not a guess
    fields = {"temperature": 1, "top_p": 0.9, "logprobs": 2, "repetition_penalty": 1.2}
    streams = [start(worker, TEXT[n:], 3, **fields) for n in range(4)]
    assert [len(list(stream)) for stream in streams] == [3] * 4
    assert 0.8 * gpus.memory < gpus.peak[1] <= 0.95 * gpus.memory


@pretend_only
@pytest.mark.parametrize("megabytes", [30, 60])
@pytest.mark.sweep(every=2)
def test_the_default_cache_follows_the_free_memory(load, gpus, tmp_path, megabytes):
    sizes = {"num_hidden_layers": 1, "head_dim": 128, "max_position_embeddings": 128, **NARROW}
    folder, _ = save_tiny(tmp_path, "llama", **sizes)
    gpus.memory = megabytes << 20
    options = {**SMALL, "max_batch_size": 256, "max_model_len": 128, "startup_checks": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "_max_decode_rows", lambda _: 1)
        worker = load(folder, device=GPU, **options)
    assert 0.75 * gpus.memory < worker.info.cache_bytes < 0.9 * gpus.memory


@pretend_only
def test_a_share_of_a_gpu(load, tmp_path):
    folder, _ = save_tiny(tmp_path, "llama")
    with pytest.raises(LoadError, match=r"budget leaves 1\.5 GB"):
        load(folder, device=GPU, runner="generic", gpu_memory_utilization=0.25, kv_cache_size="3GB")


def test_the_benchmark_runs(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    write_checkpoint(tmp_path, **sizes, **heads)
    results = benchmark.measure(tmp_path, "int4", GPU if REAL else "cpu", [2], 4, 3)
    assert [(r.system, r.clients, r.tokens) for r in results] == [
        ("tokenwell", 2, 6),
        ("generate", 2, 6),
    ]


@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.extended
def test_adapters_over_gptq(load, gpus, tmp_path, runner):
    folder, _ = save_tiny(tmp_path / "gptq", "llama", **NARROW)
    twin = shutil.copytree(folder, tmp_path / "floats")
    quantize_checkpoint(folder, gptq, twin, desc_act=True, group_size=32)
    base, merged, saved = (
        load_reference(twin, "float32", "cpu"),
        load_reference(twin, "float32", "cpu"),
        {},
    )
    for name in ("model.layers.1.mlp.down_proj", "model.layers.0.self_attn.v_proj", "lm_head"):
        weight = merged.get_submodule(name).weight
        a, b = torch.randn(8, weight.shape[1]) * 0.2, torch.randn(len(weight), 8) * 0.2
        saved |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        weight.data += b @ a
    save_file(saved, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    worker = load(folder, "auto", GPU, runner=runner, lora={"tuned": tmp_path}, **SMALL)
    assert_all_in_use(worker, runner)
    tap = Tap(worker)
    tap.hold()
    streams = [start(worker, [7], 3, model=name, logprobs=0) for name in ("tuned", None)]
    tap.reset()
    for model, events in zip((merged, base), map(list, streams), strict=True):
        expected = reference_logits(model, [[7, *ids_of(events)]]).log_softmax(-1)
        for row, event in zip(expected, events, strict=False):
            assert event.score.logprob == pytest.approx(float(row[event.token_id]), abs=0.15)


@pytest.mark.parametrize("name", ["llama3", "qwen3.5"])
@pytest.mark.extended
def test_a_quantized_gguf_file(load, tmp_path, name):
    file = rewrite(name, tmp_path / "model.gguf", type_of=mixed_types)
    worker = load(file, "auto", GPU, runner="fused", **SMALL)
    prompt = list(range(10, 20))
    [event] = start(worker, prompt, 1, logprobs=0)
    expected = reference_logits(dequantized_model(file), [prompt])[-1].log_softmax(0)
    assert event.score.logprob == pytest.approx(float(expected[event.token_id]), abs=0.1)
