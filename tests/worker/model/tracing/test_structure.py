"""Models that look like Llama to a short probe are declined, or served exactly."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from bench.quality import with_exact_nf4
from tests.support import Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from tests.worker.model.tracing.look_alikes import (
    LOUD,
    SEARCHED,
    SERVED,
    clone,
    hook,
    scores,
)
from worker.compat.imports import CustomCode
from worker.compat.shims import Shims
from worker.model.spec import UnsupportedError
from worker.model.tracing.finding import prove_structure
from worker.model.tracing.kinds import find_first_layers
from worker.runners.checks import mean_kl

FUSED = [name for name, case in SERVED.items() if case.reason is None]


@torch.inference_mode()
def search(folder, config, dtype=torch.float32):
    """The parts of the class `Own`, found without starting a worker."""
    model = CustomCode(folder, Shims()).find_class("own.Own")(config).to(dtype).eval()
    text = list(range(17, 10, -1))
    return prove_structure(model, config, DynamicCache, text, config.max_position_embeddings)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in SERVED), *((n, "int4") for n in FUSED)]
)
@torch.inference_mode()
def test_a_look_alike(load, tmp_path, name, dtype):
    case = SERVED[name]
    folder, plain, own = clone(tmp_path, case.code, case.config)
    worker = load(folder, dtype, max_step_tokens=256)
    assert worker.info.runner == ("generic" if case.reason else "fused"), worker.info.runner_reason
    assert (case.reason or "") in worker.info.runner_reason
    prompt = np.random.RandomState(0).randint(3, LOUD, case.length).tolist()
    if case.length == 50:
        prompt[-5:] = range(LOUD + 1, LOUD + 6)
    prompt += case.special
    if dtype == "float32":
        assert ids_of(start(worker, prompt, 8)) == reference_ids(own, prompt, 8)
    else:
        plain, own = with_exact_nf4(plain), with_exact_nf4(own)
    served = []
    Tap(worker).after = lambda chunk, logits: served.append(torch.tensor(logits))
    list(start(worker, prompt, 1, cache_salt="cold"))
    right, wrong = (model(input_ids=torch.tensor([prompt])).logits[0, -1] for model in (own, plain))
    assert mean_kl(right, served[0]) < (1e-6 if dtype == "float32" else mean_kl(right, wrong) / 3)
    assert mean_kl(right, wrong) > 1e-3  # so a plain Llama would not have passed


@pytest.mark.parametrize("name", SEARCHED)
def test_what_sets_a_difference_off_need_not_be_tried(tmp_path, name):
    case = SEARCHED[name]
    folder, _, own = clone(tmp_path, case.code, case.config)
    if case.reason:
        with pytest.raises(UnsupportedError, match=case.reason):
            search(folder, own.config)
    else:
        windows = {layer.attention.window for layer in search(folder, own.config).layers}
        assert windows == {20_000 if "window" in name else 0}


def test_a_difference_in_float16_alone(tmp_path):
    code = hook("on_mlp(model, lambda y: y.clamp(-90, 90) if y.dtype == torch.float16 else y)")
    folder, _, own = clone(tmp_path, code, {})
    source = (folder / "own.py").read_text()
    (folder / "own.py").write_text(source.replace("s + mask)", "s + mask.to(s.dtype))"))
    for dtype in (torch.float32, torch.bfloat16):
        assert len(search(folder, own.config, dtype).layers) == 4
    with pytest.raises(UnsupportedError, match=r"computes differently in float16 \(clamp\)"):
        search(folder, own.config, torch.float16)


def test_code_that_takes_its_type_from_a_buffer(tmp_path):
    code = hook(
        "model.register_buffer('example', torch.ones(1), persistent=False)",
        "cast = lambda _, args, angles: tuple(a.to(model.example.dtype) for a in angles)",
        "model.model.rotary_emb.register_forward_hook(cast)",
    )
    folder, _, own = clone(tmp_path, code, {})
    assert len(search(folder, own.config, torch.bfloat16).layers) == 4


def test_layers_of_one_kind_are_tried_once(tmp_path):
    _, model = save_tiny(tmp_path, "gemma2", num_hidden_layers=6, sliding_window=9)
    model.to("meta")
    assert find_first_layers(model.model.layers, model.config) == [0, 1] * 3


EXPERTS = """
import torch
from transformers import Qwen3MoeForCausalLM

class Experts(torch.nn.Module):
    def __init__(self, stacked, odd):
        super().__init__()
        self.gate_up_proj, self.down_proj = stacked.gate_up_proj, stacked.down_proj
        self.odd = odd

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            gate, up = torch.nn.functional.linear(x[rows], self.gate_up_proj[expert]).chunk(2, -1)
            y = torch.nn.functional.silu(gate) * up
            y = torch.nn.functional.linear(y, self.down_proj[expert])
            total.index_add_(0, rows, ({change}) * weights[rows, ranks, None])
        return total

class Own(Qwen3MoeForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.mlp.experts = Experts(layer.mlp.experts, odd=index == 2)
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("y", None),
        ("y * 2 if expert == 37 else y", "no part"),
        ("y * 2 if expert == 37 and self.odd else y", "no part"),
        ("y.clamp(max=50) if expert == 5 else y", "on large values"),
        ("y * ~((chosen[rows, :1] == 5) & (chosen[rows, 1:2] == 3))", "certain choices of experts"),
        ("y * 0 if len(rows) > 200 else y", "about 200 tokens"),
    ],
)
def test_a_difference_in_one_expert_of_64(tmp_path, change, reason):
    sizes = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    folder, model = save_tiny(
        tmp_path, "qwen3_moe", num_hidden_layers=4, max_position_embeddings=512, **sizes
    )
    give_own_code(folder, EXPERTS.format(change=change))
    if reason:
        with pytest.raises(UnsupportedError, match=reason):
            search(folder, model.config)
    else:
        layers = search(folder, model.config).layers
        names = [layer.experts.each[63].down.name for layer in layers]
        assert names == [f"model.layers.{i}.mlp.experts.down_proj" for i in range(4)]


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


def test_code_that_needs_its_weights_is_declined_in_plain_words(load, tmp_path):
    code = hook("on_mlp(model, lambda y: y + 0 // divisor(model))")
    code += "def divisor(model): return isinstance(model.model.norm.weight, torch.nn.Parameter)"
    reason = load(clone(tmp_path, code, {})[0]).info.runner_reason
    assert "its forward cannot be traced without its weights" in reason


def test_angles_that_are_chosen_by_the_prompts_length(load, tmp_path):
    code = scores("s * (1 + (config.use_dynamic_ntk and len(at) > config.seq_length))")
    folder, _, _ = clone(tmp_path, code, {"use_dynamic_ntk": True, "seq_length": 128})
    assert "--max-model-len 128 would avoid" in load(folder).info.runner_reason
    assert load(folder, max_model_len=128).info.runner == "fused"
