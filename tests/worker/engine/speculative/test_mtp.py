"""A checkpoint's multi-token prediction layer drafts what transformers' `MtpLayer` would."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from bench.published_shapes import load_with_transformers
from tests.support import Tap, ids_of, staggered, start
from tests.worker.engine.speculative.test_speculation import always_draft
from worker.engine.speculative.planner import DraftPlanner

pytestmark = pytest.mark.slow

QWEN = "Qwen/Qwen3.5-0.8B"
FAMILIES = [QWEN, "zai-org/GLM-4.7-Flash"]
# These map the modules of `MtpLayer` to their names in each kind of checkpoint.
QWEN_NAMES = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}
DEEPSEEK_NAMES = {
    "eh_proj": "model.layers.{}.eh_proj",
    "enorm": "model.layers.{}.enorm",
    "hnorm": "model.layers.{}.hnorm",
    "post_norm": "model.layers.{}.shared_head.norm",
    "mtp_block": "model.layers.{}",
}
PROMPT = list(range(20, 65))


def add_mtp_layer(source, folder, names):
    """Copy a checkpoint with an MTP layer added. Return the model, and that layer as a module.

    The layer's block is a copy of the model's last layer with attention, under the names that the
    checkpoint has for that. The rest is random.
    """
    model = load_with_transformers(source)
    decoder = model.get_decoder()
    index = max(i for i, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    block = decoder.layers[index]
    torch.manual_seed(0)
    mtp = MtpLayer(decoder.config, lambda *_: torch.nn.Identity(), type(decoder.norm), index)
    names = {module: name.format(len(decoder.layers)) for module, name in names.items()}

    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    for name, parameter in mtp.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
        weights[f"{names[name.removesuffix('.weight')]}.weight"] = parameter.data
    for name, tensor in list(weights.items()):
        _, found, name_in_layer = name.partition(f"model.layers.{index}.")
        if found:
            weights[f"{names['mtp_block']}.{name_in_layer}"] = tensor.clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    mtp.mtp_block = block
    return model, mtp


@torch.no_grad()
def reference_draft(model, mtp, tokens, count):
    """Return the layer's greedy draft and its last state. Position 0 has a state of zeros."""
    decoder = model.get_decoder()
    hidden = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    previous = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
    tokens = list(tokens)
    for _ in range(count):
        embeddings = decoder.embed_tokens(torch.tensor([tokens]))
        positions = torch.arange(len(tokens))[None]
        has_three_axes = hasattr(decoder.rotary_emb, "mrope_section")
        angles = decoder.rotary_emb(
            embeddings, positions.expand(3, 1, -1) if has_three_axes else positions
        )
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        state = mtp(embeddings, previous, angles, mask, positions, None)[:, -1:]
        tokens.append(int(model.lm_head(state).argmax()))
        previous = torch.cat([previous, state], 1)
    return tuple(tokens[-count:]), state.flatten()


@pytest.fixture(autouse=True)
def draft_two_tokens(monkeypatch):
    always_draft(monkeypatch, lambda _: [])
    monkeypatch.setattr(DraftPlanner, "draft_model_passes", lambda *_: 2)
    monkeypatch.setattr("worker.engine.speculative.proposer._MIN_PROBABILITY", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_drafts_are_those_of_transformers_and_change_no_token(
    load, published, tmp_path, family
):
    names = QWEN_NAMES if family == QWEN else DEEPSEEK_NAMES
    model, mtp = add_mtp_layer(published(family), tmp_path / "model", names)
    worker = load(tmp_path / "model", max_step_tokens=32, max_model_len=128, startup_checks=False)
    assert worker.info.draft_model == "mtp"
    tap = Tap(worker)
    chunks = []
    tap.before = chunks.extend
    mtp_runner = tap.runner.draft_runner
    first_state_at = {}

    def run_and_record(batch, run=mtp_runner.run):
        output = run(batch)
        first_state_at.setdefault(batch.chunks[0].start, torch.tensor(output.hidden_states[-1]))
        return output

    mtp_runner.run = run_and_record
    tokens = PROMPT + ids_of(start(worker, PROMPT, 9))
    drafts = {chunk.start: chunk.token_ids[1:] for chunk in chunks if chunk.num_logits == 3}
    assert len(drafts) >= 3
    for position, draft in drafts.items():
        expected, state = reference_draft(model, mtp, tokens[: position + 1], 2)
        assert draft == expected
        torch.testing.assert_close(first_state_at[position + 1], state, atol=1e-3, rtol=0)

    prompts = [PROMPT, [5], [*PROMPT[:40], 9]]
    together = list(map(ids_of, staggered(worker, prompts, [12] * 3)))
    assert worker.engine._speculator._model._hidden_states == {}
    worker.engine._speculates = False
    assert together == [ids_of(start(worker, prompt, 12, cache_salt="plain")) for prompt in prompts]


def test_a_layer_that_is_unwanted_or_broken_is_left_out(load, published, tmp_path, caplog):
    folder = tmp_path / "model"
    add_mtp_layer(published(QWEN), folder, QWEN_NAMES)
    options = {"runner": "generic", "max_model_len": 64, "startup_checks": False}
    assert load(folder, mtp=False, **options).info.draft_model is None
    assert "MTP" not in caplog.text

    weights = load_file(folder / "model.safetensors")
    del weights["mtp.layers.0.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert len(ids_of(start(load(folder, **options), PROMPT, 3))) == 3
    assert "MTP layer is not used" in caplog.text
    assert "up_proj" in caplog.text
