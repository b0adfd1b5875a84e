"""Folders as trainers, editors and downloads leave them."""

import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.old_code import recipes
from tests.support import SMOL, ids_of, reference_ids, save_tiny, start
from worker import LoadError


@pytest.fixture
def saved(tmp_path):
    folder, model = save_tiny(tmp_path / "model", "llama")
    return folder, reference_ids(model, [5, 6, 7], 4)


def take_weights(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def renamed(change):
    def rename(folder):
        weights = {change(k): v for k, v in take_weights(folder).items()}
        save_file(weights, folder / "model.safetensors")

    return rename


def in_a_trainers_file(folder):
    weights = {f"module.{k}": v for k, v in take_weights(folder).items()}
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
def test_these_serve_as_a_clean_one(load, saved, change):
    folder, expected = saved
    assert ids_of(start(load(change(folder) or folder), [5, 6, 7], 4)) == expected


@pytest.mark.parametrize("name", ["llama", "glm4", "baichuan"])
def test_a_tokenizer_from_elsewhere(load, tmp_path, name):
    whole = tmp_path / "whole"
    save_tiny(whole, name) if name == "llama" else recipes.build(name, whole)
    bare = shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(LoadError, match=r"bare has no tokenizer files\. --tokenizer"):
        load(bare)
    texts = [
        [event.text for event in start(worker, "The well", 4)]
        for worker in (load(whole), load(bare, tokenizer=whole))
    ]
    assert texts[0] == texts[1]


def test_a_tokenizer_too_large_for_the_model_is_remarked(load, tmp_path, caplog):
    load(save_tiny(tmp_path, "llama")[0], tokenizer=SMOL)
    assert "--tokenizer has 49152 tokens, and the model only 384" in caplog.text


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.Q4_0.gguf", "GGUF.*--dtype int4"),
        ("checkpoint-500/config.json", "Did you mean .*checkpoint-500"),
        ("global_step9/x", "zero_to_fp32"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "merge-weights"),
        ("consolidated.00.pth", "Hugging Face version"),
    ],
)
def test_other_folders_get_advice(load, tmp_path, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    for path in [tmp_path, tmp_path / file][: 1 + file.endswith("gguf")]:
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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (cut_short, "model.safetensors is damaged or incomplete, at 20,000 bytes"),
        (smaller_config, r"embed_tokens.weight \(\[384, 64\], where config.json implies \[380, 64"),
        (a_shard_short, "no model-00002-of-00002.safetensors"),
        (renamed(lambda key: key.replace("q_proj", "q_proj.lora_A.default")), "unmerged adapter"),
        (lambda f: (f / "model.safetensors").rename(f / "best.safetensors"), "If best.safetensors"),
        (lambda f: (f / "tokenizer.json").write_text("version https://git-lfs.x/"), "git lfs pull"),
        (lambda f: (f / "tokenizer.json").write_text('{"model": '), "tokenizer.json .* not valid"),
        (
            lambda f: torch.save(
                {**take_weights(f), "a": argparse.Namespace()}, f / "pytorch_model.bin"
            ),
            "holds Python objects",
        ),
    ],
)
def test_damage_is_named(load, saved, change, message):
    change(saved[0])
    with pytest.raises(LoadError, match=message):
        load(saved[0])
