"""Checkpoints that were saved quantized give the logits of the values that they stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.old_code import recipes
from tests.quantizers import awq, chatglm, gptq, load_with_bitsandbytes, quantize_checkpoint
from tests.served_logits import served_logits
from tests.support import save_tiny
from worker import LoadError
from worker.loading import model as model_loading
from worker.quantization.factory import MatrixFactory
from worker.runners.checks import mean_kl

PROMPTS = [list(range(10, 70))]


@pytest.fixture
def created_matrices(monkeypatch):
    """Collect every matrix that a factory creates."""
    matrices = []
    create = MatrixFactory.create

    def create_and_record(*args, **kwargs):
        matrices.append(create(*args, **kwargs))
        return matrices[-1]

    monkeypatch.setattr(MatrixFactory, "create", create_and_record)
    return matrices


def bits_per_weight(matrix):
    rows, columns = matrix.shape
    padded_rows = max(64, rows)
    return 8 * matrix.nbytes / padded_rows / columns


@pytest.mark.parametrize(
    ("model_type", "quantizer", "settings", "options"),
    [
        ("llama", gptq, {"desc_act": True, "group_size": 32}, {}),
        ("llama", gptq, {"desc_act": True, "group_size": 32}, {"kernels": "torch"}),
        ("qwen2", awq, {"group_size": 64}, {"runner": "generic"}),
        ("gpt2", gptq, {"bits": 8}, {}),
        ("mixtral", gptq, {"desc_act": True, "group_size": 32}, {}),
        ("chatglm3", chatglm, {}, {}),
    ],
)
def test_served_as_saved(
    load, tmp_path, created_matrices, model_type, quantizer, settings, options
):
    folder = tmp_path / "saved"
    if model_type == "chatglm3":
        recipes.build(model_type, folder)
    elif model_type == "mixtral":
        # With every expert chosen, no near tie in the router can fall the other way.
        save_tiny(folder, model_type, num_local_experts=2)
    else:
        save_tiny(folder, model_type)
    float_copy = shutil.copytree(folder, tmp_path / "floats")
    quantize_checkpoint(folder, quantizer, float_copy, **settings)

    worker = load(folder, "auto", **options)
    assert worker.info.runner == options.get("runner", "fused"), worker.info.runner_reason
    assert worker.info.dtype == f"int{settings.get('bits', 4)}"
    assert worker.info.quantized_by.lower() == quantizer.__name__
    if not options and "bits" not in settings:
        # The sizes leave out routers, the embedding and the LM head, which are not of 4 bits.
        in_layers = [matrix for matrix in created_matrices if 8 < matrix.shape[0] < 384]
        assert max(map(bits_per_weight, in_layers)) <= 5
    expected = served_logits(load(float_copy, startup_checks=False), PROMPTS)
    assert mean_kl(expected, served_logits(worker, PROMPTS)) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_every_way_to_a_quantized_model_agrees(load, tmp_path, monkeypatch, caplog, dtype):
    folder, float_model = save_tiny(tmp_path, "llama")
    prompts = [list(range(10, 90))]
    native_logits = served_logits(load(folder, dtype), prompts)
    max_kl = 0.01
    if dtype == "int4":
        with torch.inference_mode():
            float_logits = float_model(torch.tensor(prompts)).logits[0]
        max_kl = mean_kl(float_logits, native_logits) / 8

    with_bitsandbytes = load(folder, dtype, kernels="bitsandbytes")
    assert mean_kl(native_logits, served_logits(with_bitsandbytes, prompts)) < max_kl

    with monkeypatch.context() as patch:
        patch.setattr(model_loading, "library_path", lambda: None)
        without_compiler = load(folder, dtype)
    assert without_compiler.info.kernels == "torch"
    assert "not built" in caplog.text
    assert mean_kl(native_logits, served_logits(without_compiler, prompts)) < max_kl

    quantized_model = load_with_bitsandbytes(folder, dtype)
    (folder / "model.safetensors").rename(folder / "still_mapped")
    quantized_model.save_pretrained(folder)
    prequantized = load(folder, "auto")
    assert (prequantized.info.dtype, prequantized.info.runner) == (dtype, "fused")
    assert mean_kl(native_logits, served_logits(prequantized, prompts)) < max_kl


@pytest.mark.parametrize("float_dtype", [torch.float16, torch.bfloat16])
def test_what_is_not_quantized_keeps_its_type(load, tmp_path, float_dtype):
    folder, model = save_tiny(tmp_path, "llama", tie_word_embeddings=False)
    model.to(float_dtype).save_pretrained(folder)
    quantized_at_load = load(folder, "int4", startup_checks=False)
    prequantized = load(
        quantize_checkpoint(folder, gptq, group_size=32), "auto", startup_checks=False
    )
    assert prequantized.info.weight_bytes == pytest.approx(
        quantized_at_load.info.weight_bytes, rel=0.1
    )


def test_the_first_gptq_folders(load, tmp_path):
    """Their settings have a file of their own, their weights another name, and no g_idx."""
    folder, _ = save_tiny(tmp_path, "llama")
    quantize_checkpoint(folder, gptq, group_size=32)
    expected = served_logits(load(folder), PROMPTS)

    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("quantization_config", "gone"))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor for name, tensor in weights.items() if "g_idx" not in name}
    save_file(weights, folder / "gptq_model-4bit-32g.safetensors")
    (folder / "model.safetensors").unlink()
    assert torch.equal(served_logits(load(folder), PROMPTS), expected)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quant_method": "aqlm"}, {}, "by aqlm.*--dtype int4"),
        ({"quant_method": "fp8"}, {}, "cannot read FP8 with it"),
        ({"bits": 3}, {}, "GPTQ with 3 bits"),
        ({"checkpoint_format": "marlin"}, {}, "layout marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, {}, "layout gemv"),
        (None, {}, "qweight.*config.json omits|qzeros.*omits|scales.*omits"),
        ({}, {"act.scales": torch.ones(128)}, "act.scales"),
        ({}, {"up_proj.bias": torch.ones(128)}, "up_proj.bias, and the model has none"),
        ({}, {"up_proj.qzeros": None}, "up_proj.weight cannot be read: it lacks 'qzeros'"),
        ({}, {"up_proj.g_idx": torch.arange(64) % 3}, "groups differ"),
        ({}, {"up_proj.scales": torch.ones(5, 128)}, "scales do not fit"),
        ({}, {"up_proj.scales": torch.full((1, 128), torch.nan)}, "NaN"),
    ],
)
def test_what_cannot_be_read_is_named(load, tmp_path, settings, tensors, message):
    """Each case changes the quantization config or some tensors. None removes the thing."""
    folder, _ = save_tiny(tmp_path, "llama")
    quantize_checkpoint(folder, gptq)
    config = json.loads((folder / "config.json").read_text())
    if settings is None:
        config["quantization_config"] = None
    else:
        config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))

    mapped = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in mapped.items()}
    for name, tensor in tensors.items():
        if tensor is None:
            del weights[f"model.layers.0.mlp.{name}"]
        else:
            weights[f"model.layers.0.mlp.{name}"] = tensor
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(folder)


def test_the_bias_of_a_part_that_is_not_loaded_does_no_harm(load, tmp_path):
    folder, _ = save_tiny(tmp_path, "llama")
    quantize_checkpoint(folder, gptq, group_size=32)
    expected = served_logits(load(folder, startup_checks=False), PROMPTS)
    weights = load_file(folder / "model.safetensors")
    tower = {"vision_tower.layers.0.mlp.up_proj.bias": torch.ones(128)}
    for name, tensor in weights.items():
        if "layers.0.mlp.up_proj" in name and not name.endswith("bias"):
            tower[name.replace("model.", "vision_tower.")] = tensor.clone()
    save_file(weights | tower, folder / "model.safetensors", {"format": "pt"})
    assert torch.equal(served_logits(load(folder, startup_checks=False), PROMPTS), expected)
