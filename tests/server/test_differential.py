"""Features break where they meet, so mixed requests must each get the answer that they get alone.

They run together with speculation on, in a KV cache so small that sequences are preempted, and
among clients that disconnect.
"""

import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

from bench.published_shapes import save_random, shrunk_config
from tests.live import connect, serving
from tests.support import SMOL, input_processor_of, wait_for
from tests.templates import CALL_TEMPLATES
from tests.worker.lora.test_lora import train
from worker.engine.speculative.planner import DraftPlanner

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

ROUTE = "/v1/chat/completions"
STEP_TOKENS = 24
CONTEXT = 320
LIMITS = {"max_model_len": CONTEXT, "max_step_tokens": STEP_TOKENS}
SMOL_VOCABULARY = 49152
TOKEN_BYTES = 512  # of the tiny model's KV cache
REQUESTS = 24
LEAVERS = 4
SYSTEMS = ["You draw water from the well behind the farm. " * 6, "你是井边的一位老人。" * 3, ""]
QUESTIONS = ["How deep is it?", "¿Qué tal, señor? 🙂", "井有多深？", "Is it dry? " * 5]
# Biased towards these, a random model repeats itself, so that drafts and stops both match.
FAVOURED = " the well é深🙂"
SCHEMA = {
    "type": "object",
    "properties": {"depth": {"enum": [3, "深", "très"]}, "dry": {"type": "boolean"}},
    "required": ["depth", "dry"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "measure", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "well", "schema": SCHEMA}}
