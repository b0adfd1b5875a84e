"""FP8, FP4 and compressed-tensors checkpoints give the logits of the values that they stand for.

The makers' packages write the codes and say what those values are: compressed-tensors for its own
layouts, and transformers for DeepSeek's FP8 and gpt-oss's MXFP4.
"""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor, compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench import published_shapes
from tests.oracles import reference_logits
from tests.quantizers import is_layer_matrix, replace_weights
from tests.served_logits import served_logits
from tests.support import save_tiny
from tests.worker.loading.gguf.test_blocks import native_matrices
from tests.worker.quantization.test_saved_checkpoints import created_matrices  # noqa: F401
from worker import LoadError
from worker.quantization.layouts import take_matrix
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.scheme import find_scheme
from worker.runners.checks import mean_kl

PROMPTS = [list(range(10, 70))]
WIDE = {"hidden_size": 128, "intermediate_size": 256}

# Each of compressed-tensors' presets has the kernels' format, and the most bits for each weight.
PRESETS = {
    "W4A16": (NativeFormat.Q4_0, 4.13),
    "W4A16_ASYM": (NativeFormat.AFFINE, 4.25),
    "W2A16": (NativeFormat.AFFINE, 4.25),
    "W8A16": (NativeFormat.W8, 8.25),
    "W8A8": (NativeFormat.W8, 8.1),
    "FP8": (NativeFormat.FP8, 8.1),
    "FP8_DYNAMIC": (NativeFormat.FP8, 8.1),
    "FP8_BLOCK": (NativeFormat.FP8, 8.25),
    "MXFP8A16": (NativeFormat.FP8, 9),
    "MXFP4A16": (NativeFormat.MXFP4, 4.34),
    "NVFP4": (NativeFormat.NVFP4, 4.59),
}


def compress(weight, preset):
    """Return the tensors that compressed-tensors saves, its values for them, and its config."""
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
    [layer] = model.requires_grad_(False)
    layer.weight.copy_(weight)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compress_module(layer)
    tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    decompress_module(layer)
    config = compressor.quantization_config.model_dump(mode="json")
    return tensors, layer.weight.float(), config | {"quantization_status": "compressed"}


def _calibrate(layer):
    """Choose each scale from the range of its weights, as a min-max observer does."""
    arguments = layer.quantization_scheme.weights
    rows, columns = layer.weight.shape
    grid = layer.weight_scale.reshape(-1, layer.weight_scale.shape[-1]).shape
    height, width = arguments.block_structure or (rows // grid[0], columns // grid[1])
    padded = torch.nn.functional.pad(layer.weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.view(grid[0], height, grid[1], width)
    lowest, highest = blocks.amin((1, 3)), blocks.amax((1, 3))
    for key, parameter in layer.named_parameters():
        if key.startswith("input_"):
            parameter.data.fill_(1)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(lowest.min(), highest.max())
        layer.weight_global_scale.data.copy_(global_scale)
    scale, zero_point = calculate_qparams(lowest, highest, arguments, global_scale)
    layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape))
    if not arguments.symmetric:
        layer.weight_zero_point.data.copy_(zero_point)


def scheme_of(settings):
    files = {"config.json": {"quantization_config": settings}}
    return find_scheme(SimpleNamespace(name="model", read_json=lambda file: files.get(file, {})))


def convert(folder, quantize, is_quantized=is_layer_matrix):
    """Quantize a checkpoint in place. Return a copy that has the rounded values in floats."""
    float_copy = shutil.copytree(folder, folder.with_name("floats"))
    quantized = {}
    floats = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if not is_quantized(name, weight):
            quantized[name] = floats[name] = weight.clone()
            continue
        tensors, floats[name], settings = quantize(weight)
        for key, tensor in tensors.items():
            quantized[name.removesuffix("weight") + key] = tensor
    replace_weights(folder / "model.safetensors", quantized)
    replace_weights(float_copy / "model.safetensors", floats)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return float_copy


