"""Files from llama.cpp's converter give the logits of the checkpoints that they were made from."""

import zlib

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.oracles import dequantized_model, reference_logits
from tests.served_logits import served_logits
from tests.support import ids_of, start
from tests.worker.loading.gguf.record import FILES, PROMPT, RECORDED_POSITIONS, configs
from tests.worker.loading.gguf.writing import rewrite
from tests.worker.runners.test_published import draft_with_errors
from worker import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.gguf.architectures import ARCHITECTURES
from worker.loading.gguf.files import open_model
from worker.runners.checks import mean_kl

NAMES = list(configs())
# These have the rearranged weights: paired halves, tiled heads, and joined or interleaved experts.
REARRANGED = ["llama3", "qwen3.5", "gpt-oss", "gemma4", "granite-hybrid-dense", "gemma4-moe"]


def mixed_types(name):
    """Give neighboring matrices different types, but the same to a gate and its up matrix."""
    types = ["Q4_0", "Q5_0", "Q8_0", "MXFP4"]
    return types[zlib.crc32(name.replace("_gate", "_up").encode()) % len(types)]


def test_every_architecture_has_a_recorded_file():
    models = [open_model(FILES / f"{name}.gguf") for name in NAMES]
    assert {model.metadata["general.architecture"] for model in models} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", NAMES)
def test_the_model_is_the_one_that_was_converted(name):
    logits = reference_logits(dequantized_model(FILES / f"{name}.gguf"), [PROMPT])
    expected = torch.from_numpy(np.load(FILES / f"{name}.npy"))
    torch.testing.assert_close(logits[RECORDED_POSITIONS], expected, rtol=0, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in REARRANGED[:4]),
        ("qwen3-moe", {"kernels": "torch"}),
        ("gpt-oss", {"kernels": "bitsandbytes"}),
        *(pytest.param(name, {}, marks=pytest.mark.extended) for name in NAMES),
        pytest.param("qwen3.5", {"runner": "generic"}, marks=pytest.mark.extended),
    ],
)
def test_a_quantized_file_gives_the_logits_of_its_values(load, tmp_path, name, options):
    quantized = rewrite(name, tmp_path / "quantized.gguf", type_of=mixed_types)
    floats = rewrite(name, tmp_path / "floats.gguf", type_of=mixed_types, as_floats=True)
    worker = load(quantized, "auto", **options)
    assert worker.info.runner == options.get("runner", "fused"), worker.info.runner_reason
    assert worker.info.quantized_by == "GGUF"

    quantized.write_bytes(b"")  # Nothing may be read from the file any more.
    expected = reference_logits(dequantized_model(floats), [PROMPT])
    rounding_error = mean_kl(
        reference_logits(dequantized_model(FILES / f"{name}.gguf"), [PROMPT]), expected
    )
    assert mean_kl(expected, served_logits(worker, [PROMPT])) < rounding_error / 5


def test_ollamas_gemma_3_gets_the_settings_that_it_leaves_out(tmp_path):
    left_out = (
        "attention.layer_norm_rms_epsilon rope.freq_base rope.scaling.type rope.scaling.factor"
    )
    keys = {f"gemma3.{key}": None for key in left_out.split()}
    tower = {"v.patch_embedding.weight": np.ones((4, 4), "f")}
    file = rewrite("gemma3", tmp_path / "blob", keys=keys, tensors=tower)
    logits = reference_logits(dequantized_model(file), [PROMPT])
    expected = torch.from_numpy(np.load(FILES / "gemma3.npy"))
    torch.testing.assert_close(logits[RECORDED_POSITIONS], expected, rtol=0, atol=2e-5)


def test_a_file_of_floats_takes_any_dtype(load):
    assert load(FILES / "qwen2.gguf", "auto").info.dtype == "bfloat16"
    worker = load(FILES / "qwen2.gguf", "int8")
    assert (worker.info.dtype, worker.info.quantized_by) == ("int8", None)


def test_other_types_and_unlike_halves_are_served_in_int8(load, tmp_path, caplog):
    def type_of(name):
        return {"attn_q": "Q4_1", "ffn_gate_exps": "Q5_0"}.get(name.split(".")[-2], "Q4_0")

    worker = load(rewrite("qwen3-moe", tmp_path / "q.gguf", type_of=type_of), "auto")
    assert "in Q4_0, Q4_1, Q5_0 are served in int8, so they take 39.2 kB in place of 23.0 kB" in (
        caplog.text
    )
    floats = rewrite("qwen3-moe", tmp_path / "f.gguf", type_of=type_of, as_floats=True)
    expected = reference_logits(dequantized_model(floats), [PROMPT])
    assert mean_kl(expected, served_logits(worker, [PROMPT])) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "qwen3.5"])
