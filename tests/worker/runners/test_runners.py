"""These tests compare both runners with transformers' own `generate`, on its built-in models."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import support
from tests.oracles import passages, reference_logits, with_exact_nf4
from tests.served_logits import served_logits
from tests.support import (
    GPT2,
    SMOL,
    ids_of,
    input_processor_of,
    reference_ids,
    save_tiny,
    staggered,
    start,
)
from worker import LoadError
from worker.engine.request import EngineRequest
from worker.runners.checks import mean_kl

PROMPTS = [np.random.RandomState(n).randint(3, 380, n).tolist() for n in (37, 1, 70, 12)]
COUNTS = [30, 20, 9, 24]
LONGEST_OUTPUT = 30

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0, 2.0] * 4}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
UNTIED = {"tie_word_embeddings": False}  # or a scaled embedding only ever repeats its token
SMALL = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
FUSED = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "odd": ("llama", {"hidden_size": 72, "head_dim": 10, "intermediate_size": 100}),
    "mistral": ("mistral", {"sliding_window": 33}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 96}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "glm": ("glm", {"head_dim": 16}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "relu2": ("arcee", {}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "opt": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "neox": ("gpt_neox", {}),
    "falcon": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "bloom": ("bloom", {"hidden_size": 72, "num_attention_heads": 6}),
    "mpt": ("mpt", {"attn_config": {"clip_qkv": 1.5}}),
    "gemma": (
        "gemma2",
        {"sliding_window": 9, "head_dim": 16, "final_logit_softcapping": 3.0, **UNTIED},
    ),
    "capped scores": (
        "gemma2",
        {"head_dim": 16, "attn_logit_softcapping": 2.5, "query_pre_attn_scalar": 16, **UNTIED},
    ),
    "granite": ("granite", {"residual_multiplier": 0.4, "logits_scaling": 0.5, **MULTIPLIERS}),
    "olmo2": ("olmo2", {}),
    "cohere": ("cohere", {"use_qk_norm": True, "logit_scale": 0.7}),
    "experts": ("mixtral", {"num_local_experts": 4}),
    "gated shared": (
        "qwen2_moe",
        {"num_experts": 6, "shared_expert_intermediate_size": 40, **SMALL},
    ),
    "sigmoid": ("glm4_moe", {"n_routed_experts": 6, "routed_scaling_factor": 1.5, **SMALL}),
}
GENERIC = {
    "mamba": ("mamba", {}),
    "post-norm": ("opt", {"do_layer_norm_before": False, "ffn_dim": 96, "word_embed_proj_dim": 64}),
    "llama4": (
        "llama4_text",
        {
            "floor_scale": 40,
            "head_dim": 16,
            "no_rope_layer_interval": 2,
            "num_local_experts": 2,
            "intermediate_size_mlp": 64,
        },
    ),
    "rwkv": ("rwkv", {"rescale_every": 1}),
}


@pytest.fixture(scope="module")
def fused_checkpoint(tmp_path_factory):
    """Return a function that gives the folder of a model in FUSED, and the model."""

    @functools.cache
    def build(name):
        kind, values = FUSED[name]
        return save_tiny(tmp_path_factory.mktemp("fused"), kind, **values)

    return build


@functools.cache
def continuations(model):
    """Return what `generate` writes after each of PROMPTS."""
    return [reference_ids(model, prompt, LONGEST_OUTPUT) for prompt in PROMPTS]


def assert_generates(worker, prompts, outputs):
    """Run the prompts in one batch, and then each alone, from the prefix cache."""
    expected = [ids[:count] for ids, count in zip(outputs, COUNTS, strict=True)]
    assert list(map(ids_of, staggered(worker, prompts, COUNTS))) == expected
    for prompt, ids in zip(prompts, expected, strict=True):
        assert ids_of(start(worker, prompt, len(ids))) == ids


def generate_each(model, prompts):
    pairs = zip(prompts, COUNTS, strict=True)
    return [reference_ids(model, prompt, count) for prompt, count in pairs]


@pytest.mark.parametrize(
    ("path", "runner"), [(SMOL, "fused"), (SMOL, "generic"), (GPT2, "generic"), (GPT2, "fused")]
)
@pytest.mark.sweep(every=4)
@pytest.mark.slow
def test_real_models_match_generate(load, path, runner):
    worker = load(path, runner=runner)
    assert [check for check in worker.info.checks if not check.passed] == []
    texts = ["The well is deep, and", "Hi", "def add(a, b):\n    " * 5, "Paris is the capital of"]
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    prompts = [input_processor_of(worker).encode(text) for text in texts]
    assert_generates(worker, prompts, generate_each(model, prompts))


@pytest.mark.parametrize("name", GENERIC)
@pytest.mark.slow
def test_generic_runner_matches_generate(load, tmp_path, name):
    folder, model = save_tiny(tmp_path, GENERIC[name][0], **GENERIC[name][1])
    worker = load(folder, max_step_tokens=32)
    # RWKV gives other logits in a batch, which the start-up check must notice.
    assert (worker.info.runner, worker.info.batching) == ("generic", name != "rwkv")
    assert_generates(worker, PROMPTS, generate_each(model, PROMPTS))
    with pytest.raises(LoadError, match="--runner fused cannot serve"):
        load(folder, runner="fused")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *itertools.product(FUSED, ["auto"]),
        *(pytest.param(name, "torch", marks=pytest.mark.sweep(every=4)) for name in FUSED),
        # The kernels' own driver holds every part of the other sets against the portable one.
        *itertools.product(["odd", "gemma", "bloom", "sigmoid"], ["portable"]),
    ],
)
@pytest.mark.slow
def test_fused_runner_matches_generate(load, fused_checkpoint, name, kernels):
    """The prompts run batched and in chunks, then from the prefix cache, then with preemption."""
    folder, model = fused_checkpoint(name)
    worker = load(folder, kernels=kernels, max_step_tokens=32)
    assert worker.info.runner == "fused", worker.info.runner_reason
    expected = continuations(model)
    assert_generates(worker, PROMPTS, expected)
    assert support.run_with_preemption(worker, PROMPTS, LONGEST_OUTPUT) == expected


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_longrope_switches_for_each_sequence_alone(load, tmp_path, runner):
    folder, model = save_tiny(
        tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=48
    )
    expected = []
    for prompt, count in zip(PROMPTS, COUNTS, strict=True):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    worker = load(folder, runner=runner, max_step_tokens=32)
    for _ in range(2):
        assert list(map(ids_of, staggered(worker, PROMPTS, COUNTS))) == expected


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_dynamic_ntk_follows_each_sequences_own_length(load, tmp_path, kernels):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    folder, model = save_tiny(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=48)
    prompts = [PROMPTS[2][:60], PROMPTS[2][:37], PROMPTS[2], PROMPTS[3]]
    expected = [reference_ids(copy.deepcopy(model), prompt, 40) for prompt in prompts]
    worker = load(folder, runner="fused", kernels=kernels, max_model_len=128, max_step_tokens=32)
    for _ in ("cold", "from the prefix cache"):
        assert list(map(ids_of, staggered(worker, prompts, [40] * 4))) == expected


def test_generated_tokens_are_reused(load, small_llama):
    worker = load(small_llama)
    history = PROMPTS[3] + ids_of(start(worker, PROMPTS[3], 40))
    events = list(start(worker, [*history, 7], 8))
    assert events[-1].usage.cached_tokens == 51  # all that were computed
    assert ids_of(events) == ids_of(start(load(small_llama), [*history, 7], 8))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["llama"], ["float32", "float16", "bfloat16", "int8", "int4"]),
        *itertools.product(["gemma", "bloom", "gated shared", "sigmoid"], ["bfloat16", "int4"]),
    ],
)
@pytest.mark.sweep(every=2)
@pytest.mark.slow
def test_native_logits_are_bit_identical_whatever_runs_beside(load, fused_checkpoint, name, dtype):
    folder, _ = fused_checkpoint(name)

    def scores(events):
        return [event.score for event in events]

    options = {"logprobs": 5, "temperature": 1, "seed": 3}
    alone = load(folder, dtype, runner="fused", threads=1)
    expected = [scores(start(alone, p, n, **options)) for p, n in zip(PROMPTS, COUNTS, strict=True)]
    crowded = load(folder, dtype, runner="fused", threads=3, max_step_tokens=13)
    for _ in ("cold", "from the prefix cache"):
        assert list(map(scores, staggered(crowded, PROMPTS, COUNTS, **options))) == expected


@pytest.mark.parametrize("name", ["fused", "generic", "gemma", "glm4"])
def test_prompt_scores(load, tmp_path, old_checkpoint, name):
    kind, values = FUSED.get(name, ("llama", {}))
    if name == "glm4":
        workers = [load(old_checkpoint(name), runner=runner) for runner in ("generic", "fused")]
        logits = served_logits(workers.pop(), [PROMPTS[2]])
    else:
        folder, model = save_tiny(tmp_path, kind, **values)
        workers = [
            load(folder, runner="fused" if name == "fused" else "generic", max_step_tokens=50)
        ]
        logits = reference_logits(model, [PROMPTS[2]])
    expected = logits.log_softmax(-1)[range(69), PROMPTS[2][1:]].tolist()
    for _ in ("cold", "with the prompt cached"):
        [events] = workers[0].engine.submit(
            [EngineRequest(PROMPTS[2], 2, logprobs=1, score_prompt=True)]
        )
        actual = [score.logprob for score in next(events).prompt_scores]
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_quantized_logits_stay_close(load):
    texts = passages(SMOL, 2, 128)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    exact, exact_nf4 = (
        reference_logits(model, texts),
        reference_logits(with_exact_nf4(model), texts),
    )
    assert mean_kl(exact, served_logits(load(SMOL, "int8"), texts)) < 0.01
    assert mean_kl(exact_nf4, served_logits(load(SMOL, "int4"), texts)) < 0.01
