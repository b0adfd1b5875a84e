"""Models that look like Llama to a short probe are declined, or served exactly."""

import textwrap

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.quality import with_exact_nf4
from tests.support import Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from worker.runners.checks import mean_kl

HEAD = """
import torch
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import repeat_kv

def scores(s, age, at, layer, config): return s
def hook(model): pass

def attend(module, q, k, v, mask, scaling, **_):
    k, v = repeat_kv(k, 2), repeat_kv(v, 2)
    at = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    age = at - torch.arange(k.shape[2])
    s = scores(q @ k.mT * scaling, age, at, module.layer_idx, module.config)
    return ((s if mask is None else s + mask).softmax(-1) @ v).transpose(1, 2), None

AttentionInterface.register(__name__, attend)
AttentionMaskInterface.register(__name__, eager_mask)

class Own(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        hook(self)

    def __call__(self, *args, **inputs):
        self.config._attn_implementation_internal = __name__
        return super().__call__(*args, **inputs)
"""
SCORES = "def scores(s, age, at, layer, config):\n    return "
HIDE = ".masked_fill({}, -torch.inf)"
LOUD = 300  # the first of some tokens that are large, in a channel that the norms amplify

# Each has its code, its config, the length at which it shows, and why it is declined.
CLONES = {
    "a window in the code": (SCORES + "s" + HIDE.format("age >= 512"), {}, 800, "at 2560 tokens"),
    "a window in the config": (
        SCORES + "s" + HIDE.format("age >= config.look_back_window"),
        {"look_back_window": 512},
        800,
        None,
    ),
    "a window one key longer": (
        SCORES + "s" + HIDE.format("age > config.attention_window"),
        {"attention_window": 40},
        100,
        None,
    ),
    "a window in the last layer": (
        SCORES + "s" + HIDE.format("(age >= 64) & (layer == 3)"),
        {},
        300,
        "layers.3.self_attn.o_proj.weight at 2560",
    ),
    "a window only in prefill": (
        SCORES + "s" + HIDE.format("(age >= 64) & (len(at) > 1)"),
        {},
        300,
        "at 2560 tokens",
    ),
    "a cap on large scores": (SCORES + "s.clamp(max=40)", {}, 50, "on large values"),
    "a soft cap in the config": (
        SCORES + "torch.tanh(s / config.score_cap) * config.score_cap",
        {"score_cap": 15.0},
        50,
        None,
    ),
    "scaling from position 2048": (SCORES + "s * (1 + 2 * (at >= 2048))", {}, 2100, "at 2560 tok"),
    "a clip in one layer": (
        """
        def hook(model):
            clip = lambda _, args: (args[0].clamp(-30, 30),)
            model.model.layers[2].mlp.down_proj.register_forward_pre_hook(clip)
        """,
        {},
        50,
        "layers.2.mlp.down_proj.weight on large values",
    ),
    "a norm that gives up on large values": (
        """
        def hook(model):
            change = lambda _, args, y: torch.where(args[0].abs().amax(-1, True) > 900, -y, y)
            model.model.norm.register_forward_hook(change)
        """,
        {},
        50,
        "lm_head.weight on large values",
    ),
    "an unknown switch": (
        f"""
        def hook(model):
            if model.config.rare_mode:
                flip = lambda _, args, y: torch.where(args[0][..., None] == {LOUD}, -y, y)
                model.model.embed_tokens.register_forward_hook(flip)
        """,
        {"rare_mode": True},
        50,
        "rare_mode=True, whose effect is unknown",
    ),
    "a length beyond the longest past": (
        SCORES + "s" + HIDE.format("age >= config.horizon"),
        {"horizon": 20_000, "max_position_embeddings": 40_000},
        None,
        "horizon=20000",
    ),
}


def clone(tmp_path, code, values):
    config = {"num_hidden_layers": 4, "max_position_embeddings": 2560}
    folder, plain = save_tiny(tmp_path, "llama", **config)
    plain.model.embed_tokens.weight.data[:, 0] = 0
    plain.model.embed_tokens.weight.data[LOUD : LOUD + 6, 0] = torch.tensor([1000, 1, -1, 2, -2, 3])
    for layer in plain.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.weight.data[0] = 0
        layer.input_layernorm.weight.data[0] = 12
    plain.model.layers[2].post_attention_layernorm.weight.data[0] = 300
    plain.save_pretrained(folder)
    saved = give_own_code(folder, HEAD + textwrap.dedent(code), **values)
    scope = {"__name__": f"clone{abs(hash(tmp_path))}"}
    exec((folder / "own.py").read_text(), scope)
    own = AutoModelForCausalLM.from_config(plain.config.from_dict(saved), trust_remote_code=False)
    own.load_state_dict(plain.state_dict())
    scope["hook"](own)
    own.config._attn_implementation_internal = scope["__name__"]
    return folder, plain, own.eval()


@pytest.mark.parametrize("dtype", ["float32", "int4"])
@pytest.mark.parametrize("name", CLONES)
@torch.inference_mode()
def test_a_look_alike(load, tmp_path, name, dtype):
    code, values, length, reason = CLONES[name]
    folder, plain, own = clone(tmp_path, code, values)
    worker = load(folder, dtype)
    assert worker.info.runner == ("generic" if reason else "fused"), worker.info.runner_reason
    assert (reason or "") in worker.info.runner_reason
    if length is None:
        return
    prompt = np.random.RandomState(0).randint(3, LOUD, length).tolist()
    if length == 50:
        prompt[-6:] = [*range(LOUD + 1, LOUD + 6), LOUD + 3 * ("cap" in name or "clip" in name)]
    if dtype == "float32":
        assert ids_of(start(worker, prompt, 8)) == reference_ids(own, prompt, 8)
    else:
        plain, own = with_exact_nf4(plain), with_exact_nf4(own)
    served = []
    Tap(worker).after = lambda chunk, logits: served.append(torch.tensor(logits))
    list(start(worker, prompt, 1, cache_salt="cold"))
    right, wrong = (model(torch.tensor([prompt])).logits[0, -1] for model in (own, plain))
    assert mean_kl(right, served[0]) < (1e-6 if dtype == "float32" else mean_kl(right, wrong) / 3)
    assert mean_kl(right, wrong) > 1e-3  # so a plain Llama would not have passed


def test_a_family_that_nobody_has_seen_is_fused(load, old_checkpoint):
    worker = load(old_checkpoint("unbatchable"))
    assert worker.info.runner_reason == "2 layers: RMSNorm, gated silu, rotary"
    assert [check.name for check in worker.info.checks][-2:] == [
        "parts = own code",
        "fused = own forward",
    ]


def test_a_parameter_without_a_place(load, tmp_path):
    code = "def hook(model): model.model.layers[1].spare = torch.nn.Parameter(torch.zeros(3))"
    folder, _, own = clone(tmp_path, code, {})
    torch.save(own.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "no place for model.layers.1.spare" in load(folder).info.runner_reason


def test_angles_that_are_chosen_by_the_prompts_length(load, tmp_path):
    code = SCORES + "s * (1 + (config.use_dynamic_ntk and len(at) > config.seq_length))"
    folder, _, _ = clone(tmp_path, code, {"use_dynamic_ntk": True, "seq_length": 128})
    assert "--max-model-len 128 would avoid" in load(folder).info.runner_reason
    assert load(folder, max_model_len=128).info.runner == "fused"