def assert_serves(worker, float_copy, max_kl=0.005):
    assert worker.info.runner == "fused", worker.info.runner_reason
    expected = reference_logits(published_shapes.load_with_transformers(float_copy), PROMPTS)
    assert mean_kl(expected, served_logits(worker, PROMPTS)) < max_kl


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_in_every_kernel(preset):
    torch.manual_seed(0)
    tensors, values, settings = compress(torch.randn(192, 384) / 20, preset)
    codes = take_matrix(scheme_of(settings), tensors).read()
    assert not [key for key in tensors if key.startswith("weight")]
    # compressed-tensors dequantizes FP4 in bfloat16, and the kernels hold group scales in float16.
    tolerance = {"rtol": 8e-3 if "FP4" in preset else 5e-4, "atol": 0}
    torch.testing.assert_close(codes.all_values(), values, **tolerance)

    x = torch.randn(11, 384)
    natives = native_matrices(codes)
    for matrix in [CodedMatrix(codes, torch.device("cpu"), torch.float32), *natives]:
        torch.testing.assert_close(matrix.rows(torch.arange(192)), values, **tolerance)
        assert (matrix.multiply(x) - x @ values.T).norm() < 0.012 * (x @ values.T).norm()
    for matrix in natives:
        assert torch.equal(matrix.multiply(x)[5], matrix.multiply(x[5]))
    layout, max_bits = PRESETS[preset]
    assert natives[0].format is layout
    assert 8 * natives[0].nbytes <= max_bits * values.numel()


def test_act_order_in_compressed_tensors():
    torch.manual_seed(0)
    tensors, values, settings = compress(torch.randn(16, 256), "W4A16")
    scales = tensors["weight_scale"]
    groups = torch.randperm(256) // 128
    expected = values / scales[:, torch.arange(256) // 128] * scales[:, groups]
    codes = take_matrix(scheme_of(settings), tensors | {"weight_g_idx": groups}).read()
    torch.testing.assert_close(codes.all_values(), expected)


def test_modelopt_multiplies_by_the_scale_of_the_tensor():
    torch.manual_seed(0)
    tensors, values, _ = compress(torch.randn(16, 64), "NVFP4")
    renamed = {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
    }
    codes = take_matrix(scheme_of({"quant_method": "modelopt", "quant_algo": "NVFP4"}), renamed)
    torch.testing.assert_close(codes.read().all_values(), values, rtol=8e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "preset", "options"),
    [
        ("llama", "W8A8", {}),
        ("mixtral", "NVFP4", {}),
        ("mixtral", "FP8_BLOCK", {"kernels": "bitsandbytes"}),
        ("qwen3_moe", "W4A16", {}),
        pytest.param("llama", "FP8", {"kernels": "torch"}, marks=pytest.mark.extended),
        *(pytest.param("mixtral", preset, {}, marks=pytest.mark.extended) for preset in PRESETS),
    ],
)
def test_a_compressed_checkpoint(load, tmp_path, model_type, preset, options):
    # With every expert chosen, no near tie in the router can fall the other way.
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    folder, _ = save_tiny(tmp_path / "saved", model_type, **WIDE, **experts)
    float_copy = convert(folder, lambda weight: compress(weight, preset))
    worker = load(folder, "auto", **options)
    assert worker.info.quantized_by == "compressed-tensors"
    assert_serves(worker, float_copy, max_kl=0.02)


def test_a_quantized_router_does_not_stay_in_the_file(load, tmp_path):
    folder, _ = save_tiny(tmp_path / "saved", "mixtral", num_local_experts=2)

    def is_quantized(name, weight):
        return is_layer_matrix(name, weight) or name.endswith(".gate.weight")

    float_copy = convert(folder, lambda weight: compress(weight, "FP8_DYNAMIC"), is_quantized)
    worker = load(folder, "auto", runner="generic", startup_checks=False)
    weights_file = folder / "model.safetensors"
    with weights_file.open("r+b") as file:
        file.write(bytes(weights_file.stat().st_size))
    expected = reference_logits(published_shapes.load_with_transformers(float_copy), PROMPTS)
    assert mean_kl(expected, served_logits(worker, PROMPTS)) < 0.005


@pytest.mark.slow
def test_an_adapter_over_fp8(load, tmp_path):
    folder, _ = save_tiny(tmp_path / "saved", "llama", **WIDE)
    float_copy = convert(folder, lambda weight: compress(weight, "FP8_DYNAMIC"))
    model = published_shapes.load_with_transformers(float_copy)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    worker = load(folder, "auto", lora=[f"tuned={tmp_path / 'adapter'}"])
    assert worker.info.runner == "fused", worker.info.runner_reason
    assert mean_kl(reference_logits(adapted, PROMPTS), served_logits(worker, PROMPTS, 1)) < 0.005


