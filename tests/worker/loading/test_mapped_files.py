"""A model that is being served no longer depends on the files that it was loaded from."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.old_code import recipes
from tests.quantizers import chatglm, gptq, load_with_bitsandbytes, quantize_checkpoint
from tests.support import ids_of, save_tiny, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def save_model(folder, model_type, float_type="float32"):
    if model_type in recipes.RECIPES:
        return recipes.build(model_type, folder)
    _, model = save_tiny(folder, model_type)
    model.to(getattr(torch, float_type)).save_pretrained(folder)
    return folder


def mapped_files(root):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if str(root) in line}


def assert_independent(worker, root, **fields):
    """Assert that the answers stay the same when the files of the weights are destroyed."""

    def answer(salt):  # A new salt makes the worker compute the prompt again.
        return ids_of(start(worker, [5, 6, 7, 8], 6, cache_salt=salt, **fields))

    expected = answer("before")
    assert mapped_files(root) == set()  # This comes first, or a failure would be a SIGBUS.
    files = [*root.rglob("*.safetensors"), *root.rglob("*.bin")]
    assert files
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))
    assert answer("overwritten") == expected
    for file in files:
        file.write_bytes(b"")
    assert answer("truncated") == expected


@pytest.mark.parametrize(
    ("model_type", "dtype", "kernels", "runner"),
    [
        ("llama", "float32", "torch", "fused"),
        ("llama", "float16", "bitsandbytes", "generic"),
        ("llama", "int8", "torch", "generic"),
        ("llama", "int4", "bitsandbytes", "generic"),
        ("mixtral", "float32", "torch", "generic"),
        ("chatglm3", "auto", "torch", "generic"),  # Its weights are in a .bin file.
    ],
)
def test_weights_may_change_on_disk(load, tmp_path, model_type, dtype, kernels, runner):
    # The file has the type that is served, so that no conversion happens to make the copy.
    float_type = dtype if "float" in dtype else "float32"
    folder = save_model(tmp_path / "model", model_type, float_type)
    worker = load(folder, dtype, kernels=kernels, runner=runner, startup_checks=False)
    assert_independent(worker, tmp_path)


@pytest.mark.parametrize("quantizer", ["gptq", "chatglm", "bitsandbytes"])
def test_saved_scales_may_change_on_disk(load, tmp_path, quantizer):
    folder = save_model(tmp_path / "model", "llama", "float16")
    if quantizer == "bitsandbytes":
        quantized_model = load_with_bitsandbytes(folder, "int4")
        folder = save_model(tmp_path / "nf4", "llama")  # This writes a tokenizer.
        quantized_model.save_pretrained(folder)
    else:
        quantize_checkpoint(folder, gptq if quantizer == "gptq" else chatglm)
    worker = load(folder, "auto", kernels="bitsandbytes", runner="generic", startup_checks=False)
    assert_independent(worker, folder)


def test_an_adapter_and_a_draft_model_may_change_on_disk(load, tmp_path):
    base = save_model(tmp_path / "base", "llama")
    draft = save_model(tmp_path / "draft", "llama")
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 9}))
    lora = {"lm_head.lora_A.weight": torch.eye(64)[:1], "lm_head.lora_B.weight": torch.eye(384, 1)}
    save_file(lora, adapter / "adapter_model.safetensors")
    worker = load(base, kernels="torch", lora={"own": adapter}, draft_model=draft)
    assert_independent(worker, tmp_path, model="own")
