"""A model that is being served no longer depends on the files that it was loaded from."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from bench import plain
from tests.old_code import recipes
from tests.quantisers import chatglm, gptq, quantise
from tests.support import ids_of, save_tiny, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def save_model(folder, kind, floats="float32"):
    if kind in recipes.RECIPES:
        return recipes.build(kind, folder)
    _, model = save_tiny(folder, kind)
    model.to(getattr(torch, floats)).save_pretrained(folder)
    return folder


def mapped_files(root):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if str(root) in line}


def assert_independent(worker, root, **fields):
    def answer(salt):  # a new salt, so that the prompt is computed again
        return ids_of(start(worker, [5, 6, 7, 8], 6, cache_salt=salt, **fields))

    expected = answer("before")
    assert mapped_files(root) == set()  # first, or a failure below would be a SIGBUS
    files = [*root.rglob("*.safetensors"), *root.rglob("*.bin")]
    assert files
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))
    assert answer("overwritten") == expected
    for file in files:
        file.write_bytes(b"")
    assert answer("truncated") == expected


@pytest.mark.parametrize(
    ("kind", "dtype", "kernels", "runner"),
    [
        ("llama", "float32", "torch", "fused"),
        ("llama", "float16", "bitsandbytes", "generic"),
        ("llama", "int8", "torch", "generic"),
        ("llama", "int4", "bitsandbytes", "generic"),
        ("mixtral", "float32", "torch", "generic"),
        ("chatglm3", "auto", "torch", "generic"),  # a .bin file
    ],
)
def test_weights_may_change_on_disk(load, tmp_path, kind, dtype, kernels, runner):
    floats = dtype if "float" in dtype else "float32"  # so that no conversion makes the copy
    folder = save_model(tmp_path / "model", kind, floats)
    worker = load(folder, dtype, kernels=kernels, runner=runner, startup_checks=False)
    assert_independent(worker, tmp_path)


@pytest.mark.parametrize("tool", ["gptq", "chatglm", "bitsandbytes"])
def test_saved_scales_may_change_on_disk(load, tmp_path, tool):
    folder = save_model(tmp_path / "model", "llama", "float16")
    if tool == "bitsandbytes":
        rounded = plain.load(folder, "int4", "cpu")
        folder = save_model(tmp_path / "nf4", "llama")  # for its tokenizer
        rounded.save_pretrained(folder)
    else:
        quantise(folder, gptq if tool == "gptq" else chatglm)
    worker = load(folder, "auto", kernels="bitsandbytes", runner="generic", startup_checks=False)
    assert_independent(worker, folder)


def test_an_adapter_and_a_draft_model_may_change_on_disk(load, tmp_path):
    base, draft = (save_model(tmp_path / name, "llama") for name in ("base", "draft"))
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 9}))
    pair = {"lm_head.lora_A.weight": torch.eye(64)[:1], "lm_head.lora_B.weight": torch.eye(384, 1)}
    save_file(pair, adapter / "adapter_model.safetensors")
    worker = load(base, kernels="torch", lora={"own": adapter}, draft_model=draft)
    assert_independent(worker, tmp_path, model="own")
