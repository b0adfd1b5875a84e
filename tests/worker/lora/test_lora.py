"""Adapters that the real PEFT has trained give PEFT's results."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import plain
from bench.quality import own_logits, served_logits
from tests.live import serving
from tests.old_code import recipes
from tests.support import Tap, ids_of, save_tiny, start
from worker import LoadError, RequestError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.model import fill, skeleton_of, weights_of
from worker.runners.checks import mean_kl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = [list(range(10, 50))]
ALL = {"target_modules": "all-linear"}


def load_base(base):
    if not (base / "pytorch_model.bin").exists():
        return AutoModelForCausalLM.from_pretrained(base)
    classes = ModelClasses(
        Checkpoint.find(str(base)), True
    )  # old code, which transformers cannot load
    return fill(classes, torch.float32, weights_of(classes, skeleton_of(classes)), lambda _: None)


def train(base, folder, tokens=None, seed=0, model=None, **settings):
    torch.manual_seed(seed)
    model = model or load_base(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **settings}))
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(3):
        ids = torch.randint(3, 380, (2, 24))
        logits = model(input_ids=ids, return_dict=True).logits[:, :-1].float()
        torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return model.eval()


def assert_same(expected, actual):
    width = expected.shape[1]
    torch.testing.assert_close(actual[:, :width], expected, rtol=0, atol=2e-3)
    assert actual[:, width:].isneginf().all()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama", attention_bias=True)[0]


TIED = {"tie_word_embeddings": True}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
CASES = {
    "scaling": (
        *("llama", {}, "fused"),
        ALL
        | {"use_rslora": True, "rank_pattern": {"1.mlp.up_proj": 19}}
        | {"alpha_pattern": {"v_proj": 20, "^model.layers.0.mlp.down_proj": 3}},
    ),
    "added tokens": (
        "llama",
        {},
        "fused",
        {"tokens": 390, "modules_to_save": ENDS["target_modules"][:2]},
    ),
    "tied head": ("llama", TIED, "fused", {"tokens": 390, "target_modules": ["lm_head"]}),
    "fewer tokens": ("llama", TIED, "fused", {"tokens": 381}),
    "tied ends": ("gemma", TIED, "fused", {"tokens": 390, **ENDS}),
    "tied, one saved": ("llama", TIED, "fused", {"modules_to_save": ["embed_tokens"]}),
    "trained tokens": (
        "llama",
        TIED,
        "fused",
        {"tokens": 390, "trainable_token_indices": [12, 388]},
    ),
    "conv1d": ("gpt2", {}, "fused", {**ALL, "fan_in_fan_out": True}),
    "dora": ("qwen2", {}, "generic", {**ALL, "use_dora": True}),
    "norms and biases": (
        *("qwen2", {}, "generic"),
        {"modules_to_save": ["input_layernorm"], "bias": "all", "lora_bias": True},
    ),
    "old code": ("chatglm3", {}, "fused", ALL),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_pefts(load, tmp_path, case):
    kind, values, runner, settings = CASES[case]
    folder = tmp_path / "base"
    recipes.build(kind, folder) if kind in recipes.RECIPES else save_tiny(folder, kind, **values)
    model = train(folder, tmp_path / "lora", **settings)
    expected, plainly = own_logits(model, TEXT), own_logits(load_base(folder), TEXT)
    assert (expected[:, :380] - plainly[:, :380]).abs().max() > 0.1
    for options in ({}, {"runner": "generic"}, {"kernels": "torch"}):
        worker = load(folder, lora={"tuned": tmp_path / "lora"}, **options)
        assert options or worker.info.runner == runner, worker.info.runner_reason
        prompts, tap = [[20, 30, 40], [20, 30, 40], [9, 8]], Tap(worker)
        requests = list(zip(prompts, ["tuned", None, "tuned"], strict=True))
        tap.hold()
        streams = [start(worker, prompt, 4, model=name) for prompt, name in requests]
        tap.reset()
        together = list(map(ids_of, streams))
        assert together == [ids_of(start(worker, p, 4, model=name)) for p, name in requests]
        assert_same(expected, served_logits(worker, TEXT, adapter=1))
        assert_same(plainly, served_logits(worker, TEXT))


def test_an_adapter_finds_its_base(load, base, tmp_path):
    model = train(base, tmp_path, **ALL, bias="all", modules_to_save=["norm"])
    worker = load(tmp_path)
    assert worker.info.runner == "fused", worker.info.runner_reason
    prompt = torch.tensor([[5, 6, 7]])
    greedy = model.generate(input_ids=prompt, max_new_tokens=5, do_sample=False, eos_token_id=-1)
    assert ids_of(start(worker, [5, 6, 7], 5)) == greedy[0, 3:].tolist()
    assert_same(own_logits(model, TEXT), served_logits(worker, TEXT, adapter=1))


def test_int4_is_pefts_over_bitsandbytes(load, base, tmp_path):
    train(base, tmp_path, **ALL)
    rounded = plain.load(base, "int4", "cpu")
    plainly = own_logits(rounded, TEXT)
    expected = own_logits(peft.PeftModel.from_pretrained(rounded, tmp_path), TEXT)
    for runner in ("fused", "generic"):
        actual = served_logits(load(tmp_path, "int4", runner=runner), TEXT, adapter=1)
        assert mean_kl(expected, actual) < min(0.035, mean_kl(expected, plainly) / 8)


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_adapters_share_a_batch_but_no_prefix(load, base, tmp_path, runner):
    for seed, settings in enumerate([ALL, {"r": 1}, {**ENDS, "r": 33}]):
        train(base, tmp_path / str(seed), seed=seed, **settings)
    lora = {name: tmp_path / name for name in "012"}
    worker = load(base, "int4" if runner == "fused" else "float32", lora=lora, runner=runner)
    names, tap = ["0", "1", None, "2", "0"], Tap(worker)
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
        assert runner == "generic" or [e.score for e in alone] == [e.score for e in events]
    with pytest.raises(RequestError, match=r"only the models .*, 0, 1, 2"):
        start(worker, [5], 1, model="3")


def test_model_chooses_on_every_route(tiny_llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<well>"])
    tokenizer.chat_template = "{% for m in messages %}<well>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    train(tiny_llama, tmp_path, **ALL)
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
    train(base, folder := tmp_path_factory.mktemp("adapter"))
    return folder


KEY = "base_model.model.model.layers.0.self_attn.q_proj."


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
        ({}, {KEY + "lora_E": torch.ones(4, 1)}, "lora_E"),
        (
            {},
            {KEY.replace("0", "7") + "lora_A.weight": torch.ones(4, 64)},
            "is for .*base.*no such module",
        ),
        ({}, {KEY + "lora_A.weight": torch.ones(4, 96)}, r"is \[64, 96\], not \[64, 64\]"),
        ({}, {KEY + "lora_A.weight": torch.full((4, 64), torch.nan)}, "NaN"),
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


def test_patterns_are_of_the_names_that_it_was_trained_under(load, base, tmp_path):
    model = train(base, tmp_path, alpha_pattern={"model.layers.0.self_attn.q_proj": 40})
    settings, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    longer = ("model.layers", "model.language_model.layers")
    settings.write_text(settings.read_text().replace(*longer))
    save_file({k.replace(*longer): v.clone() for k, v in load_file(weights).items()}, weights)
    assert_same(own_logits(model, TEXT), served_logits(load(tmp_path), TEXT, adapter=1))


@pytest.mark.parametrize("prefix", ["module.base_model.model.", "base_model.model.module."])
def test_an_adapter_as_trainers_leave_it(load, base, tmp_path, prefix):
    model = train(base, tmp_path, alpha_pattern={"q_proj": 40})
    settings, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    lower_case = {"peft_type": "lora", "task_type": "causal_lm"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | lower_case))
    tensors = load_file(weights).items()
    save_file({k.replace("base_model.model.", prefix): v.clone() for k, v in tensors}, weights)
    assert_same(own_logits(model, TEXT), served_logits(load(tmp_path), TEXT, adapter=1))
