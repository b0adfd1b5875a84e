"""Adapters that PEFT itself has trained must give the same results here as in PEFT."""

import json
import shutil
from dataclasses import dataclass, field

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.live import serving
from tests.old_code import recipes
from tests.oracles import load_reference, reference_logits
from tests.served_logits import served_logits
from tests.support import Tap, ids_of, save_tiny, start
from worker import LoadError, RequestError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.model import build_model, build_skeleton, read_model_weights
from worker.runners.checks import mean_kl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = [list(range(10, 50))]
ALL_LINEAR = {"target_modules": "all-linear"}


def load_base(base):
    if not (base / "pytorch_model.bin").exists():
        return AutoModelForCausalLM.from_pretrained(base)
    # This is old custom code, which transformers cannot load without the shims.
    classes = ModelClasses(Checkpoint.find(str(base)), trusted=True)
    return build_model(
        classes, torch.float32, read_model_weights(classes, build_skeleton(classes)), lambda _: None
    )


def train(base, folder, tokens=None, seed=0, **settings):
    """Train an adapter for a few steps, save it, and return PEFT's model with it.

    `tokens` is a new size for the vocabulary, and `settings` are passed to `LoraConfig`.
    """
    torch.manual_seed(seed)
    model = load_base(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **settings}))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(3):
        ids = torch.randint(3, 380, (2, 24))
        logits = model(input_ids=ids, return_dict=True).logits[:, :-1].float()
        torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return model.eval()


def assert_same(expected, actual):
    """Compare logits. Tokens that only another adapter has must have minus infinity."""
    width = expected.shape[1]
    torch.testing.assert_close(actual[:, :width], expected, rtol=0, atol=2e-3)
    assert actual[:, width:].isneginf().all()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama", attention_bias=True)[0]


@dataclass(frozen=True)
class Case:
    """A case is a base model, the arguments of `train`, and the runner that should serve them."""

    model_type: str  # This is a built-in model type, or the name of a recipe of old code.
    training: dict
    config: dict = field(default_factory=dict)
    runner: str = "fused"


