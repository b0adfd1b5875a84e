"""Models that look like Llama to a short probe are declined, or served exactly."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from tests.oracles import with_exact_nf4
from tests.support import Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from tests.worker.model.tracing.look_alikes import (
    LARGE_TOKEN,
    SERVED,
    TRACED,
    hook,
    save_look_alike,
    scores,
)
from worker.compat.imports import CustomCode
from worker.compat.shims import Shims
from worker.model.spec import UnsupportedError
from worker.model.tracing.equivalence import find_representative_layers
from worker.model.tracing.structure import trace_structure
from worker.runners.checks import mean_kl

# Serving these is slow, so `make test` only checks that they are declined, and why.
SERVED_ONLY_IN_FULL_RUNS = [
    "scaling from position 2048",
    "dynamic NTK in the code",
    "a window only in prefill",
    "a clip in one layer",
    "a norm that gives up on large values",
    "positions that restart after EOS",
    "padding that is masked by its id",
]
ALWAYS_SERVED_IN_INT4 = ["a window in the code", "a soft cap in the code"]
FUSED = [name for name, case in SERVED.items() if case.reason is None]
DECLINED = {name: case for name, case in TRACED.items() if case.reason}
DECLINED |= {name: SERVED[name] for name in SERVED_ONLY_IN_FULL_RUNS}


def served_cases():
    """Return every served look-alike in float32, and the fused ones in int4 too."""
    cases = []
    for name in SERVED:
        marks = [pytest.mark.extended] if name in SERVED_ONLY_IN_FULL_RUNS else []
        cases.append(pytest.param(name, "float32", marks=marks))
    for name in FUSED:
        marks = [] if name in ALWAYS_SERVED_IN_INT4 else [pytest.mark.extended]
        cases.append(pytest.param(name, "int4", marks=marks))
    return cases


@torch.inference_mode()
def traced_decoder(folder, config, dtype=torch.float32):
    """Return the decoder spec of the folder's class `Own`, without starting a worker."""
    model_class = CustomCode(folder, Shims()).find_class("own.Own")
    model = model_class(config).to(dtype).eval()
    token_ids = list(range(17, 10, -1))
    return trace_structure(model, config, DynamicCache, token_ids, config.max_position_embeddings)


def revealing_prompt(case):
    """Return a prompt on which the look-alike differs from a plain Llama."""
    prompt = np.random.RandomState(0).randint(3, LARGE_TOKEN, case.prompt_length).tolist()
    if case.prompt_length == 50:  # The short prompts are those that need large values.
        prompt[-5:] = range(LARGE_TOKEN + 1, LARGE_TOKEN + 6)
    return [*prompt, *case.suffix]


def last_logits(model, prompt):
    return model(input_ids=torch.tensor([prompt])).logits[0, -1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), served_cases())
@torch.inference_mode()
def test_a_look_alike_is_served_as_its_code_computes(load, tmp_path, name, dtype):
    case = SERVED[name]
    folder, plain, custom = save_look_alike(tmp_path, case.code, case.config)
    # AVX2's rounding in int4 moves this one model's logits more than its window does.
    kernels = "portable" if (name, dtype) == ("a window in the last layer", "int4") else "auto"
    worker = load(folder, dtype, max_step_tokens=256, kernels=kernels)
    expected_runner = "generic" if case.reason else "fused"
    assert worker.info.runner == expected_runner, worker.info.runner_reason
    if case.reason:
        assert case.reason in worker.info.runner_reason

    prompt = revealing_prompt(case)
    if dtype == "float32":
        assert ids_of(start(worker, prompt, 8)) == reference_ids(custom, prompt, 8)
    else:
        plain = with_exact_nf4(plain)
        custom = with_exact_nf4(custom)

    served = []
    Tap(worker).after = lambda chunk, logits: served.append(torch.tensor(logits))
    list(start(worker, prompt, 1, cache_salt="cold"))
    expected = last_logits(custom, prompt)
    plain_kl = mean_kl(expected, last_logits(plain, prompt))
    max_kl = 1e-6 if dtype == "float32" else plain_kl / 3
    assert mean_kl(expected, served[0]) < max_kl
    assert plain_kl > 1e-3  # So a plain Llama would not have passed.