def test_prefixes_and_drafts_change_no_bit(load, tmp_path, monkeypatch, name):
    file = rewrite(name, tmp_path / "model.gguf", type_of=mixed_types)
    fields = {"logprobs": 5, "temperature": 1, "seed": 3}
    expected = list(start(load(file, "auto", speculation=False), PROMPT, 20, **fields))

    worker = load(file, "auto", max_step_tokens=13)
    draft_with_errors(monkeypatch, [PROMPT + ids_of(expected)])
    for cached_at_least in (0, 64):
        events = list(start(worker, PROMPT, 20, **fields))
        assert [event.score for event in events] == [event.score for event in expected]
        assert events[-1].usage.cached_tokens >= cached_at_least


@pytest.mark.slow
def test_an_adapter_and_a_draft_model(load, tmp_path):
    file = rewrite("llama3", tmp_path / "model.gguf", type_of=lambda _: "Q4_0")
    floats = rewrite("llama3", tmp_path / "f.gguf", type_of=lambda _: "Q4_0", as_floats=True)
    base_logits = reference_logits(dequantized_model(floats), [PROMPT])
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "k_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(dequantized_model(floats), config)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = reference_logits(adapted, [PROMPT])

    worker = load(file, "auto", lora=[f"tuned={tmp_path / 'adapter'}"], draft_model=str(floats))
    assert worker.info.runner == "fused", worker.info.runner_reason
    served = served_logits(worker, [PROMPT], adapter=1)
    assert mean_kl(expected, served) < mean_kl(expected, base_logits) / 50


def test_the_files_sampling_settings_and_end_tokens_are_the_defaults(tmp_path):
    tokens = open_model(FILES / "qwen2.gguf").metadata["tokenizer.ggml.tokens"].tolist()
    keys = {
        "general.sampling.temp": 0.7,
        "tokenizer.ggml.eos_token_id": 9,
        "tokenizer.ggml.tokens": ["<|call|>", "<|start|>", *tokens[2:]],
        "tokenizer.ggml.eos_token_ids": [9, 12],
    }
    file = rewrite("qwen2", tmp_path / "model.gguf", keys=keys)
    config = ModelClasses(Checkpoint.find(str(file)), trusted=False).config_json
    assert config["temperature"] == 0.7
    assert config["eos_token_id"] == [0, 9, 12]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'.*It reads llama"),
        ({"keys": {"general.type": "adapter"}}, "of the type 'adapter'"),
        ({"keys": {"qwen2.attn_logit_softcapping": 5.0}}, "sets 'qwen2.attn_logit_softcapping'"),
        ({"keys": {"prism.hadamard.version": 1}}, "sets 'prism.hadamard.version'"),
        ({"keys": {"qwen2.rope.scaling.type": "new"}}, "the RoPE scaling 'new'"),
        ({"keys": {"qwen2.rope.dimension_count": 4}}, "only a part of each head"),
        ({"keys": {"qwen2.embedding_length": None}}, "lacks the key qwen2.embedding_length"),
        ({"keys": {"qwen2.block_count": 2**31 - 1}}, "claims 2147483647 layers"),
        ({"keys": {"qwen2.block_count": 1}}, "has the tensor 'blk.1."),
        ({"keys": {"qwen2.nextn_predict_layers": -(2**30)}}, "claims .* layers"),
        ({"keys": {"qwen2.attention.head_count": 0}}, "does not describe a model"),
        ({"keys": {"qwen2.feed_forward_length": 64}}, "wrong shape for .*mlp"),
        ({"keys": {"qwen2.feed_forward_length": 2**30}}, "does not fit"),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "lacks the tensor blk.0.ffn_up.weight"),
        ({"tensors": {"v.blk.0.ln1.weight": np.ones(4, "f")}}, "by Ollama's own converter"),
        ({"tensors": {"token_embd.weight": None}}, "lacks 'token_embd.weight'"),
        ({"tensors": {"blk.0.ffn_up.scale": np.ones(1, "f")}}, "has the tensor 'blk.0.ffn_up.sc"),
        ({"tensors": {"output_norm.weight": np.ones(5, "f")}}, r"output_norm.weight \[5\], where"),
        ({"tensors": {"output.weight": np.ones((256, 32), "i")}}, "output.weight in I32"),
    ],
)
def test_what_is_not_understood_is_named(load, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        load(rewrite("qwen2", tmp_path / "model.gguf", **changes))


def test_a_scale_that_is_not_finite_is_named(load, tmp_path):
    file = rewrite("qwen2", tmp_path / "model.gguf", type_of=lambda _: "Q4_0")
    with file.open("r+b") as opened:
        opened.seek(open_model(file).tensors["blk.1.attn_v.weight"].offset)
        opened.write(np.float16("nan").tobytes())
    with pytest.raises(LoadError, match=r"blk.1.attn_v.weight cannot be read: its scales hold NaN"):
        load(file, "auto")
