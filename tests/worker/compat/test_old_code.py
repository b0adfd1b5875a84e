"""Old custom code must give the ids that the transformers of its era gave."""

import contextlib
import functools
import json
import shutil
import sys

import pytest
import torch
import transformers

from tests import support
from tests.live import serving
from tests.old_code import recipes
from tests.old_code.recipes import MESSAGES, NEW_TOKENS, PROMPTS, RECIPES
from tests.support import ids_of, input_processor_of, staggered, start
from worker import GenerateRequest, LoadError, ModelWorker, RequestError, TokenwellError
from worker.compat.shims import SHIMS
from worker.quantization.scales import rounded_to_nf4
from worker.request_types.messages import Conversation
from worker.runners.checks import mean_kl

RECORDED = recipes.recorded()
FUSED_RECIPES = [name for name, recipe in RECIPES.items() if recipe.runner == "fused"]
# Each dtype may differ from float32 by at most this KL divergence, in nats.
MAX_KL = {"float16": 1e-4, "bfloat16": 0.003, "int8": 0.005, "int4": 0.005}
MAX_KL_OF_INT4_ON_AVX2 = 0.008  # Those kernels round NF4's levels more coarsely.


@pytest.fixture(autouse=True)
def _uninitialized_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def shared_worker(old_checkpoint):
    """Return a function that gives a recipe's float32 worker, which is loaded only once."""
    workers = {}

    def get_worker(name):
        if name not in workers:
            workers[name] = ModelWorker(
                old_checkpoint(name), "float32", "cpu", **RECIPES[name].options
            )
        return workers[name]

    yield get_worker
    for worker in workers.values():
        worker.close()


@contextlib.contextmanager
def tapped(worker):
    """Tap a worker's steps for one block only, since other tests may share the worker."""
    tap = support.Tap(worker)
    try:
        yield tap
    finally:
        tap.reset()


def chat_ids(worker, messages=MESSAGES):
    return input_processor_of(worker).encode(Conversation(messages=messages))


def assert_as_recorded(worker, name):
    expected = RECORDED[name]
    input_processor = input_processor_of(worker)
    tokenizer = input_processor.tokenizer
    hf_tokenizer = tokenizer.hf_tokenizer
    assert [input_processor.encode(text) for text in PROMPTS] == expected["prompts"]
    assert hf_tokenizer.convert_tokens_to_ids(hf_tokenizer.eos_token) == expected["eos"]
    assert tokenizer.decode(tokenizer.encode(PROMPTS[1], False)) == PROMPTS[1]
    if expected["chat"]:
        assert chat_ids(worker) == expected["chat"]
    if name == "glm4":
        assert tokenizer.decode(tokenizer.encode("a<|audio_7|>b", False)) == "a<|audio_7|>b"

    # The longest prompt goes first: whatever it leaves behind must not reach the others.
    for text, output in reversed(list(zip(PROMPTS, expected["outputs"], strict=True))):
        assert ids_of(start(worker, text, NEW_TOKENS)) == output
    score = next(start(worker, PROMPTS[-1], 1, logprobs=0)).score
    assert score.logprob == pytest.approx(expected["logprob"], abs=2e-5)


def assert_batch_as_recorded(worker, name):
    results = staggered(worker, PROMPTS, [NEW_TOKENS] * len(PROMPTS))
    assert list(map(ids_of, results)) == RECORDED[name]["outputs"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED_RECIPES)
def test_the_fused_runner_gives_the_ids_of_the_era(shared_worker, name):
    worker = shared_worker(name)
    assert worker.info.runner == "fused"
    assert worker.info.batching
    assert_as_recorded(worker, name)
    assert_batch_as_recorded(worker, name)


@pytest.fixture
def check_generic_runner(load, old_checkpoint, monkeypatch, caplog):
    """Return a function that checks a checkpoint on the generic runner, and returns its worker."""
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)

    def check(name, past_rope_tables):
        recipe_name = name.partition("+")[0]
        recipe = RECIPES[recipe_name]
        # Where `auto` has to fall back on the generic runner, that choice is checked too.
        runner = "auto" if recipe.runner == "generic" else "generic"
        options = {"max_model_len": 600} if past_rope_tables else recipe.options
        worker = load(old_checkpoint(name), runner=runner, **options)
        assert "inherit from `GenerationMixin`" not in caplog.text
        if past_rope_tables:
            list(start(worker, [1] * 520, 1))
        assert_as_recorded(worker, recipe_name)
        return worker

    return check


# Each checkpoint that has passed `check_generic_runner` with every shim maps to the shims it used.
SHIMS_OF_PASSED_CHECKS = {}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_generic_runner_gives_the_ids_of_the_era(check_generic_runner, name):
    worker = check_generic_runner(name, past_rope_tables=False)
    assert worker.info.runner == "generic"
    assert worker.info.batching == RECIPES[name].batches
    assert_batch_as_recorded(worker, name)
    SHIMS_OF_PASSED_CHECKS[name, False] = worker.info.shims