# A request takes one from each group.
FEATURES = {
    "sampling": [
        {"temperature": 0},
        {"temperature": 1.5},
        {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2},
        {"temperature": 1, "min_p": 0.05, "frequency_penalty": 0.3, "presence_penalty": 0.2},
    ],
    "stops": [{}, {}, {"stop": ["well the", "éé"]}, {"stop": "the the", "min_tokens": 6}],
    "format": [
        {},
        {},
        {"response_format": FORMAT},
        {"regex": "(深|é| well){20}"},
        {"tools": TOOLS, "tool_choice": "required", "max_tokens": 80},
        {"tools": TOOLS, "response_format": FORMAT},
    ],
    "thinking": [{}, {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget": 7}],
    "copies": [{}, {}, {"n": 3}],
    "adapter": [{}, {"model": "tuned"}],
    "delivery": [{}, {"stream": True}],
}


def mixed_requests(seed, favoured):
    """Every feature is dealt out evenly, and the combinations follow the seed."""
    rng = random.Random(seed)
    bodies = []
    for _ in range(REQUESTS):
        system = {"role": "system", "content": rng.choice(SYSTEMS)}
        question = {"role": "user", "content": rng.choice(QUESTIONS)}
        bodies.append(
            {
                "messages": [system, question],
                "max_tokens": rng.randint(24, 48),
                "seed": rng.randrange(1000),
                "top_k": 20,
                "logit_bias": dict.fromkeys(favoured, 9),
            }
        )
    for options in FEATURES.values():
        dealt = options * (REQUESTS // len(options))
        rng.shuffle(dealt)
        for body, option in zip(bodies, dealt, strict=True):
            body.update(option)
    return bodies


def answer(live, body):
    """The text, thought, calls and finish reason of each choice, however they were delivered."""
    response = live.post(ROUTE, **body)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        lines = [line for line in response.iter_lines() if line.startswith("data: {")]
        replies = [json.loads(line.removeprefix("data: ")) for line in lines]
    else:
        replies = [response.json()]
    choices = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        pieces = {
            "content": message.get("content"),
            "reasoning": message.get("reasoning_content"),
            "calls": "".join(f.get("name", "") + f.get("arguments", "") for f in calls),
            "finish_reason": choice["finish_reason"],
        }
        whole = choices.setdefault(choice["index"], dict.fromkeys(pieces, ""))
        for name, piece in pieces.items():
            whole[name] += piece or ""
    return choices


def leave_early(live, body):
    with connect(live, ROUTE, {**body, "stream": True, "max_tokens": 60}) as connection:
        received = b""
        while received.count(b"data: ") < 3:
            data = connection.recv(4096)
            assert data, received
            received += data


def adapter_and_template(model, folder, target_modules):
    """Write these two files for a model, and return the flags that serve them."""
    train(model, folder / "adapter", target_modules=target_modules)
    opening = "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    (folder / "chat.jinja").write_text(CALL_TEMPLATES["markers"] + opening)
    return {"lora": [f"tuned={folder / 'adapter'}"], "chat_template": str(folder / "chat.jinja")}


@pytest.mark.parametrize(("runner", "seed"), [("fused", 0), ("generic", 1)])
@pytest.mark.sweep(every=2)
def test_each_answer_is_that_of_the_request_alone(tiny_llama, tmp_path, monkeypatch, runner, seed):
    files = adapter_and_template(tiny_llama, tmp_path, "all-linear")
    cache = {"kv_cache_size": 2 * CONTEXT * TOKEN_BYTES}
    with serving(tiny_llama, runner=runner, **files, **LIMITS, **cache) as live:
        assert_answers_are_independent(live, monkeypatch, seed)


@pytest.mark.parametrize(
    ("name", "target_modules"),
    [
        ("Qwen/Qwen3.5-0.8B", ["in_proj_qkv", "out_proj", "q_proj", "down_proj"]),
        ("ibm-granite/granite-4.0-h-350m", ["in_proj", "v_proj", "output_linear"]),
        ("google/gemma-4-E2B-it", r".*language_model.*\.(q_proj|v_proj|per_layer_input_gate)"),
        ("zai-org/GLM-4.7-Flash", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
    ids=["delta rule", "Mamba-2", "Gemma 4", "latent attention"],
)
@pytest.mark.sweep(every=4)
def test_so_it_is_with_other_mixers(tmp_path, monkeypatch, name, target_modules):
    model = tmp_path / "model"
    save_random(shrunk_config(name, short_contexts=True, vocab_size=SMOL_VOCABULARY), model)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(model)
    files = adapter_and_template(model, tmp_path, target_modules)
    with serving(model, runner="fused", dtype="int8", **files, **LIMITS) as live:
        engine = live.worker.engine
        num_pages = 2 * engine.runner.traits.cache_layout.peak_pages(CONTEXT)
        engine.scheduler.cache = engine._make_cache_manager(num_pages)
        assert_answers_are_independent(live, monkeypatch, seed=0)


def assert_answers_are_independent(live, monkeypatch, seed):
    runner = live.worker.info.runner
    differing_rows = []
    live.tap.after = without_rounding() if runner == "generic" else compare_bits(differing_rows)
    bodies = mixed_requests(seed, input_processor_of(live.worker).tokenizer.encode(FAVOURED, False))
    monkeypatch.setattr(DraftPlanner, "draft_lengths", lambda _, __, each: [0] * len(each))
    alone = [answer(live, {**b, "cache_salt": f"alone {i}"}) for i, b in enumerate(bodies)]

    monkeypatch.setattr(DraftPlanner, "draft_lengths", lambda _, __, each: list(map(len, each)))
    engine, drafts, preemptions, reused, steps = live.worker.engine, [], [], [], []
    engine.stat_logger.drafted = lambda *counts: drafts.append(counts)
    engine.stat_logger.preempted = lambda: preemptions.append(1)
    engine.stat_logger.started = lambda _, __, cached: reused.append(cached)
    count_prompt_tokens(live, steps)
    live.tap.hold()
    with ThreadPoolExecutor(REQUESTS + LEAVERS) as clients:
        leavers = [clients.submit(leave_early, live, body) for body in bodies[:LEAVERS]]
        together = clients.map(lambda body: answer(live, body), bodies)
        wait_for(lambda: live.server.state.open_requests == REQUESTS + LEAVERS)
        live.tap.release()
        assert list(together) == alone
        for leaver in leavers:
            leaver.result()
    live.wait_until_idle()

    assert differing_rows == []
    assert STEP_TOKENS // 2 < max(steps) <= STEP_TOKENS
    assert preemptions and any(reused)
    if runner == "fused":
        proposed, accepted = map(sum, zip(*drafts, strict=True))
        assert 0 < accepted < proposed
    choices = [choice for choices in alone for choice in choices.values()]
    assert {choice["finish_reason"] for choice in choices} >= {"stop", "length"}
    assert any(choice["calls"] for choice in choices)
    assert any(choice["reasoning"] for choice in choices)
    assert any(not choice["content"].isascii() for choice in choices)


def compare_bits(differing_rows):
    """Note each row of logits that is not exactly the first that its tokens got."""
    first = {}

    def compare(chunk, logits):
        key = (chunk.sequence.adapter, *chunk.sequence.tokens[: chunk.start], *chunk.token_ids)
        checksum = zlib.crc32(logits)
        if first.setdefault(key, checksum) != checksum:
            differing_rows.append(key)

    return compare


def without_rounding():
    """torch rounds differently for each shape of batch, which would decide near ties.

    So logits must be close to the first that their tokens got, and are then replaced by those.
    """
    first = {}

    def replace(chunk, logits):
        key = (chunk.sequence.adapter, *chunk.sequence.tokens[: chunk.end])
        sample, whole = first.setdefault(key, (logits[::64].copy(), logits.astype(np.float16)))
        np.testing.assert_allclose(logits[::64], sample, rtol=0, atol=1e-4)
        logits[:] = whole

    return replace


def count_prompt_tokens(live, steps):
    """Note what each step computes beside its decodes. The generic runner may add to its chunks."""
    runner, forwards = live.tap.runner, []
    if runner.name == "generic":
        step = runner.forward.step
        runner.forward.step = lambda ids, new, *rest: forwards.append(new) or step(ids, new, *rest)

    def note(chunks):
        sizes = forwards or [chunk.size for chunk in chunks if not chunk.is_decode]
        steps.append(sum(size for size in sizes if size > 1))
        forwards.clear()

    live.tap.computed = note
