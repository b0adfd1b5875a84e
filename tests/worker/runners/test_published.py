"""Today's families, shrunk from their published configs, give transformers' ids when fused."""

import functools
import itertools
import random

import pytest

from bench import published_shapes
from tests import support
from tests.oracles import reference_logits
from tests.served_logits import served_logits
from tests.support import ids_of, reference_ids, staggered, start
from tests.worker.engine.speculative.test_speculation import always_draft
from tests.worker.runners.test_runners import COUNTS, LONGEST_OUTPUT, PROMPTS, assert_generates
from worker.engine.speculative.proposer import DraftToken
from worker.runners.checks import mean_kl

pytestmark = pytest.mark.slow

# Each family has the parts that its description must name. Windows have shrunk to 24 tokens, and
# original contexts to 64, so the prompts pass both.
FAMILIES = {
    "Qwen/Qwen3.5-0.8B": ["gated delta rule", "output gates"],
    "google/gemma-4-E2B-it": ["per-layer embeddings", "shared KV", "proportional rotary"],
    "ibm-granite/granite-4.0-h-small": ["Mamba-2", "experts"],
    "deepseek-ai/DeepSeek-V3": ["latent attention", "yarn rotary"],
    "openai/gpt-oss-20b": ["attention sinks", "clamped SwiGLU", "a window of 24"],
    "LiquidAI/LFM2.5-350M": ["short convolution"],
    "google/gemma-4-26B-A4B-it": ["a window of 24", "experts"],
    "mistralai/Ministral-3-3B-Instruct-2512": ["a query scale by position"],
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ["Mamba-2", "relu2", "experts"],
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ["gated delta rule", "experts"],
    "zai-org/GLM-4.7-Flash": ["latent attention"],
    "Qwen/Qwen3.5-35B-A3B": ["gated delta rule", "experts"],
    "Qwen/Qwen3-VL-2B-Instruct": ["query and key norms"],
    "Qwen/Qwen2.5-VL-7B-Instruct": ["rotary"],
    "google/gemma-4-31B-it": ["proportional rotary"],
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": ["rotary"],
    "LiquidAI/LFM2-8B-A1B": ["short convolution", "experts"],
    "nvidia/Nemotron-H-8B-Base-8K": ["Mamba-2"],
}
NUM_WITH_NEW_PARTS = 10  # The families after these mostly repeat their parts.


@functools.cache
def reference_results(folder):
    """Return what `generate` writes after each prompt, and the logits of the longest prompt."""
    model = published_shapes.load_with_transformers(folder)
    outputs = [reference_ids(model, prompt, LONGEST_OUTPUT) for prompt in PROMPTS]
    assert len(set(itertools.chain(*outputs))) > 15, (
        "a model that only repeats itself would hide mistakes"
    )
    return outputs, reference_logits(model, PROMPTS[2:3])


def draft_with_errors(patch, sequences):
    """Make each draft the true continuation, with a wrong token in it now and then."""
    generator = random.Random(0)

    def draft(tokens):
        whole = next(ids for ids in sequences if ids[: len(tokens)] == tokens)
        ahead = whole[len(tokens) : len(tokens) + generator.randint(1, 6)]
        return [DraftToken(3 if generator.random() < 0.3 else token, 1.0) for token in ahead]

    always_draft(patch, draft)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *itertools.product(list(FAMILIES)[:NUM_WITH_NEW_PARTS], ["auto"]),
        *(
            pytest.param(name, "auto", marks=pytest.mark.extended)
            for name in list(FAMILIES)[NUM_WITH_NEW_PARTS:]
        ),
        *(pytest.param(name, "torch", marks=pytest.mark.sweep(every=5)) for name in FAMILIES),
    ],
)
def test_greedy_ids_are_those_of_transformers(load, published, monkeypatch, name, kernels):
    """The prompts run batched and in chunks, from the prefix cache, preempted, and with drafts."""
    folder = published(name)
    worker = load(folder, kernels=kernels, max_step_tokens=32)
    assert worker.info.runner == "fused", worker.info.runner_reason
    for part in FAMILIES[name]:
        assert part in worker.info.runner_reason
    expected, expected_logits = reference_results(folder)
    assert_generates(worker, PROMPTS, expected)

    history = PROMPTS[2] + expected[2][:20]
    events = list(start(worker, history, 10))
    assert ids_of(events) == expected[2][20:]
    assert events[-1].usage.cached_tokens >= len(PROMPTS[2])

    drafts = []
    worker.engine.stat_logger.drafted = lambda *counts: drafts.append(counts)
    draft_with_errors(monkeypatch, [p + ids for p, ids in zip(PROMPTS, expected, strict=True)])
    assert support.run_with_preemption(worker, PROMPTS, LONGEST_OUTPUT) == expected
    proposed, accepted = map(sum, zip(*drafts, strict=True))
    assert 0 < accepted < proposed
    assert mean_kl(expected_logits, served_logits(worker, PROMPTS[2:3])) < 1e-8


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep(every=11)
def test_logits_are_bit_identical_whatever_runs_beside(load, published, monkeypatch, name, dtype):
    options = {"logprobs": 5, "temperature": 1, "seed": 3}
    alone = load(published(name), dtype, runner="fused", threads=1, speculation=False)
    expected = [list(start(alone, p, n, **options)) for p, n in zip(PROMPTS, COUNTS, strict=True)]
    whole = [prompt + ids_of(events) for prompt, events in zip(PROMPTS, expected, strict=True)]

    crowded = load(published(name), dtype, runner="fused", threads=3, max_step_tokens=13)
    draft_with_errors(monkeypatch, whole)
    for _ in ("cold", "from the prefix cache"):
        replies = staggered(crowded, PROMPTS, COUNTS, **options)
        for reply, expected_reply in zip(replies, expected, strict=True):
            assert [event.score for event in reply] == [event.score for event in expected_reply]