# Each checkpoint maps to the shims whose absence it shows.
SHIMS_BY_CHECKPOINT = {
    "baichuan": [
        "absent package",
        "sibling import",
        "removed helper",
        "buffers",
        "_init_weights",
        "model methods",
        "late vocabulary",
        "rope_scaling",
        "GenerationMixin",
    ],
    "phi": ["changed helper", "cache methods", "tied weights", "add_bos_token"],
    "glm4": ["config defaults", "post_init", "auto class", "added token decoding"],
    "chatglm3": ["special token ids", "padding_side", "tokenizer methods"],
    "prefix": ["parameter dtype"],
    "internlm2": ["slow tokenizer"],
    "baichuan+renaming": ["load hooks"],
    "baichuan+deriving": ["__post_init__"],
    "baichuan+consulting": ["generation config"],
    "baichuan+insisting": ["demanded package", "flash switch"],
}


@pytest.mark.slow
@pytest.mark.parametrize("shim", SHIMS)
def test_each_shim_is_needed(check_generic_runner, monkeypatch, shim):
    """A checkpoint that passes with the shim fails the same check without it."""
    [name] = [name for name, shims in SHIMS_BY_CHECKPOINT.items() if shim in shims]
    # The code reads `rope_scaling` only for positions beyond its precomputed RoPE tables.
    past_rope_tables = shim == "rope_scaling"
    if (name, past_rope_tables) not in SHIMS_OF_PASSED_CHECKS:
        worker = check_generic_runner(name, past_rope_tables)
        SHIMS_OF_PASSED_CHECKS[name, past_rope_tables] = worker.info.shims
    assert shim in SHIMS_OF_PASSED_CHECKS[name, past_rope_tables]

    monkeypatch.delitem(SHIMS, shim)
    with pytest.raises((AssertionError, TokenwellError)):
        check_generic_runner(name, past_rope_tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED_RECIPES)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.sweep(every=3)
def test_chunked_prefill_prefix_caching_and_preemption_give_the_same_ids(
    load, old_checkpoint, name, kernels
):
    expected = RECORDED[name]["outputs"]
    worker = load(old_checkpoint(name), kernels=kernels, runner="fused", max_step_tokens=7)
    for _ in ("with a cold cache", "from the prefix cache"):
        streams = [start(worker, text, NEW_TOKENS) for text in PROMPTS]
        results = [list(stream) for stream in streams]
        assert list(map(ids_of, results)) == expected
    assert results[2][-1].usage.cached_tokens >= 48
    assert support.run_with_preemption(worker, PROMPTS, NEW_TOKENS) == expected


def teacher_forced_logits(worker, name):
    """Return the logits of a prefill and its decodes, along the recorded output of one prompt."""
    prompt = RECORDED[name]["prompts"][1]
    output = RECORDED[name]["outputs"][1]
    rows = []

    def record_and_force_token(chunk, logits):
        rows.append(torch.tensor(logits))
        logits[output[len(rows) - 1]] = 1000

    with tapped(worker) as tap:
        tap.after = record_and_force_token
        list(start(worker, prompt, len(output), cache_salt="teacher forced"))
    return torch.stack(rows)


def copy_with_nf4_values(folder):
    """Return a copy of a checkpoint whose linear weights are what NF4 keeps of them."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-nf4"))
    weights = torch.load(copy / "pytorch_model.bin")
    for name, weight in weights.items():
        if weight.dim() == 2 and len(weight) != recipes.VOCABULARY:
            weights[name] = rounded_to_nf4(weight)
    torch.save(weights, copy / "pytorch_model.bin")
    return copy


@pytest.fixture(scope="module")
def assert_close_to_float32(old_checkpoint, shared_worker):
    """Return a function that compares a worker's logits with those of the same in float32."""

    @functools.cache
    def float32_logits(name, with_nf4_values):
        if not with_nf4_values:
            logits = teacher_forced_logits(shared_worker(name), name)
            assert logits.argmax(-1).tolist() == RECORDED[name]["outputs"][1]
            return logits
        folder = copy_with_nf4_values(old_checkpoint(name))
        with ModelWorker(folder, "float32", "cpu", **RECIPES[name].options) as worker:
            return teacher_forced_logits(worker, name)

    def check(worker, name):
        expected = float32_logits(name, worker.info.dtype == "int4")
        max_kl = MAX_KL[worker.info.dtype]
        if (worker.info.dtype, worker.info.kernels) == ("int4", "avx2"):
            max_kl = MAX_KL_OF_INT4_ON_AVX2
        # The bound is tight enough that logits from a wrong position would exceed it.
        assert mean_kl(expected, expected.roll(1, 0)) > 10 * max_kl
        assert mean_kl(expected, teacher_forced_logits(worker, name)) < max_kl

    return check


