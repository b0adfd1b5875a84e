"""A quirk is one odd habit of old code, which must not change what the model computes."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.old_code import recipes
from tests.old_code.recipes import NEW_TOKENS, PROMPTS
from tests.support import ids_of, save_tiny, start
from worker import LoadError

EXPECTED = recipes.recorded()["baichuan"]["outputs"]


def greedy_outputs(worker):
    return [ids_of(start(worker, text, NEW_TOKENS)) for text in PROMPTS]


@pytest.fixture
def editable_checkpoint(old_checkpoint, tmp_path):
    return lambda name: shutil.copytree(old_checkpoint(name), tmp_path / "model")


def drop_weights(folder, *names):
    weights = torch.load(folder / "pytorch_model.bin")
    for name in names:
        weights.pop(name, None)
    torch.save(weights, folder / "pytorch_model.bin")


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_missing_weight_is_refused_whatever_the_class_ignores(
    load, editable_checkpoint, name, dtype
):
    folder = editable_checkpoint("baichuan+lenient")
    drop_weights(folder, name)
    with pytest.raises(LoadError, match=rf"lacks {name}\.$"):
        load(folder, dtype)


def test_a_built_in_class_cannot_hide_a_missing_weight(load, tmp_path, monkeypatch):
    folder, model = save_tiny(tmp_path, "llama")
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    drop_weights(folder, "model.norm.weight")
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_missing", ["norm"])
    with pytest.raises(LoadError, match=r"lacks model\.norm\.weight"):
        load(folder)


def test_a_tie_does_not_stand_for_weights_that_are_both_missing(load, editable_checkpoint):
    folder = editable_checkpoint("baichuan+sharing")
    drop_weights(folder, "model.embed_tokens.weight")
    with pytest.raises(LoadError, match=r"lacks model\.embed_tokens\.weight, twin\.weight"):
        load(folder)


@pytest.mark.parametrize(
    "quirk", ["sharing", "renaming", "deriving", "declaring", "consulting", "slicing", "insisting"]
)
def test_gives_the_ids_of_the_plain_model(load, old_checkpoint, quirk):
    assert greedy_outputs(load(old_checkpoint(f"baichuan+{quirk}"), runner="generic")) == EXPECTED


def test_load_hooks_see_all_shards_at_once(load, editable_checkpoint):
    folder = editable_checkpoint("baichuan+renaming")
    weights = torch.load(folder / "pytorch_model.bin")
    (folder / "pytorch_model.bin").unlink()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        shard = {name: weight for name, weight in weights.items() if files[name] == file}
        save_file(shard, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert greedy_outputs(load(folder)) == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "bitsandbytes"])
def test_load_hooks_run_before_quantizing(load, old_checkpoint, kernels):
    options = {"dtype": "int4", "kernels": kernels, "runner": "generic"}
    plain = load(old_checkpoint("baichuan"), **options)
    hooked = load(old_checkpoint("baichuan+renaming"), **options)
    assert greedy_outputs(hooked) == greedy_outputs(plain)


def test_a_weight_that_a_load_hook_does_not_find_is_refused(load, editable_checkpoint):
    folder = editable_checkpoint("baichuan+renaming")
    drop_weights(folder, "model.norm.weight")
    with pytest.raises(LoadError, match=r"lacks model\.norm\.weight\.$"):
        load(folder)


def test_the_generation_config_reaches_a_class_that_can_generate(load, editable_checkpoint):
    folder = editable_checkpoint("baichuan+consulting")
    file = folder / "consulting.py"
    source = file.read_text().replace("CausalLM):", "CausalLM, GenerationMixin):")
    file.write_text(f"from transformers import GenerationMixin\n{source}")
    assert greedy_outputs(load(folder, runner="generic")) == EXPECTED


@pytest.mark.parametrize("name", ["baichuan", "glm4", "baichuan+consulting"])
def test_transformers_has_nothing_to_warn_of(load, old_checkpoint, monkeypatch, caplog, name):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    load(old_checkpoint(name))
    assert "GenerationMixin" not in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("if self.config.use_flash_attn", "if True", "pip install well-flash-kernels"),
        ("no_flash_norm=True", "no_flash_norm=False", "an unrelated check"),
    ],
)
def test_a_check_that_cannot_be_waived_still_refuses(load, editable_checkpoint, old, new, message):
    file = editable_checkpoint("baichuan+insisting") / "insisting.py"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(LoadError, match=message):
        load(file.parent)


def with_context(folder, **keys):
    """Replace the prefix model's context key. It has no position table to limit it otherwise."""
    config = json.loads((folder / "config.json").read_text())
    del config["max_sequence_length"]
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        {"max_context_length": 320, "rope_max_length": 640},
        {"n_ctx": 320, "block_size": 640},
        {"max_seq_length": 320},
        {"context_window": 320},
        {"max_target_positions": 320},
        {"block_size": 320},
        {"seq_length": 320, "n_ctx": 640},
    ],
    ids=",".join,
)
@pytest.mark.sweep(every=3)
def test_the_context_is_found_under_any_usual_key(load, editable_checkpoint, caplog, keys):
    assert load(with_context(editable_checkpoint("prefix"), **keys)).info.context_length == 320
    assert "no context length" not in caplog.text


def test_the_log_says_when_no_context_is_found(load, editable_checkpoint, caplog):
    folder = with_context(editable_checkpoint("prefix"), max_length=20, sliding_window=64)
    load(folder, max_model_len=320)
    assert "no context length" not in caplog.text
    load(folder)
    assert "no context length" in caplog.text
