"""Types, devices, memory and the start-up checks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from bench import plain
from bench.quality import own_logits, served_logits
from tests.support import GPT2, SMOL, Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from worker import LoadError
from worker.loading import hardware, model
from worker.loading.hardware import Hardware
from worker.loading.plan import make_plan
from worker.model.hf_forward import HfForward
from worker.options import WorkerOptions
from worker.quantization.policy import MatmulBackend, WeightFormat
from worker.runners.capacity import Footprint, MemoryBudget
from worker.runners.checks import mean_kl

GB = 10**9


@pytest.fixture(scope="module")
def seven_billion():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama"))


def plan_for(skeleton, requested, stored, where):
    backend = MatmulBackend.NATIVE if where.kind == "cpu" else MatmulBackend.BITSANDBYTES
    return make_plan(
        skeleton, where, backend, requested=requested, stored_floats=WeightFormat(stored)
    )


def machine(names, *budgets, bfloat16=True):
    return Hardware(tuple(map(torch.device, names.split(","))), budgets, bfloat16)


@pytest.mark.parametrize(
    ("where", "dtype", "floats"),
    [
        (machine("cuda:1", 24 * GB), "bfloat16", torch.bfloat16),
        (machine("cuda:1", 24 * GB, bfloat16=False), "float16", torch.float16),
        (machine("cuda:1", 16 * GB), "int4", torch.bfloat16),  # the weights fit, the cache not
        (machine("cuda:1", 8 * GB, bfloat16=False), "int4", torch.float16),
        (machine("cpu", 12 * GB), "int8", torch.bfloat16),
        (machine("cpu", 7 * GB), "int4", torch.bfloat16),
    ],
)
def test_auto_dtype(seven_billion, where, dtype, floats):
    plan = plan_for(seven_billion, "auto", "bfloat16", where)
    assert (plan.dtype, plan.floats, plan.device_map) == (dtype, floats, {"": where.name})


def test_a_float16_checkpoint_keeps_float16_beside_its_nf4(seven_billion):
    assert (
        plan_for(seven_billion, "int4", "float16", machine("cuda:0", 9 * GB)).floats == torch.half
    )


def test_layers_are_split_over_the_listed_gpus(seven_billion):
    plan = plan_for(seven_billion, "auto", "float16", machine("cuda:3,cuda:1", 10 * GB, 20 * GB))
    layers = [str(plan.device_of(f"model.layers.{i}.mlp.up_proj.weight")) for i in range(32)]
    assert layers == ["cuda:3"] * 10 + ["cuda:1"] * 22
    assert str(plan.device_of("lm_head.weight")) == "cuda:3"


@pytest.mark.parametrize("context", [8192, 60_000, 100_000, 110_000, 120_000])
def test_the_budget_holds_on_each_gpu(context):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        llama3 = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))
    cards, per_layer = machine("cuda:0,cuda:1", *[int(11.5 * GB)] * 2), 2 * 8 * 128 * 2
    plan, options = (
        plan_for(llama3, "int4", "bfloat16", cards),
        WorkerOptions(max_model_len=context),
    )
    budget = MemoryBudget(context, cards.devices, cards.budgets, plan, options)
    if context > 110_000:
        with pytest.raises(LoadError, match="The cache has room for"):
            budget.capacity(Footprint(32 * per_layer))
        return
    tokens = budget.capacity(Footprint(32 * per_layer)).pages * 16
    assert tokens >= context
    for device, weights in zip(cards.devices, plan.weights, strict=True):
        layers = sum(plan.device_of(f"model.layers.{i}") == device for i in range(32))
        assert weights + tokens * layers * per_layer <= 0.9 * 11.5 * GB


def test_what_lies_outside_the_layers_must_fit_on_the_first_gpu(seven_billion):
    with pytest.raises(LoadError, match="cuda:0 must hold 524"):
        plan_for(seven_billion, "auto", "float16", machine("cuda:0,cuda:1", GB // 2, 40 * GB))


def test_a_cpu_build_beside_a_gpu_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    assert hardware.find_hardware("auto", 5).budgets == (5,)
    assert "CPU build" in caplog.text


def test_a_gpu_that_torch_counts_but_cannot_use_is_pointed_out(monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("The driver is too old (found version 12040).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    assert hardware.find_hardware("auto", None).kind == "cpu"
    with pytest.raises(LoadError, match="Cannot use cuda:0") as caught:
        hardware.find_hardware("cuda", None)
    assert "will run on the CPU" in caplog.text
    for part in ("CUDA 13.0", "found version 12040", "update the driver"):
        assert part in caplog.text and part in str(caught.value)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_respect_a_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(16), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert hardware.default_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:63"}, "no device cuda:63"),
        ({"device": "gpu"}, "device: use auto"),
        ({"dtype": "int3"}, "dtype: .*'int4'"),
        ({"max_memory": "1MB"}, "does not fit.* 1.0 MB"),
        ({"kv_cache_size": "1GB", "max_memory": "500MB"}, "--kv-cache-size is 1.0 GB"),
        ({"kv_cache_size": "64kB", "max_model_len": 2000}, "room for 112 tokens"),
        ({"kernels": "mmx"}, "choose from .*portable"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_impossible_options_are_named(load, tiny_llama, options, message):
    with pytest.raises(LoadError, match=message):
        load(tiny_llama, **options)


def test_the_context_is_lowered_to_the_cache(load, tiny_llama):
    assert load(tiny_llama, kv_cache_size="64KiB").info.context_length == 128


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "no config.json"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": '{"model_type": "t5"}'}, "not a causal language model"),
        ({"config.json": '{"model_type": "bert"}'}, "not a causal language model"),
        ({"config.json": '{"model_type": "vit"}'}, "not a causal language model"),
        ({"model.safetensors": None}, "lacks its weights"),
        ({"model.safetensors": "version https://git-lfs.example/spec"}, "git lfs pull"),
        ({"model.safetensors": "cut short"}, "damaged"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "tokenizer"),
    ],
)
def test_broken_checkpoints_are_named(load, tmp_path, files, message):
    folder, _ = save_tiny(tmp_path, "llama")
    for name, text in files.items():
        (folder / name).unlink()
        if text:
            (folder / name).write_text(text)
    with pytest.raises(LoadError, match=message):
        load(folder)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "lacks model.layers.1"), ("shape", "wrong shape"), ("nan", "NaN")],
)
def test_faulty_weights_are_refused(load, tmp_path, fault, message, dtype):
    folder, _ = save_tiny(tmp_path, "llama")
    name, weights = "model.layers.1.mlp.up_proj.weight", load_file(folder / "model.safetensors")
    weight = weights.pop(name).clone()
    weight[3, 5] = torch.nan
    if fault != "missing":
        weights[name] = weight if fault == "nan" else weight[4:]
    save_file({k: v.clone() for k, v in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(folder, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("path", "runner"), [(SMOL, "fused"), (SMOL, "generic"), (GPT2, "fused")])
@pytest.mark.sweep(every=3)
def test_good_models_pass_every_check(load, path, runner, dtype):
    info = load(path, dtype, runner=runner).info
    assert [check for check in info.checks if not check.passed] == []
    assert info.batching


PLANTED = {
    # The cache is read back with its values spoilt.
    "cached": "if cache is not None and cache.get_seq_length(): cache.layers[0].values.mul_(-1)",
    "batched": "if len(input_ids) > 1: attention_mask = None",
    # It depends on the real weights, so only a forward with them shows it.
    "fused": "if self.model.norm.weight.std() > 0.125: self.model.norm.variance_epsilon = 30.0",
}


@pytest.mark.parametrize("dtype", ["float32", "int4"])
@pytest.mark.parametrize("fault", PLANTED)
def test_planted_faults_fall_back_to_a_right_path(load, tmp_path, caplog, fault, dtype):
    folder, reference = save_tiny(tmp_path, "llama")
    give_own_code(
        folder,
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    def forward(self, input_ids, attention_mask=None, position_ids=None,\n"
        "                cache=None, **kw):\n"
        f"        {PLANTED[fault]}\n"
        "        kw.update(position_ids=position_ids, cache=cache)\n"
        "        return super().forward(input_ids, attention_mask, **kw)\n",
    )
    worker = load(folder, dtype, runner="auto" if fault == "fused" else "generic")
    assert [c.name.split()[0] for c in worker.info.checks if not c.passed] == [fault]
    assert (worker.info.runner, worker.info.batching) == ("generic", fault == "fused")
    assert fault in caplog.text + worker.info.runner_reason
    if dtype == "float32":
        reference.model.norm.variance_epsilon = 30.0 if fault == "fused" else 1e-6
        prompts = [[5, 6, 7], list(range(20, 40))]
        streams = [start(worker, prompt, 10) for prompt in prompts]
        assert list(map(ids_of, streams)) == [reference_ids(reference, p, 10) for p in prompts]
    assert len(load(folder, dtype, startup_checks=False).info.checks) == 1


def test_a_lossy_tokenizer_only_warns(load, tmp_path, caplog):
    folder, _ = save_tiny(tmp_path, "llama")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(
        json.dumps({**tokenizer, "normalizer": {"type": "Lowercase"}})
    )
    assert [c.name for c in load(folder).info.checks if not c.passed] == ["tokenizer round trip"]
    assert "plain text back" in caplog.text


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_every_way_to_a_quantised_model_agrees(load, tmp_path, monkeypatch, caplog, dtype):
    folder, exact = save_tiny(tmp_path, "llama")
    texts = [list(range(10, 90))]
    ours = served_logits(load(folder, dtype), texts)
    bound = 0.01 if dtype == "int8" else mean_kl(own_logits(exact, texts), ours) / 8

    assert mean_kl(ours, served_logits(load(folder, dtype, kernels="bitsandbytes"), texts)) < bound
    saved = plain.load(folder, dtype, "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(model, "library_path", lambda: None)
        without_compiler = load(folder, dtype)
    assert without_compiler.info.kernels == "torch"
    assert "not built" in caplog.text
    assert mean_kl(ours, served_logits(without_compiler, texts)) < bound

    (folder / "model.safetensors").rename(folder / "mapped")
    saved.save_pretrained(folder)
    prequantized = load(folder, "auto")
    assert (prequantized.info.dtype, prequantized.info.runner) == (dtype, "fused")
    assert mean_kl(ours, served_logits(prequantized, texts)) < bound


@pytest.mark.parametrize("dtype", ["bfloat16", "int4"])
@pytest.mark.parametrize("dropped", ["position_ids", "attention_mask"])
@pytest.mark.sweep(every=3)
def test_narrow_types_still_show_a_batching_fault_in_real_weights(
    load, monkeypatch, dropped, dtype
):
    inputs = HfForward._inputs
    monkeypatch.setattr(HfForward, "_inputs", lambda *args: {**inputs(*args), dropped: None})
    info = load(SMOL, dtype, runner="generic").info
    assert not info.batching


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_without_start_up_checks_a_prefill_still_runs_in_chunks(load, tiny_llama, runner):
    worker = load(tiny_llama, runner=runner, startup_checks=False, max_step_tokens=32)
    tap, sizes = Tap(worker), []
    tap.before = lambda chunks: sizes.append(chunks[0].size)
    list(start(worker, [7] * 100, 1))
    assert sizes == [32, 32, 32, 4]


def test_the_index_of_another_format_does_not_hide_the_weights(load, tmp_path):
    folder, model = save_tiny(tmp_path, "llama")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "absent.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert ids_of(start(load(folder), [5, 6], 4)) == reference_ids(model, [5, 6], 4)
