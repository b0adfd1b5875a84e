"""Old custom code, against the ids that the transformers of its era gave."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests import support
from tests.live import serving
from tests.old_code import recipes
from tests.old_code.recipes import MESSAGES, NEW_TOKENS, PROMPTS, RECIPES
from tests.support import ids_of, input_processor_of, staggered, start
from worker import GenerateRequest, LoadError, RequestError, TokenwellError
from worker.compat.shims import SHIMS
from worker.quantization.scales import rounded_to_nf4
from worker.request_types.messages import Conversation
from worker.runners.checks import mean_kl

RECORDED = recipes.recorded()
EXACT = {}  # float32's logits, by name and by whether the weights hold NF4's values
# The most KL in nats that a type may cost.
ROUNDING = {"float16": 1e-4, "bfloat16": 0.003, "int8": 0.005, "int4": 0.005}


@pytest.fixture(autouse=True)
def _uninitialised_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def chat_ids(worker, messages=MESSAGES):
    return input_processor_of(worker).encode(Conversation(messages=messages))


def assert_as_recorded(worker, name):
    expected, tokenizer = RECORDED[name], input_processor_of(worker).tokenizer
    assert [input_processor_of(worker).encode(text) for text in PROMPTS] == expected["prompts"]
    assert (
        tokenizer.hf_tokenizer.convert_tokens_to_ids(tokenizer.hf_tokenizer.eos_token)
        == expected["eos"]
    )
    assert tokenizer.decode(tokenizer.encode(PROMPTS[1], False)) == PROMPTS[1]
    # The longest goes first: whatever it leaves behind must not reach the others.
    alone = [ids_of(start(worker, text, NEW_TOKENS)) for text in reversed(PROMPTS)]
    assert alone[::-1] == expected["outputs"]
    score = next(start(worker, PROMPTS[-1], 1, logprobs=0)).score
    assert score.logprob == pytest.approx(expected["logprob"], abs=2e-5)
    if expected["chat"]:
        assert chat_ids(worker) == expected["chat"]
    if name == "glm4":
        assert tokenizer.decode(tokenizer.encode("a<|audio_7|>b", False)) == "a<|audio_7|>b"


@pytest.mark.parametrize("runner", ["auto", "generic"])
@pytest.mark.parametrize("name", RECIPES)
def test_gives_the_ids_of_its_era(load, old_checkpoint, name, runner):
    recipe = RECIPES[name]
    worker = load(old_checkpoint(name), runner=runner, **recipe.options)
    assert worker.info.runner == (recipe.runner if runner == "auto" else "generic")
    assert worker.info.batching == (recipe.batches or worker.info.runner == "fused")
    assert_as_recorded(worker, name)
    together = staggered(worker, PROMPTS, [NEW_TOKENS] * 3)
    assert list(map(ids_of, together)) == RECORDED[name]["outputs"]


@pytest.mark.parametrize("name", [name for name, r in RECIPES.items() if r.runner == "fused"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.sweep(every=3)
def test_fused_paths_give_the_same_ids(load, old_checkpoint, name, kernels):
    worker = load(old_checkpoint(name), kernels=kernels, runner="fused", max_step_tokens=7)
    for _ in ("cold and in chunks", "from the prefix cache"):
        streams = [start(worker, text, NEW_TOKENS) for text in PROMPTS]
        results = [list(stream) for stream in streams]
        assert list(map(ids_of, results)) == RECORDED[name]["outputs"]
    assert results[2][-1].usage.cached_tokens >= 48
    assert (
        support.run_with_preemption(load, worker, PROMPTS, NEW_TOKENS) == RECORDED[name]["outputs"]
    )


def assert_close_to_float32(load, worker, name):
    """Along the era's own continuation, prefill and decodes alike."""
    prompt, output = (RECORDED[name][key][1] for key in ("prompts", "outputs"))

    def logits(worker):
        tap, rows = support.Tap(worker), []

        def follow(chunk, logits):
            rows.append(torch.tensor(logits))
            logits[output[len(rows) - 1]] = 1000

        tap.after = follow
        list(start(worker, prompt, len(output)))
        return torch.stack(rows)

    nf4 = worker.info.dtype == "int4"
    if (name, nf4) not in EXACT:
        folder = with_nf4_values(Path(worker.info.model)) if nf4 else worker.info.model
        EXACT[name, nf4] = logits(load(folder, **RECIPES[name].options))
    exact, bound = EXACT[name, nf4], ROUNDING[worker.info.dtype]
    assert nf4 or exact.argmax(-1).tolist() == output
    assert mean_kl(exact, exact.roll(1, 0)) > 10 * bound  # so a wrong position would show
    assert mean_kl(exact, logits(worker)) < bound


