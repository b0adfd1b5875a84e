"""Options that cannot be met and checkpoints that are broken are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import ids_of, reference_ids, save_tiny, start
from worker import LoadError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:63"}, "no device cuda:63"),
        ({"device": "gpu"}, "device: use auto"),
        ({"dtype": "int3"}, "dtype: .*'int4'"),
        ({"max_memory": "100kB"}, "does not fit.* 100.0 kB"),
        ({"kv_cache_size": "1GB", "max_memory": "500MB"}, "--kv-cache-size is 1.0 GB"),
        ({"kv_cache_size": "64kB", "max_model_len": 2000}, "room for 112 tokens"),
        ({"kernels": "mmx"}, "choose from .*portable"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_impossible_options_are_named(load, small_llama, options, message):
    with pytest.raises(LoadError, match=message):
        load(small_llama, **options)


def test_the_context_is_lowered_to_the_cache(load, small_llama):
    assert load(small_llama, kv_cache_size="64KiB").info.context_length == 128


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
    mapped = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in mapped.items()}
    faulty = "model.layers.1.mlp.up_proj.weight"
    if fault == "missing":
        del weights[faulty]
    elif fault == "shape":
        weights[faulty] = weights[faulty][4:]
    else:
        weights[faulty][3, 5] = torch.nan
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(folder, dtype)


def test_the_index_of_another_format_does_not_hide_the_weights(load, tmp_path):
    folder, model = save_tiny(tmp_path, "llama")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "absent.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert ids_of(start(load(folder), [5, 6], 4)) == reference_ids(model, [5, 6], 4)
