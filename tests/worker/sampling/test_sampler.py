"""The CPU and GPU samplers must both sample from the distribution that a request asks for."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from worker.errors import GenerationError
from worker.sampling.constraint import Constraint
from worker.sampling.cpu import CpuLogits, top_k_indices
from worker.sampling.gpu import GpuLogits
from worker.sampling.metadata import SamplingMetadata, TokenParams
from worker.sampling.params import SamplingParams, StopConditions
from worker.sampling.sampler import Sampler

LOGITS = (np.random.RandomState(0).randn(3000) * 3).astype(np.float32)


@pytest.fixture(
    params=[CpuLogits, lambda logits: GpuLogits(torch.from_numpy(logits))], ids=["cpu", "gpu"]
)
def make_logits(request):
    return request.param


@pytest.fixture
def sample_tokens(make_logits):
    """Return a function that samples a sequence of tokens, always from the same logits."""

    def run(count, logits=LOGITS, prompt=(0,), seed=None, **sampling):
        sampler = Sampler(SamplingParams(**sampling), StopConditions(), list(prompt), seed=seed)
        tokens = []
        for _ in range(count):
            [output] = make_logits(np.array([logits], np.float32)).sample(
                [0], [sampler.next_metadata()]
            )
            if isinstance(output, Exception):
                raise output
            sampler.append(output.token_id)
            tokens.append(output.token_id)
        return tokens

    return run


@pytest.mark.parametrize(
    "fields",
    [{}, {"top_p": 0.6}, {"top_k": 5}, {"top_k": 40, "top_p": 0.9, "min_p": 0.02}, {"min_p": 0.1}],
)
@pytest.mark.slow
@pytest.mark.sweep(every=3)
def test_the_distribution_is_that_of_transformers(make_logits, fields):
    warpers = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = torch.tensor(LOGITS)[None] / 0.8
    for name, value in fields.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    params = Sampler(SamplingParams(temperature=0.8, **fields), StopConditions(), [0]).token_params

    # With evenly spaced numbers for random ones, each token's count is exact to within one.
    count = 20_000
    counts = np.zeros(3000, int)
    for uniforms in np.split((np.arange(count) + 0.5) / count, 100):
        metadata = [SamplingMetadata(params._replace(uniform=uniform)) for uniform in uniforms]
        for output in make_logits(np.tile(LOGITS, (200, 1))).sample(list(range(200)), metadata):
            counts[output.token_id] += 1
    assert not counts[expected == 0].any()
    assert np.abs(counts - expected * count).max() <= 1.01
    # Tokens too rare to be counted one by one still have their share together.
    tail = expected < 1 / count
    assert counts[tail].sum() == pytest.approx(expected[tail].sum() * count, rel=0.25)


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-4}, {"top_p": 1e-4}, {"top_p": 0}]
)
def test_extremes_are_greedy(sample_tokens, fields):
    assert set(sample_tokens(50, **{"temperature": 1, **fields})) == {LOGITS.argmax()}


class CallOrAnswer(Constraint):
    """Token 0 starts a call, tokens 1 and 2 start the answer, and token 3 is prose."""

    def allowed(self):
        return np.int32([0b0110])

    def accepted_unmasked(self):
        return np.int32([0b0111])


def test_the_mass_of_prose_goes_to_the_answer_and_none_to_a_call(make_logits):
    logits = np.log(np.float32([0.1, 0.03, 0.01, 0.86]))
    count = 1000

    def sample_with_each_seed(constraint):
        metadata = []
        for seed in range(count):
            sampler = Sampler(
                SamplingParams(1.0), StopConditions(), [0], seed=seed, constraint=constraint
            )
            metadata.append(sampler.next_metadata())
        return make_logits(np.tile(logits, (count, 1))).sample(list(range(count)), metadata)

    constrained = sample_with_each_seed(CallOrAnswer())
    unconstrained = sample_with_each_seed(None)
    assert [output.token_id == 0 for output in constrained] == [
        output.token_id == 0 for output in unconstrained
    ]
    assert [output.was_resampled for output in constrained] == [
        output.token_id == 3 for output in unconstrained
    ]
    shares = np.bincount([output.token_id for output in constrained], minlength=4) / count
    assert shares == pytest.approx([0.1, 0.675, 0.225, 0], abs=0.035)


def test_seeds(sample_tokens):
    runs = [sample_tokens(20, temperature=2, seed=seed) for seed in (1, 1, -1, 2**70, None, None)]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 5


def test_penalties(sample_tokens):
    logits = [4.0, 3.0, 1.9]
    assert sample_tokens(3, logits, prompt=[0], repetition_penalty=2) == [1, 0, 0]
    assert sample_tokens(4, logits, prompt=[0], presence_penalty=2) == [0, 1, 0, 0]
    assert sample_tokens(4, logits, prompt=[0], frequency_penalty=1.5) == [0, 1, 0, 2]
    assert sample_tokens(1, logits, logit_bias={2: 3}) == [2]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_logits_are_an_error(sample_tokens, value):
    with pytest.raises(GenerationError, match="NaN or infinite"):
        sample_tokens(1, [1.0, value, 2.0])


def test_a_row_without_a_token_harms_no_other(make_logits):
    logits, nothing = np.tile(LOGITS, (4, 1)), np.zeros(94, np.int32)
    logits[3, 7] = np.nan
    metadata = [
        SamplingMetadata(TokenParams(1, 5)),
        SamplingMetadata(TokenParams(1, 0, 0.5), mask=nothing),
        SamplingMetadata(TokenParams(1, 1 << 30, 1e-9)),
    ]
    with_nan, masked, healthy = make_logits(logits).sample([3, 0, 2], metadata)
    assert "NaN" in str(with_nan)
    assert "No token satisfies" in str(masked)
    assert healthy.token_id == LOGITS.argmax()


def test_tokens_that_have_no_logit_change_nothing(make_logits):
    beyond = np.array([3000 + LOGITS.argmin()])
    metadata = [SamplingMetadata(TokenParams(), (beyond, 2.0), ((beyond, np.float32([99])),))] * 2
    outputs = make_logits(np.tile(LOGITS, (2, 1))).sample([0, 1], metadata)
    assert [output.token_id for output in outputs] == [LOGITS.argmax()] * 2


@given(st.integers(1, 3000), st.integers(1, 120), st.floats(0, 1))
def test_top_k_indices_equals_a_sort(size, count, masked):
    values = LOGITS[:size].copy()
    values[1 : int(size * masked)] = -np.inf
    expected = [i for i in np.argsort(-values)[:count] if values[i] > -np.inf]
    assert top_k_indices(values, count).tolist() == expected