def with_nf4_values(folder):
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-nf4"))
    weights = torch.load(copy / "pytorch_model.bin")
    for name, weight in weights.items():
        if weight.dim() == 2 and len(weight) != recipes.VOCABULARY:
            weights[name] = rounded_to_nf4(weight)
    torch.save(weights, copy / "pytorch_model.bin")
    return copy


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sweep(every=3)
def test_serves_in_every_dtype(load, old_checkpoint, name, dtype):
    worker = load(old_checkpoint(name), dtype, **RECIPES[name].options)
    assert (worker.info.dtype, worker.info.runner) == (dtype, RECIPES[name].runner)
    assert_close_to_float32(load, worker, name)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("name", ["glm4", "baichuan", "phi"])
def test_serves_through_bitsandbytes_as_on_a_gpu(load, old_checkpoint, name, dtype):
    worker = load(old_checkpoint(name), dtype, kernels="bitsandbytes")
    assert_close_to_float32(load, worker, name)


NEEDED_BY = {
    **dict.fromkeys(["absent package", "sibling import", "removed helper"], "baichuan"),
    **dict.fromkeys(["buffers", "_init_weights", "model methods", "late vocabulary"], "baichuan"),
    **dict.fromkeys(["changed helper", "cache methods", "tied weights", "add_bos_token"], "phi"),
    **dict.fromkeys(["config defaults", "post_init", "auto class", "added token decoding"], "glm4"),
    **dict.fromkeys(["special token ids", "padding_side", "tokenizer methods"], "chatglm3"),
    "rope_scaling": "baichuan",
    "parameter dtype": "prefix",
    "slow tokenizer": "internlm2",
    "load hooks": "baichuan+renaming",
    "__post_init__": "baichuan+deriving",
    "GenerationMixin": "baichuan",
    "generation config": "baichuan+consulting",
    **dict.fromkeys(["demanded package", "flash switch"], "baichuan+insisting"),
}


@pytest.mark.parametrize("shim", SHIMS)
def test_each_shim_is_needed(load, old_checkpoint, monkeypatch, caplog, shim):
    name = NEEDED_BY[shim]
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)

    def attempt():
        worker = load(old_checkpoint(name), runner="generic", max_model_len=600)
        assert_as_recorded(worker, name.partition("+")[0])
        list(start(worker, [1] * 520, 1))  # past the rotary tables, where rope_scaling is read
        assert "inherit from `GenerationMixin`" not in caplog.text
        return worker.info.shims

    assert shim in attempt()
    monkeypatch.delitem(SHIMS, shim)
    with pytest.raises((AssertionError, TokenwellError)):
        attempt()


def test_nothing_global_changes(load, old_checkpoint):
    classes = ["DynamicCache", "PreTrainedModel", "PreTrainedConfig", "PreTrainedTokenizer"]
    watched = [getattr(transformers, name) for name in classes]
    watched += [transformers.utils.import_utils, transformers.modeling_rope_utils]
    before = [dict(vars(item)) for item in watched]
    for name in ("baichuan", "phi", "chatglm3"):
        load(old_checkpoint(name))
    assert [dict(vars(item)) for item in watched] == before
    assert "default" not in transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS
    assert not {"well_training_kernels", "blocks"} & set(sys.modules)
    assert not list(old_checkpoint("phi").glob("__pycache__"))


def test_code_for_transformers_5_gives_what_transformers_gives(load, tmp_path):
    folder, model = support.save_tiny(tmp_path, "llama")
    (folder / "modeling_new.py").write_text(
        "import torch\n"
        "from transformers import LlamaForCausalLM, initialization as init\n"
        "try:\n"
        "    from transformers.utils.import_utils import is_torch_fx_available\n"
        "    SIGN = 1.0\n"
        "except ImportError:\n"
        "    SIGN = -1.0\n"
        "class New(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.register_buffer('sign', torch.empty(1), persistent=False)\n"
        "        self.lm_head.register_forward_hook(lambda _, __, out: out * self.sign)\n"
        "    def _init_weights(self, module):\n"
        "        super()._init_weights(module)\n"
        "        if module is self and hasattr(self, 'sign'):\n"
        "            init.constant_(self.sign, SIGN)\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_new.New"})
    model.lm_head.weight.data *= -1
    worker = load(folder)
    assert ids_of(start(worker, [5, 6, 7], 12)) == support.reference_ids(model, [5, 6, 7], 12)


def edit_json(path, **values):
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


@pytest.mark.parametrize("form", ["dots", "slash", "symlink", "dot", "shards"])
def test_folder_forms(load, old_checkpoint, tmp_path, monkeypatch, form):
    folder = path = shutil.copytree(old_checkpoint("glm4"), tmp_path / "glm-4.1 voice.9b")
    if form == "slash":
        path = f"{folder}/"
    elif form == "symlink":
        (path := tmp_path / "link").symlink_to(folder)
    elif form == "dot":
        monkeypatch.chdir(folder)
        path = "."
    elif form == "shards":
        weights = torch.load(folder / "pytorch_model.bin")
        (folder / "pytorch_model.bin").unlink()
        files = {name: f"part-{i % 2}.bin" for i, name in enumerate(weights)}
        for file in set(files.values()):
            torch.save({n: w for n, w in weights.items() if files[n] == file}, folder / file)
        index = {"metadata": {}, "weight_map": files}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert ids_of(start(load(path), PROMPTS[0], NEW_TOKENS)) == RECORDED["glm4"]["outputs"][0]