@pytest.mark.slow
@pytest.mark.parametrize("dtype", MAX_KL)
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sweep(every=3)
def test_serves_in_every_dtype(load, old_checkpoint, assert_close_to_float32, name, dtype):
    worker = load(old_checkpoint(name), dtype, **RECIPES[name].options)
    assert worker.info.dtype == dtype
    assert worker.info.runner == RECIPES[name].runner
    assert_close_to_float32(worker, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4", "baichuan", "phi"])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.sweep(every=2)
def test_serves_through_bitsandbytes_as_on_a_gpu(
    load, old_checkpoint, assert_close_to_float32, name, dtype
):
    worker = load(old_checkpoint(name), dtype, kernels="bitsandbytes")
    assert_close_to_float32(worker, name)


@pytest.mark.slow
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
    folder = shutil.copytree(old_checkpoint("glm4"), tmp_path / "glm-4.1 voice.9b")
    path = folder
    if form == "slash":
        path = f"{folder}/"
    elif form == "symlink":
        path = tmp_path / "link"
        path.symlink_to(folder)
    elif form == "dot":
        monkeypatch.chdir(folder)
        path = "."
    elif form == "shards":
        weights = torch.load(folder / "pytorch_model.bin")
        (folder / "pytorch_model.bin").unlink()
        files = {name: f"part-{i % 2}.bin" for i, name in enumerate(weights)}
        for file in set(files.values()):
            shard = {name: weight for name, weight in weights.items() if files[name] == file}
            torch.save(shard, folder / file)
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
    if where == "AutoConfig":  # Trusted code does leave the marker, so its absence means something.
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
def test_chat_stops_where_the_family_stops(shared_worker, name, ending):
    worker = shared_worker(name)
    tokenizer = input_processor_of(worker).tokenizer
    special_ids = {text: token_id for token_id, text in tokenizer.special_tokens.items()}
    end_id = special_ids.get(ending) or tokenizer.hf_tokenizer.convert_tokens_to_ids(ending)
    with tapped(worker) as tap:
        tap.say([*tokenizer.encode("Very", False), end_id, *tokenizer.encode("more", False)])
        events = list(worker.generate(GenerateRequest.parse({"messages": MESSAGES})))
    assert "".join(event.text for event in events) == "Very"
    assert events[-1].token_id == end_id


@pytest.mark.parametrize(
    ("name", "token"), [("glm4", "<|user|>"), ("internlm", "<eoh>"), ("prefix", "[gMASK]")]
)
def test_control_tokens_typed_in_a_message_stay_text(
    load, old_checkpoint, shared_worker, name, token
):
    messages = [{"role": "user", "content": f"say {token} now"}]
    worker = shared_worker(name)
    tokenizer = input_processor_of(worker).tokenizer
    token_id = tokenizer.hf_tokenizer.convert_tokens_to_ids(token)
    ids = chat_ids(worker, messages)
    assert ids.count(token_id) == 1  # The chat format itself has this one.
    assert f"say {token} now" in tokenizer.decode(ids)

    permissive_worker = load(old_checkpoint(name), allow_control_tokens=True)
    assert chat_ids(permissive_worker, messages).count(token_id) == 2


def test_without_a_template_chat_is_refused_until_one_is_given(
    load, old_checkpoint, shared_worker, tmp_path
):
    with pytest.raises(RequestError, match="no chat template"):
        chat_ids(shared_worker("phi"))
    template = tmp_path / "chat.jinja"
    template.write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    worker = load(old_checkpoint("phi"), chat_template=template)
    ids = chat_ids(worker)
    bos_token_id = 1
    assert ids.count(bos_token_id) == 1
    assert input_processor_of(worker).tokenizer.decode(ids) == "Is it deep?It is.How deep?"


def test_a_voice_client_completes_two_turns(old_checkpoint):
    """This client sends no content type, and resends the whole history for each turn.

    It reads `token_id` from every line, and flushes its audio when it sees <|user|>.
    """
    with serving(old_checkpoint("glm4"), dtype="int4") as live:
        tokenizer = input_processor_of(live.worker).tokenizer
        history = "<|system|>\nSpeak."
        flushed = []
        first_audio, user = tokenizer.encode("<|audio_0|><|user|>", False)
        for turn in range(2):
            reply = f"Yes<|audio_{turn}|><|audio_42|> it is<|audio_9|><|user|>"
            live.tap.say(reply)
            history += "<|user|>\n<|begin_of_audio|><|audio_17|><|end_of_audio|><|assistant|>\n"
            body = {"prompt": history, "temperature": 0.2, "top_p": 0.8, "max_new_tokens": "2000"}
            audio = []
            ids = []
            with live.client.stream(
                "POST", "/generate_stream", content=json.dumps(body)
            ) as response:
                assert "content-type" not in response.request.headers
                for line in map(json.loads, response.iter_lines()):
                    ids.append(line["token_id"])
                    if ids[-1] == user:
                        flushed.append(audio)
                    elif ids[-1] >= first_audio:
                        audio.append(ids[-1] - first_audio)
            history += tokenizer.decode(ids[:-1])
        assert flushed == [[0, 42, 9], [1, 42, 9]]
        assert line["usage"]["cached_tokens"] > 0
