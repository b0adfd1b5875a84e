"""Folders are served as trainers, editors and downloads leave them, or are refused with advice."""

import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.old_code import recipes
from tests.support import SMOL, ids_of, reference_ids, save_tiny, start
from worker import LoadError

PROMPT = [5, 6, 7]


@pytest.fixture
def folder(small_llama, tmp_path):
    """Return a copy of the tiny model that a test may change."""
    return shutil.copytree(small_llama, tmp_path / "model")


@pytest.fixture(scope="module")
def expected_ids(small_llama):
    return reference_ids(AutoModelForCausalLM.from_pretrained(small_llama), PROMPT, 4)


def take_weights(folder):
    """Delete the file of the weights, and return them."""
    mapped = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in mapped.items()}
    (folder / "model.safetensors").unlink()
    return weights


def renamed(change):
    def rename(folder):
        weights = {change(name): tensor for name, tensor in take_weights(folder).items()}
        save_file(weights, folder / "model.safetensors")

    return rename


def in_a_trainers_file(folder):
    weights = {f"module.{name}": tensor for name, tensor in take_weights(folder).items()}
    torch.save({"epoch": 3, "state_dict": weights}, folder / "pytorch_model.bin")


def shards_without_index(folder):
    items = list(take_weights(folder).items())
    for n in (1, 2):
        save_file(dict(items[n - 1 :: 2]), folder / f"model-0000{n}-of-00002.safetensors")


def encoded(encoding):
    def encode(folder):
        for file in folder.glob("*.json"):
            file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))

    return encode


def in_the_cache(folder):
    root = folder.with_name("models--someone--model")
    shutil.copytree(folder, root / "snapshots" / "abc")
    (root / "snapshots" / "old").mkdir()
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("abc")
    return root


def beside_stale_files(folder):
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    (folder / "._config.json").write_bytes(b"\0\5\x16\7" + bytes(159))
    shards_without_index(folder)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "elsewhere"}')


@pytest.mark.parametrize(
    "change",
    [
        renamed(lambda key: f"_orig_mod.{key}"),
        renamed(lambda key: f"base_model.model.{key}"),
        renamed(lambda key: key.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
        in_a_trainers_file,
        shards_without_index,
        encoded("utf-8-sig"),
        encoded("utf-16"),
        in_the_cache,
        beside_stale_files,
    ],
)
def test_untidy_folders_serve_as_a_clean_one(load, folder, expected_ids, change):
    path = change(folder) or folder
    worker = load(path, runner="generic", startup_checks=False)
    assert ids_of(start(worker, PROMPT, 4)) == expected_ids


def generated_texts(worker):
    return [event.text for event in start(worker, "The well", 4)]


@pytest.mark.parametrize("name", ["llama", "glm4", "baichuan"])
def test_a_tokenizer_from_elsewhere(load, tmp_path, name):
    whole = tmp_path / "whole"
    if name == "llama":
        save_tiny(whole, name)
    else:
        recipes.build(name, whole)
    bare = shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(LoadError, match=r"bare has no tokenizer files\. --tokenizer"):
        load(bare)
    expected = generated_texts(load(whole, startup_checks=False))
    assert generated_texts(load(bare, tokenizer=whole, startup_checks=False)) == expected


@pytest.mark.slow
def test_a_tokenizer_too_large_for_the_model_causes_a_warning(load, small_llama, caplog):
    load(small_llama, tokenizer=SMOL)
    assert "--tokenizer has 49152 tokens, and the model only 384" in caplog.text


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.Q4_0.gguf", "is not a GGUF file"),
        ("checkpoint-500/config.json", "Did you mean .*checkpoint-500"),
        ("global_step9/x", "zero_to_fp32"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "merge-weights"),
        ("consolidated.00.pth", "Hugging Face version"),
    ],
)
def test_other_folders_get_advice(load, tmp_path, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    paths = [tmp_path]
    if file.endswith("gguf"):
        paths.append(tmp_path / file)
    for path in paths:
        with pytest.raises(LoadError, match=message):
            load(path)


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:20000])


def smaller_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": 380}))


def a_shard_short(folder):
    shards_without_index(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()


def under_another_name(folder):
    (folder / "model.safetensors").rename(folder / "best.safetensors")


def with_tokenizer_json(text):
    return lambda folder: (folder / "tokenizer.json").write_text(text)


def with_python_objects(folder):
    torch.save({**take_weights(folder), "args": argparse.Namespace()}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (cut_short, "model.safetensors is damaged or incomplete, at 20,000 bytes"),
        (smaller_config, r"embed_tokens.weight \(\[384, 64\], where config.json implies \[380, 64"),
        (a_shard_short, "no model-00002-of-00002.safetensors"),
        (renamed(lambda key: key.replace("q_proj", "q_proj.lora_A.default")), "unmerged adapter"),
        (under_another_name, "If best.safetensors"),
        (with_tokenizer_json("version https://git-lfs.x/"), "git lfs pull"),
        (with_tokenizer_json('{"model": '), "tokenizer.json .* not valid"),
        (with_python_objects, "holds Python objects"),
    ],
)
def test_damage_is_named(load, folder, change, message):
    change(folder)
    with pytest.raises(LoadError, match=message):
        load(folder)