@pytest.mark.parametrize("name", DECLINED)
def test_a_look_alike_is_declined(tmp_path, name):
    """The input that would show the difference is never tried."""
    case = DECLINED[name]
    folder, _, custom = save_look_alike(tmp_path, case.code, case.config)
    with pytest.raises(UnsupportedError, match=case.reason):
        traced_decoder(folder, custom.config)


@pytest.mark.parametrize("name", [name for name in TRACED if name not in DECLINED])
def test_a_harmless_difference_is_accepted(tmp_path, name):
    case = TRACED[name]
    folder, _, custom = save_look_alike(tmp_path, case.code, case.config)
    decoder = traced_decoder(folder, custom.config)
    expected_window = 20_000 if "window" in name else 0
    assert {layer.mixer.sliding_window for layer in decoder.layers} == {expected_window}


@pytest.mark.slow
def test_a_difference_in_float16_alone_is_declined_only_there(tmp_path):
    code = hook("on_mlp(model, lambda y: y.clamp(-90, 90) if y.dtype == torch.float16 else y)")
    folder, _, custom = save_look_alike(tmp_path, code)
    source = (folder / "own.py").read_text()
    (folder / "own.py").write_text(source.replace("s + mask)", "s + mask.to(s.dtype))"))
    for dtype in (torch.float32, torch.bfloat16):
        assert len(traced_decoder(folder, custom.config, dtype).layers) == 4
    with pytest.raises(UnsupportedError, match=r"computes differently in float16 \(clamp\)"):
        traced_decoder(folder, custom.config, torch.float16)


def test_code_may_take_its_dtype_from_a_buffer(tmp_path):
    code = hook(
        "model.register_buffer('example', torch.ones(1), persistent=False)",
        "cast = lambda _, args, angles: tuple(a.to(model.example.dtype) for a in angles)",
        "model.model.rotary_emb.register_forward_hook(cast)",
    )
    folder, _, custom = save_look_alike(tmp_path, code)
    assert len(traced_decoder(folder, custom.config, torch.bfloat16).layers) == 4


def test_equivalent_layers_share_a_representative(tmp_path):
    _, model = save_tiny(tmp_path, "gemma2", num_hidden_layers=6, sliding_window=9)
    model.to("meta")
    assert find_representative_layers(model.model.layers, model.config) == [0, 1] * 3


# `change` is an expression for the output `y` of one expert. `self.odd` is true in one layer.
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("y", None),
        ("y * 2 if expert == 37 else y", "no supported part"),
        ("y * 2 if expert == 37 and self.odd else y", "no supported part"),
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
            traced_decoder(folder, model.config)
    else:
        layers = traced_decoder(folder, model.config).layers
        names = [layer.moe.experts[63].down.name for layer in layers]
        assert names == [f"model.layers.{index}.mlp.experts.down_proj" for index in range(4)]


def test_a_family_that_nobody_has_seen_is_fused(load, old_checkpoint):
    worker = load(old_checkpoint("unbatchable"))
    assert worker.info.runner_reason == "2 layers: RMSNorm, gated silu, rotary"
    assert [check.name for check in worker.info.checks][-2:] == [
        "parts = own code",
        "fused = own forward",
    ]


@pytest.mark.slow
def test_a_parameter_that_no_part_uses_is_declined(load, tmp_path):
    code = "def hook(model): model.model.layers[1].spare = torch.nn.Parameter(torch.zeros(3))"
    folder, _, custom = save_look_alike(tmp_path, code)
    torch.save(custom.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "uses the parameter model.layers.1.spare" in load(folder).info.runner_reason


@pytest.mark.slow
def test_code_that_needs_its_weights_is_declined_in_plain_words(load, tmp_path):
    code = hook("on_mlp(model, lambda y: y + 0 // divisor(model))")
    code += "def divisor(model): return isinstance(model.model.norm.weight, torch.nn.Parameter)"
    folder, _, _ = save_look_alike(tmp_path, code)
    assert "its forward cannot be traced with fake weights" in load(folder).info.runner_reason


@pytest.mark.slow
def test_angles_that_are_chosen_by_the_prompts_length(load, tmp_path):
    code = scores("s * (1 + (config.use_dynamic_ntk and len(at) > config.seq_length))")
    folder, _, _ = save_look_alike(tmp_path, code, {"use_dynamic_ntk": True, "seq_length": 128})
    assert "--max-model-len 128 would avoid" in load(folder).info.runner_reason
    assert load(folder, max_model_len=128).info.runner == "fused"
