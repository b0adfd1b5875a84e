"""Drafts, good or bad, change nothing but the number of steps."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support import Tap, ids_of, input_processor_of, save_tiny, staggered, start
from tests.worker.runners.test_runners import LONG_ROPE
from worker import LoadError, ModelWorker
from worker.engine.cost_model import CostModel
from worker.engine.prefill_budget import spare_work
from worker.engine.request_state import RequestState
from worker.engine.runner import RunnerTraits
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.engine.speculative import ngram_cache
from worker.engine.speculative.ngram_cache import NgramCache
from worker.engine.speculative.planner import DraftPlanner
from worker.engine.speculative.proposer import MAX_DRAFT_TOKENS, DraftProposer, DraftToken
from worker.sequence import Sequence, SequenceInfo
from worker.structured.rules import Grammar

FIELDS = st.fixed_dictionaries(
    {"seed": st.integers(0, 9), "temperature": st.sampled_from([0, 0.3, 1.2])},
    optional={
        "top_k": st.just(8),
        "top_p": st.just(0.7),
        "min_p": st.just(0.1),
        "repetition_penalty": st.just(1.3),
        "frequency_penalty": st.just(0.4),
        "logprobs": st.integers(0, 3),
        "ignore_eos": st.just(False),
        "logit_bias": st.just({2: 3}),
        "stop": st.sampled_from(["e", ["th", "a "]]),
        "min_tokens": st.just(2),
        "regex": st.sampled_from(["[a-h ]{4}the well[0-9]{9,}", "(yes|no), and then .*"]),
    },
)
REQUESTS = st.lists(
    st.tuples(st.lists(st.integers(3, 9), min_size=1, max_size=30), st.integers(2, 34), FIELDS),
    min_size=1,
    max_size=5,
)


@pytest.fixture(scope="module", params=["int4", "longrope"])
def pair(request, tmp_path_factory):
    """A plain worker, and one that drafts in a cache so small that it must preempt."""
    long = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48}
    kind, values, dtype = (
        ("llama", {}, "int4") if request.param == "int4" else ("phi3", long, "float16")
    )
    folder, _ = save_tiny(tmp_path_factory.mktemp("model"), kind, **values)
    with (
        ModelWorker(folder, dtype, "cpu", speculation=False) as plain,
        ModelWorker(folder, dtype, "cpu", max_model_len=64, kv_cache_size=4 * 16 * 256) as drafting,
    ):
        yield plain, drafting, Tap(drafting)


def always_draft(patch, draft=None):
    patch.setattr(DraftPlanner, "draft_lengths", lambda _, __, each: list(map(len, each)))
    if draft:
        patch.setattr(
            DraftProposer, "propose", lambda proposer, _: draft(list(map(ord, proposer._text)))
        )


def without_cache_counts(events):
    return [replace(e, usage=e.usage and replace(e.usage, cached_tokens=0)) for e in events]


@pytest.mark.slow
def test_any_drafts_give_the_output_of_a_plain_run(pair):
    plain, drafting, tap = pair
    drafted, preempted, stat_logger = [], [], drafting.engine.stat_logger
    stat_logger.drafted = lambda *counts: drafted.append(counts)
    stat_logger.preempted = lambda: preempted.append(1)

    @settings(max_examples=60)
    @given(REQUESTS, st.sampled_from([0, 0.2, 1, None]), st.integers(0, 9))
    @example([([3 + n] * 14, 34, {"seed": n, "temperature": 1}) for n in range(4)], 0.2, 0)
    def check(requests, error_rate, seed):
        expected = [list(start(plain, prompt, count, **f)) for prompt, count, f in requests]
        whole = [r[0] + ids_of(events) for r, events in zip(requests, expected, strict=True)]
        generator = random.Random(seed)

        def draft(tokens):
            future = next(ids for ids in whole if ids[: len(tokens)] == tokens)[len(tokens) :]
            future = [*future, 5, 5][
                : generator.randint(0, MAX_DRAFT_TOKENS)
            ]  # also beyond its end
            return [
                DraftToken(generator.randrange(384) if generator.random() < error_rate else t, 1)
                for t in future
            ]

        with pytest.MonkeyPatch.context() as patch:
            always_draft(patch, None if error_rate is None else draft)
            tap.hold()
            streams = [start(drafting, prompt, count, **f) for prompt, count, f in requests]
            tap.reset()
            actual = [without_cache_counts(stream) for stream in streams]
        assert actual == list(map(without_cache_counts, expected))

    check()
    tokens, accepted = map(sum, zip(*drafted, strict=True))
    assert 200 < accepted < tokens - 200
    assert preempted


def test_a_draft_that_breaks_the_model_fails_no_request(load, tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path, "llama")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][383] = torch.nan
    save_file(weights, folder / "model.safetensors")
    worker = load(folder)
    expected = ids_of(start(worker, [5, 6], 12))
    assert 383 not in expected
    for bad in (383, 99_999):  # it gives NaN; it raises
        always_draft(
            monkeypatch,
            lambda t, bad=bad: [DraftToken(expected[len(t) - 2], 1), DraftToken(bad, 1)],
        )
        assert ids_of(start(worker, [5, 6], 12)) == expected


def test_the_flag_and_the_counters(server, load, tiny_llama, monkeypatch):
    def counters():
        lines = dict(
            x.split()
            for x in server.client.get("/metrics").text.splitlines()
            if x[0] == "t" and "{" not in x
        )
        return [float(lines[f"tokenwell_{name}_tokens_total"]) for name in ("drafted", "accepted")]

    always_draft(monkeypatch)
    before = counters()
    server.tap.say([7, 8, 9] * 4 + [7, 8, 5])
    assert len(server.lines(input_ids=[7, 8, 9] * 9, temperature=0)) == 16
    drafted, accepted = (after - start for after, start in zip(counters(), before, strict=True))
    assert 10 <= accepted < drafted

    monkeypatch.setattr(RequestState, "propose", None)
    assert len(list(start(load(tiny_llama, speculation=False), [7, 8, 9] * 9, 5))) == 5


def new_proposer(tokens, ngram_cache=None, salt=b""):
    return DraftProposer(tokens, ngram_cache or NgramCache(), salt)


def tokens_of(proposer, constraint=None):
    return [draft_token.token_id for draft_token in proposer.propose(constraint)]


def test_prompt_lookup_follows_the_longest_match_and_learns_its_worth():
    assert tokens_of(new_proposer([1, 2, 3])) == []
    assert tokens_of(new_proposer([1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3]))[:2] == [4, 5]
    assert tokens_of(new_proposer([70_000, 0xD800] * 12))[:5] == [70_000, 0xD800] * 2 + [70_000]
    trusting, misled = new_proposer([1, 2, 3] * 2), new_proposer([1, 2, 3] * 2)
    for turn in range(40):
        trusting.append(tokens_of(trusting)[0])
        for token in (100 + turn, 200 + turn, 1, 2, 3):
            misled.propose(None)
            misled.append(token)
    assert trusting.propose(None)[-1].probability > 0.5
    assert all(token.probability < 0.15 for token in misled.propose(None))


def generate(proposer, tokens):
    for token in tokens:
        proposer.propose(None)
        proposer.append(token)


def test_one_reply_drafts_another_but_only_under_the_same_salt():
    cache = NgramCache()
    for first_token in (50, 60, 70):
        generate(new_proposer([first_token], cache, b"ours"), [1, 2, 3, 4, 5])
    generate(new_proposer([80], cache, b"ours"), [9, 2, 8])
    assert tokens_of(new_proposer([90, 1, 2], cache, b"ours"))[:3] == [3, 4, 5]
    assert tokens_of(new_proposer([80, 9, 2], cache, b"ours"))[0] == 8  # The longer context wins.
    assert tokens_of(new_proposer([90, 1, 2], cache, b"theirs")) == []


def test_an_unknown_context_drafts_the_commonest_token():
    cache = NgramCache()
    for token in range(100, 200):
        cache.add(b"", [token], 5 if token % 2 else token)
    assert cache.predict(b"", [7])[0] == 5
    assert cache.predict(b"other salt", [7]) is None


def test_the_ngram_cache_is_bounded_and_follows_new_habits(monkeypatch):
    monkeypatch.setattr(ngram_cache, "_MAX_CONTEXTS", 30)
    cache = NgramCache()
    for token in range(100, 400):
        cache.add(b"", [token] * 3, 5)
        cache.add(b"", [1, 2, 3], token)
    assert len(cache._contexts) == 30
    assert cache.predict(b"", [100] * 3) == cache.predict(b"", [99] * 3)  # Both are unknown.
    assert max(len(successors.counts) for successors in cache._contexts.values()) == 8
    for token, count in ((6, 2000), (7, 300)):
        for _ in range(count):
            cache.add(b"", [1, 2, 3], token)
        predicted, probability = cache.predict(b"", [1, 2, 3])
        assert predicted == token
        assert 0.5 < probability < 1


@pytest.mark.parametrize(
    ("rule", "forced"),
    [
        ('"the well, " /[a-z]/', "the well, "),
        ("/a{50000}/", None),
        ('"ab" start', None),
        ("/a|b/", ""),
    ],
)
def test_what_a_grammar_forces_is_proposed(server, rule, forced):
    input_processor = input_processor_of(server.worker)
    constraint = input_processor._grammar_backend.compile(Grammar("grammar", rule))
    allowed = constraint.allowed().copy()
    proposed = input_processor.tokenizer.decode(tokens_of(new_proposer([0]), constraint), False)
    assert proposed == forced or (forced is None and len(proposed) <= 128)
    assert (constraint.allowed() == allowed).all()


DECODE = ScheduledChunk(Sequence(SequenceInfo([1])), 0, 1)
FLAT_COSTS = RunnerTraits(double_cost_position=1e9)


def planner_for(seconds):
    return DraftPlanner(measured(seconds), FLAT_COSTS, max_pause=0.15, max_batch_size=32)


def measured(seconds):
    costs = CostModel(FLAT_COSTS)
    for work in (1, 2, 4, 8, 16, 32, 512):
        costs.record(work, seconds(work))
    return costs


@pytest.mark.parametrize(
    ("row", "streams", "chance", "length"),
    [(0.01, 1, 0.9, 15), (0.3, 1, 0.9, 5), (0.3, 1, 0.3, 0), (1, 1, 0.99, 0), (0.3, 16, 0.7, 0)],
)
def test_a_draft_is_as_long_as_pays(row, streams, chance, length):
    planner = planner_for(lambda work: 0.01 * (1 + row * (work - 1)))
    decodes = [DECODE] * streams
    draft = [DraftToken(1, chance**ahead) for ahead in range(1, 16)]
    assert planner.draft_lengths(decodes, [draft] * streams) == [length] * streams


@pytest.mark.parametrize(("decode", "tokens"), [(0.02, 65), (0.2, 150)])
def test_prompts_get_the_pause_or_a_few_decode_steps(decode, tokens):
    costs = measured(lambda work: decode + 0.002 * (work - 1))
    assert spare_work(costs, 0.15, [DECODE]) == pytest.approx(tokens)


def test_one_slow_step_is_forgotten():
    costs = CostModel(RunnerTraits())
    for work, seconds in ((1, 1.0), (4, 9.0), (100, 10.0)):
        costs.record(work, seconds)
    assert costs.seconds_for(4) == 9
    for _ in range(300):
        costs.record(1, 1.0)
    assert costs.seconds_for(4) == pytest.approx(1 + 9 * 3 / 99)


@pytest.mark.parametrize("slowdown", [0.6, 1.5])
def test_a_change_of_the_machines_speed_keeps_the_price_of_a_draft(slowdown):
    costs = CostModel(RunnerTraits())
    for _ in range(10):
        costs.record(1, 1.0)
        costs.record(2, 1.1)
    for _ in range(20):
        costs.record(1, slowdown)
    assert costs.seconds_for(1) == pytest.approx(slowdown, rel=0.01)
    assert costs.seconds_for(2) / costs.seconds_for(1) == pytest.approx(1.1, rel=0.08)


@pytest.mark.parametrize("long_prompt_interval", [3, 1000])
def test_the_cost_curve_does_not_drift_in_a_long_run(long_prompt_interval):
    rng = random.Random(0)
    costs = CostModel(RunnerTraits())

    def record(work, slowdown=1.0):
        costs.record(work, (0.01 + 0.002 * work) * slowdown * rng.lognormvariate(0, 0.05))

    for request in range(300):
        record(512 if request % long_prompt_interval == 0 else rng.randint(12, 60))
        batch_size = rng.randint(1, 8)
        record(batch_size, slowdown=1.5)  # A decode after a prefill finds the CPU's caches cold.
        for _ in range(100):
            record(batch_size)
        assert costs.work_within(0.25) == pytest.approx(120, rel=0.4)


@pytest.mark.parametrize(
    ("kind", "runner"), [("llama", "fused"), ("llama", "generic"), ("mamba", "generic")]
)
def test_choices_of_one_prompt_compute_it_once(load, tmp_path, kind, runner):
    worker, prompt = load(save_tiny(tmp_path, kind)[0], runner=runner), list(range(3, 103))
    tap, computed = Tap(worker), []
    tap.before = lambda chunks: computed.extend(c.size for c in chunks if c.start < len(prompt))
    tap.hold()
    streams = [start(worker, prompt, 5, temperature=1, seed=seed) for seed in range(4)]
    tap.release()
    together = list(map(ids_of, streams))
    assert sum(computed) == 100 + 3 * (8 if kind == "mamba" else 1)
    assert together == [
        ids_of(start(worker, prompt, 5, temperature=1, seed=seed, cache_salt=f"apart {seed}"))
        for seed in range(4)
    ]


@pytest.mark.parametrize("draft", ["itself", "smaller"])
@pytest.mark.slow
def test_a_draft_model_changes_no_token(load, tmp_path, monkeypatch, draft):
    """The smaller one has a shorter context and fewer tokens, and guesses badly."""
    folder, _ = save_tiny(tmp_path / "itself", "llama")
    save_tiny(
        tmp_path / "smaller", "gpt2", vocab_size=300, n_positions=70, max_position_embeddings=70
    )
    prompts = [list(range(330, 380)), [5], [*range(330, 370), 9]]
    plain = load(folder, speculation=False)
    expected = [list(start(plain, prompt, 40, logprobs=1)) for prompt in prompts]
    always_draft(monkeypatch, lambda _: [])
    monkeypatch.setattr(DraftPlanner, "draft_model_passes", lambda *_: 3)
    worker, drafted = load(folder, draft_model=tmp_path / draft, max_step_tokens=32), []
    worker.engine.stat_logger.drafted = lambda *counts: drafted.append(counts)
    assert worker.info.weight_bytes > plain.info.weight_bytes
    for _ in ("cold", "from the cache"):
        actual = staggered(worker, prompts, [40] * 3, logprobs=1)
        assert list(map(without_cache_counts, actual)) == list(map(without_cache_counts, expected))
    tokens, accepted = map(sum, zip(*drafted, strict=True))
    assert tokens > 150
    assert accepted == tokens if draft == "itself" else accepted < tokens / 4


@pytest.mark.slow
def test_a_draft_model_that_cannot_help_is_refused(load, tmp_path, tiny_llama):
    llama, mamba = (save_tiny(tmp_path / kind, kind)[0] for kind in ("llama", "mamba"))
    for served, options, message in (
        (tiny_llama, {"draft_model": llama}, "another tokenizer"),
        (llama, {"draft_model": mamba}, "cannot be fused"),
        (mamba, {"draft_model": llama}, "needs the fused runner"),
        (llama, {"draft_model": llama, "speculation": False}, "of no use"),
    ):
        with pytest.raises(LoadError, match=message):
            load(served, **options)


@pytest.mark.parametrize(("seconds", "passes"), [(0.0005, 3), (0.003, 1), (0.01, 0)])
def test_a_draft_model_runs_as_often_as_pays(seconds, passes):
    planner = planner_for(lambda work: 0.01 * (1 + 0.05 * (work - 1)))
    assert planner.draft_model_passes([DECODE], {0: 0.6}, seconds) == passes