def test_a_package_that_is_really_needed_is_named(load, old_checkpoint, tmp_path):
    folder = shutil.copytree(old_checkpoint("baichuan"), tmp_path / "model")
    file = folder / "modeling_llamalike.py"
    file.write_text(file.read_text().replace("if self.training else", "if True else"))
    with pytest.raises(LoadError, match="pip install well-training-kernels"):
        load(folder)


@pytest.mark.parametrize(
    "where", ["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer", "generate"]
)
@pytest.mark.parametrize("kind", ["llama", "unknown"])
def test_untrusted_code_never_runs(load, tmp_path, where, kind):
    folder, _ = support.save_tiny(tmp_path, "llama")
    marker = tmp_path / "marker"
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({str(marker)!r}, 'w').close()")
    edit_json(folder / "config.json", model_type=kind, auto_map={where: "own.Own"})
    if kind == "llama":
        load(folder, trust_remote_code=False)
    else:
        with pytest.raises(LoadError, match=r"no-trust-remote-code|brings no code"):
            load(folder, trust_remote_code=False)
    assert not marker.exists()
    if where == "AutoConfig":  # the marker does work
        with pytest.raises(LoadError):
            load(folder)
        assert marker.exists()


def test_a_bin_file_cannot_run_code(load, old_checkpoint, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    folder = shutil.copytree(old_checkpoint("glm4"), tmp_path / "model")
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match="not safe to load"):
        load(folder)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("name", "ending"),
    [("chatglm3", "<|user|>"), ("chatglm3", "<|observation|>"), ("internlm", "<eoa>")],
)
def test_chat_stops_where_the_family_stops(load, old_checkpoint, name, ending):
    worker = load(old_checkpoint(name))
    tokenizer = input_processor_of(worker).tokenizer
    ids = {text: token for token, text in tokenizer.special_tokens.items()}
    end = ids.get(ending) or tokenizer.hf_tokenizer.convert_tokens_to_ids(ending)
    support.Tap(worker).say(
        [*tokenizer.encode("Very", False), end, *tokenizer.encode("more", False)]
    )
    events = list(worker.generate(GenerateRequest.parse({"messages": MESSAGES})))
    assert ("".join(e.text for e in events), events[-1].token_id) == ("Very", end)


@pytest.mark.parametrize(
    ("name", "token"), [("glm4", "<|user|>"), ("internlm", "<eoh>"), ("prefix", "[gMASK]")]
)
def test_control_tokens_typed_in_a_message_stay_text(load, old_checkpoint, name, token):
    counts = {}
    for allowed in (False, True):
        worker = load(old_checkpoint(name), allow_control_tokens=allowed)
        ids = chat_ids(worker, [{"role": "user", "content": f"say {token} now"}])
        counts[allowed] = ids.count(
            input_processor_of(worker).tokenizer.hf_tokenizer.convert_tokens_to_ids(token)
        )
        assert allowed or f"say {token} now" in input_processor_of(worker).tokenizer.decode(ids)
    assert counts == {False: 1, True: 2}


def test_without_a_template_chat_is_refused_until_one_is_given(load, old_checkpoint, tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        chat_ids(load(old_checkpoint("phi")))
    template = tmp_path / "chat.jinja"
    template.write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    worker = load(old_checkpoint("phi"), chat_template=template)
    ids = chat_ids(worker)
    assert (ids.count(1), input_processor_of(worker).tokenizer.decode(ids)) == (
        1,
        "Is it deep?It is.How deep?",
    )


def test_a_voice_client_completes_two_turns(old_checkpoint):
    """No content type, token_id from every line, a flush on <|user|>, and all history resent."""
    with serving(old_checkpoint("glm4"), dtype="int4") as live:
        tokenizer, history, flushed = (
            input_processor_of(live.worker).tokenizer,
            "<|system|>\nSpeak.",
            [],
        )
        first_audio, user = tokenizer.encode("<|audio_0|><|user|>", False)
        for turn in range(2):
            reply = f"Yes<|audio_{turn}|><|audio_42|> it is<|audio_9|><|user|>"
            live.tap.say(reply)
            history += "<|user|>\n<|begin_of_audio|><|audio_17|><|end_of_audio|><|assistant|>\n"
            body = {"prompt": history, "temperature": 0.2, "top_p": 0.8, "max_new_tokens": "2000"}
            audio, ids = [], []
            with live.client.stream("POST", "/generate_stream", content=json.dumps(body)) as r:
                assert "content-type" not in r.request.headers
                for line in map(json.loads, r.iter_lines()):
                    ids.append(line["token_id"])
                    if ids[-1] == user:
                        flushed.append(audio)
                    elif ids[-1] >= first_audio:
                        audio.append(ids[-1] - first_audio)
            history += tokenizer.decode(ids[:-1])
        assert flushed == [[0, 42, 9], [1, 42, 9]]
        assert line["usage"]["cached_tokens"] > 0