TIED = {"tie_word_embeddings": True}
EMBEDDING_AND_HEAD = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
CASES = {
    "scaling": Case(
        "llama",
        {
            **ALL_LINEAR,
            "use_rslora": True,
            "rank_pattern": {"1.mlp.up_proj": 19},
            "alpha_pattern": {"v_proj": 20, "^model.layers.0.mlp.down_proj": 3},
        },
    ),
    "added tokens": Case("llama", {"tokens": 390, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied head": Case("llama", {"tokens": 390, "target_modules": ["lm_head"]}, TIED),
    "fewer tokens": Case("llama", {"tokens": 381}, TIED),
    "tied embedding and head": Case("gemma", {"tokens": 390, **EMBEDDING_AND_HEAD}, TIED),
    "tied, one saved": Case("llama", {"modules_to_save": ["embed_tokens"]}, TIED),
    "trained tokens": Case("llama", {"tokens": 390, "trainable_token_indices": [12, 388]}, TIED),
    "conv1d": Case("gpt2", {**ALL_LINEAR, "fan_in_fan_out": True}),
    "dora": Case("qwen2", {**ALL_LINEAR, "use_dora": True}, runner="generic"),
    "norms and biases": Case(
        "qwen2",
        {"modules_to_save": ["input_layernorm"], "bias": "all", "lora_bias": True},
        runner="generic",
    ),
    "old code": Case("chatglm3", ALL_LINEAR),
}


def assert_mixed_batch_equals_single_requests(worker):
    requests = [([20, 30, 40], "tuned"), ([20, 30, 40], None), ([9, 8], "tuned")]
    tap = Tap(worker)
    tap.hold()
    streams = [start(worker, prompt, 4, model=name) for prompt, name in requests]
    tap.reset()
    batched = list(map(ids_of, streams))
    assert batched == [ids_of(start(worker, prompt, 4, model=name)) for prompt, name in requests]


@pytest.mark.slow
@pytest.mark.parametrize("case_name", CASES)
def test_results_are_pefts(load, tmp_path, case_name):
    case = CASES[case_name]
    folder = tmp_path / "base"
    if case.model_type in recipes.RECIPES:
        recipes.build(case.model_type, folder)
    else:
        save_tiny(folder, case.model_type, **case.config)
    expected = reference_logits(train(folder, tmp_path / "lora", **case.training), TEXT)
    base_logits = reference_logits(load_base(folder), TEXT)
    assert (expected[:, :380] - base_logits[:, :380]).abs().max() > 0.1

    configurations = [{}, {"kernels": "torch"}]
    if case.runner == "fused":  # Otherwise the first configuration is the generic runner already.
        configurations.append({"runner": "generic"})
    for options in configurations:
        worker = load(folder, lora={"tuned": tmp_path / "lora"}, **options)
        if not options:
            assert worker.info.runner == case.runner, worker.info.runner_reason
        assert_mixed_batch_equals_single_requests(worker)
        assert_same(expected, served_logits(worker, TEXT, adapter=1))
        assert_same(base_logits, served_logits(worker, TEXT))


def test_an_adapter_finds_its_base(load, base, tmp_path):
    model = train(base, tmp_path, **ALL_LINEAR, bias="all", modules_to_save=["norm"])
    worker = load(tmp_path)
    assert worker.info.runner == "fused", worker.info.runner_reason
    prompt = torch.tensor([[5, 6, 7]])
    greedy = model.generate(input_ids=prompt, max_new_tokens=5, do_sample=False, eos_token_id=-1)
    assert ids_of(start(worker, [5, 6, 7], 5)) == greedy[0, 3:].tolist()
    assert_same(reference_logits(model, TEXT), served_logits(worker, TEXT, adapter=1))


@pytest.mark.slow
def test_int4_is_pefts_over_bitsandbytes(load, base, tmp_path):
    train(base, tmp_path, **ALL_LINEAR)
    quantized = load_reference(base, "int4", "cpu")
    base_logits = reference_logits(quantized, TEXT)
    expected = reference_logits(peft.PeftModel.from_pretrained(quantized, tmp_path), TEXT)
    for runner in ("fused", "generic"):
        actual = served_logits(load(tmp_path, "int4", runner=runner), TEXT, adapter=1)
        assert mean_kl(expected, actual) < min(0.035, mean_kl(expected, base_logits) / 8)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_adapters_share_a_batch_but_no_prefix(load, base, tmp_path, runner):
    for seed, settings in enumerate([ALL_LINEAR, {"r": 1}, {**EMBEDDING_AND_HEAD, "r": 33}]):
        train(base, tmp_path / str(seed), seed=seed, **settings)
    lora = {name: tmp_path / name for name in "012"}
    worker = load(base, "int4" if runner == "fused" else "float32", lora=lora, runner=runner)
    names = ["0", "1", None, "2", "0"]
    tap = Tap(worker)
    tap.hold()
    streams = [start(worker, TEXT[0], 8, model=name, logprobs=0) for name in names]
    tap.reset()
    together = [list(stream) for stream in streams]
    assert tap.widest == 5
    assert [events[-1].usage.cached_tokens > 0 for events in together] == [False] * 4 + [True]
    assert len({tuple(ids_of(events)) for events in together}) == 4
    for name, events in zip(names, together, strict=True):
        alone = list(start(worker, TEXT[0], 8, model=name, logprobs=0, cache_salt="alone"))
        assert ids_of(alone) == ids_of(events)
        if runner == "fused":  # The C kernels are batch-invariant.
            assert [event.score for event in alone] == [event.score for event in events]
    with pytest.raises(RequestError, match=r"only the models .*, 0, 1, 2"):
        start(worker, [5], 1, model="3")


@pytest.mark.slow
def test_model_chooses_on_every_route(tiny_llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<well>"])
    tokenizer.chat_template = "{% for m in messages %}<well>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    train(tiny_llama, tmp_path, **ALL_LINEAR)
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "temperature": 0}
    with serving(tiny_llama, lora=[f"tuned={tmp_path}"]) as live:
        listed = live.client.get("/v1/models").json()["data"]
        assert [card["id"] for card in listed] == [str(tiny_llama), "tuned"]
        assert live.client.get("/v1/models/tuned").json()["parent"] == str(tiny_llama)
        ids = live.post("/tokenize", messages=chat["messages"], model="tuned").json()["tokens"]
        assert ids == tokenizer.encode("<well>a")
        text = live.text(**chat, model="tuned")
        assert text != live.text(input_ids=ids[1:], max_tokens=4, temperature=0)
        reply = live.post("/v1/chat/completions", **chat, model="tuned").json()
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("tuned", text)
        live.tap.say([ids[0]])
        assert live.text(prompt="a", model="tuned") == "<well>"
        for route in ("/generate", "/v1/chat/completions", "/tokenize"):
            assert live.post(route, messages=chat["messages"], model="tunde").status_code == 404


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(base, folder)
    return folder


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "type IA3.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, {}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"use_qalora": True}, {}, "use_qalora"),
        ({"target_parameters": ["experts.up"]}, {}, "target_parameters"),
        ({"base_model_name_or_path": "/no/such/base"}, {}, "--model-path BASE --lora NAME="),
        ({}, {Q_PROJ + "lora_E": torch.ones(4, 1)}, "lora_E"),
        (
            {},
            {Q_PROJ.replace("0", "7") + "lora_A.weight": torch.ones(4, 64)},
            "is for .*base.*no such module",
        ),
        ({}, {Q_PROJ + "lora_A.weight": torch.ones(4, 96)}, r"is \[64, 96\], not \[64, 64\]"),
        ({}, {Q_PROJ + "lora_A.weight": torch.full((4, 64), torch.nan)}, "NaN"),
        ({}, {"model.embed_tokens.weight": torch.ones(390, 64)}, "no head for them"),
        ({}, None, "no weights"),
    ],
)
def test_the_rest_is_refused_by_name(load, adapter, tmp_path, settings, tensors, message):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
    weights = {} if tensors is None else load_file(adapter / "adapter_model.safetensors") | tensors
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def rename_tensors(folder, old, new):
    path = folder / "adapter_model.safetensors"
    renamed = {key.replace(old, new): tensor.clone() for key, tensor in load_file(path).items()}
    save_file(renamed, path)


def test_patterns_are_of_the_names_that_it_was_trained_under(load, base, tmp_path):
    model = train(base, tmp_path, alpha_pattern={"model.layers.0.self_attn.q_proj": 40})
    settings = tmp_path / "adapter_config.json"
    settings.write_text(settings.read_text().replace("model.layers", "model.language_model.layers"))
    rename_tensors(tmp_path, "model.layers", "model.language_model.layers")
    assert_same(reference_logits(model, TEXT), served_logits(load(tmp_path), TEXT, adapter=1))


@pytest.mark.parametrize("prefix", ["module.base_model.model.", "base_model.model.module."])
def test_an_adapter_as_trainers_leave_it(load, base, tmp_path, prefix):
    model = train(base, tmp_path, alpha_pattern={"q_proj": 40})
    settings = tmp_path / "adapter_config.json"
    lower_case = {"peft_type": "lora", "task_type": "causal_lm"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | lower_case))
    rename_tensors(tmp_path, "base_model.model.", prefix)
    assert_same(reference_logits(model, TEXT), served_logits(load(tmp_path), TEXT, adapter=1))