def published_settings(name):
    file = published_shapes.CONFIG_FOLDER / f"{name.replace('/', '--')}.json"
    return json.loads(file.read_bytes())["quantization_config"]


def in_fp8(weight, settings):
    """Quantize as transformers does. It takes only whole blocks, so the last ones are padded."""
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    rows, columns = weight.shape
    height, width = settings["weight_block_size"] or weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": padded}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales).float()
    tensors = {"weight": codes[:rows, :columns], "weight_scale_inv": scales}
    if settings["activation_scheme"] == "static":
        tensors |= {"weight_scale_inv": scales[0, 0], "activation_scale": torch.tensor(0.1)}
    return tensors, values[:rows, :columns], settings


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["deepseek-ai/DeepSeek-V3", "mistralai/Ministral-3-3B-Instruct-2512"]
)
def test_fp8_as_it_is_published(load, published, tmp_path, created_matrices, name):  # noqa: F811
    folder = shutil.copytree(published(name), tmp_path / "saved")

    def is_quantized(key, weight):
        return "_proj" in key and weight.dim() == 2 and "vision" not in key and "modal" not in key

    float_copy = convert(
        folder, lambda weight: in_fp8(weight, published_settings(name)), is_quantized
    )
    assert_serves(load(folder, "auto"), float_copy)
    others = [matrix for matrix in created_matrices if matrix.format is not NativeFormat.FP8]
    assert len(others) <= 2 < len(created_matrices)  # Those are the embedding and the lm_head.


@pytest.mark.slow
def test_gpt_oss_as_it_is_published(load, published, tmp_path, created_matrices):  # noqa: F811
    name = "openai/gpt-oss-20b"
    folder = shutil.copytree(published(name), tmp_path / "saved")
    torch.manual_seed(0)

    def random_mxfp4(weight):
        num_experts, columns, rows = weight.shape
        blocks = torch.randint(256, (num_experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, values, published_settings(name)

    float_copy = convert(folder, random_mxfp4, lambda _, weight: weight.dim() == 3)
    worker = load(folder, "auto")
    assert worker.info.quantized_by == "MXFP4"
    assert_serves(worker, float_copy)
    formats = [matrix.format for matrix in created_matrices]
    assert formats.count(NativeFormat.MXFP4) == 6 * 16 * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
        {"quant_library": "modelopt", "quant_algo": "FP8"},
    ],
)
def test_other_spellings_of_fp8(settings):
    assert scheme_of(settings).bits == 8


def group(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int", **weights}}}}


COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", **group()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({**COMPRESSED, **group(num_bits=3)}, "int3 as pack-quantized"),
        ({**COMPRESSED, "format": "marlin-24"}, "int4 as marlin-24"),
        ({**COMPRESSED, **group(sub_block_structure=[1, 8])}, "weights.sub_block_structure"),
        ({**COMPRESSED, "transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ({**COMPRESSED, "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({**COMPRESSED, "config_groups": ["group_0"]}, "is malformed"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt = "e5m2"'),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt as W4A8_AWQ"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(settings, message):
    with pytest.raises(LoadError, match=message):
        scheme_of(settings)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight_scale": None}, "has model.layers.0.mlp.up_proj.weight, and Tokenwell cannot"),
        ({"weight_scale": torch.ones(3, 1)}, "does not say how 3 scales cover 256 weights"),
        ({"weight_zero_point": torch.ones(256, 1)}, "it has zero points"),
        ({"pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
        ({"weight": torch.full((256, 128), torch.nan).to(torch.float8_e4m3fn)}, "it holds NaN"),
        ({"weight": torch.ones(256, 128).to(torch.float8_e5m2)}, "up_proj.weight"),
    ],
)
def test_a_matrix_that_cannot_be_read_is_named(load, tmp_path, tensors, message):
    folder, _ = save_tiny(tmp_path / "saved", "llama", **WIDE, num_hidden_layers=1)
    convert(folder, lambda weight: compress(weight, "FP8_DYNAMIC"))
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    weights |= {f"model.layers.0.mlp.up_proj.{key}": value for key, value in tensors.items()}
    kept = {key: value for key, value in weights.items() if value is not None}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(folder, "auto")
