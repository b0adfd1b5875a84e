"""Checkpoints that were saved quantised give the logits of the values that they stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.quality import served_logits
from tests.old_code import recipes
from tests.quantisers import awq, chatglm, gptq, quantise
from tests.support import engine_of, save_tiny
from worker import LoadError
from worker.kernels.library import Kernels, library_path
from worker.quantization.formats import Scheme
from worker.quantization.layouts import take_matrix
from worker.quantization.linear.codes import CodedMatrix
from worker.quantization.linear.matrix import NativeMatrix, native_format
from worker.runners.checks import mean_kl

TEXT = [list(range(10, 70))]
WAYS = [
    (gptq, {}),
    (gptq, {"desc_act": True}),
    (gptq, {"desc_act": True, "group_size": 32}),
    (gptq, {"sym": True, "group_size": -1}),
    (gptq, {"checkpoint_format": "gptq_v2", "group_size": 96}),
    (gptq, {"group_size": 16}),
    (gptq, {"bits": 8}),
    (gptq, {"bits": 2, "group_size": 64}),
    (awq, {"group_size": 32}),
    (chatglm, {}),
    (chatglm, {"bits": 8}),
]


@pytest.mark.parametrize(("tool", "how"), WAYS)
def test_every_layout_in_every_kernel(tool, how):
    torch.manual_seed(0)
    values, parts = tool(torch.randn(48, 288), **how)
    name = {gptq: "GPTQ", awq: "AWQ", chatglm: "ChatGLM"}[tool]
    scheme = Scheme(name, how.get("bits", 4), zeros_less_one="checkpoint_format" not in how)
    stored = take_matrix(scheme, parts)
    codes, x, ids = stored.read(), torch.randn(11, 288), torch.arange(48)
    assert stored.shape == (48, 288)
    torch.testing.assert_close(codes.all_values(), values)
    matrices = [CodedMatrix(codes, torch.device("cpu"), torch.float32)]
    if native_format(codes) is None:
        assert how.get("group_size") == 16 or how["bits"] == 8
    else:
        sets = Kernels(library_path()).available
        matrices += [NativeMatrix(Kernels(library_path(), name, 2), codes) for name in sets]
    for matrix in matrices:
        torch.testing.assert_close(matrix.rows(ids), values, rtol=1e-3, atol=0)
        assert (matrix.multiply(x) - x @ values.T).norm() < 0.02 * (x @ values.T).norm()
    for matrix in matrices[1:]:
        assert torch.equal(matrix.multiply(x)[5], matrix.multiply(x[5]))


@pytest.mark.parametrize(
    ("kind", "tool", "how", "options"),
    [
        ("llama", gptq, {"desc_act": True, "group_size": 32}, {}),
        ("llama", gptq, {"desc_act": True, "group_size": 32}, {"kernels": "torch"}),
        ("qwen2", awq, {"group_size": 64}, {"runner": "generic"}),
        ("gpt2", gptq, {"bits": 8}, {}),
        ("mixtral", gptq, {"desc_act": True, "group_size": 32}, {}),
        ("chatglm3", chatglm, {}, {}),
    ],
)
def test_served_as_saved(load, tmp_path, kind, tool, how, options):
    folder, twin = tmp_path / "saved", tmp_path / "floats"
    if kind == "chatglm3":
        recipes.build(kind, folder)
    else:  # with every expert chosen, no near tie can fall the other way
        save_tiny(folder, kind, **{"num_local_experts": 2} if kind == "mixtral" else {})
    quantise(folder, tool, shutil.copytree(folder, twin), **how)
    worker = load(folder, "auto", **options)
    assert worker.info.runner == options.get("runner", "fused"), worker.info.runner_reason
    assert worker.info.dtype == f"int{how.get('bits', 4)}"
    assert worker.info.quantized_by.lower() == tool.__name__
    if not options and "bits" not in how:
        kept = engine_of(worker).runner.backend._kept
        inner = [m for m in kept if isinstance(m, NativeMatrix) and 8 < m.shape[0] < 384]
        assert max(8 * m.nbytes / max(64, m.shape[0]) / m.shape[1] for m in inner) <= 5
    assert mean_kl(served_logits(load(twin), TEXT), served_logits(worker, TEXT)) < 0.005


@pytest.mark.parametrize("floats", [torch.float16, torch.bfloat16])
def test_what_is_not_quantised_keeps_its_type(load, tmp_path, floats):
    folder, model = save_tiny(tmp_path, "llama", tie_word_embeddings=False)
    model.to(floats).save_pretrained(folder)
    at_load = load(folder, "int4").info.weight_bytes
    assert load(quantise(folder, gptq, group_size=32), "auto").info.weight_bytes == at_load


def test_the_first_gptq_folders(load, tmp_path):
    """Their settings have a file of their own, their weights another name, and no g_idx."""
    folder = quantise(save_tiny(tmp_path, "llama")[0], gptq, group_size=32)
    expected, config = served_logits(load(folder), TEXT), (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("quantization_config", "gone"))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    weights = {k: v for k, v in load_file(folder / "model.safetensors").items() if "g_idx" not in k}
    save_file(weights, folder / "gptq_model-4bit-32g.safetensors")
    (folder / "model.safetensors").unlink()
    assert torch.equal(served_logits(load(folder), TEXT), expected)


@pytest.mark.parametrize(
    ("said", "tensors", "message"),
    [
        ({"quant_method": "fp8"}, {}, "by fp8.*--dtype int4"),
        ({"quant_method": "compressed-tensors"}, {}, "by compressed-tensors"),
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
def test_what_cannot_be_read_is_named(load, tmp_path, said, tensors, message):
    folder = quantise(save_tiny(tmp_path, "llama")[0], gptq)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = None if said is None else config["quantization_config"] | said
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights |= {f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()}
    save_file(
        {k: v.clone() for k, v in weights.items() if v is not None}, folder / "model.safetensors"
    )
    with pytest.raises(LoadError, match=message):
        load(folder)
