"""The two-pass lm_head samples the tokens that the whole one would, from fewer bytes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import ids_of, start
from tests.worker.kernels.test_matmul import INSTRUCTION_SETS
from worker.kernels.library import Kernels, library_path
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.scales import int8_scales
from worker.runners.backends.native import lm_head
from worker.runners.backends.native.lm_head import NativeLmHead, TwoPassLogits
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Resample, SamplingMetadata, TokenParams

VOCAB_SIZE = 3001
HIDDEN_SIZE = 200


def planes(weight, isa="auto"):
    kernels = Kernels(library_path(), isa, threads=3)
    return NativeMatrix(kernels, weight, int8_scales(weight), in_planes=True)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("num_inputs", [1, 3, 21])
def test_planes_hold_and_multiply_the_same_bits_as_int8(isa, num_inputs):
    torch.manual_seed(0)
    weight = torch.randn(70, 600)
    in_planes = planes(weight, isa)
    whole = NativeMatrix(in_planes.kernels, weight, int8_scales(weight))
    x = torch.randn(num_inputs, 600)
    assert torch.equal(in_planes.rows(torch.arange(70)), whole.rows(torch.arange(70)))
    assert torch.equal(in_planes.multiply(x), whole.multiply(x))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("cols", [1, 64, 200, 4096])
@pytest.mark.parametrize("outlier_ratio", [0, 4])
def test_no_input_exceeds_its_bound(isa, cols, outlier_ratio):
    torch.manual_seed(0)
    weight = torch.randn(1190 if cols == 200 else 50, cols) * torch.randn(cols).exp()
    weight[1] = 0
    weight[2] = 1
    matrix = planes(weight, isa)
    # Cauchy-Schwarz is an equality for inputs along a row's low nibbles.
    absmax = int8_scales(weight).scales.repeat_interleave(64, 1)[:, :cols].clamp(min=1e-9)
    along_low_nibbles = (weight / absmax * 127).round() % 16 - 7.5
    with_outliers = torch.randn(8, cols) * torch.randn(8, cols).mul(3).exp()
    inputs = torch.cat([along_low_nibbles[::7], with_outliers, torch.zeros(1, cols), -weight[2:3]])
    for x in inputs.split(3):
        bounds = matrix.upper_bounds(x.numpy(), outlier_ratio)
        assert (bounds >= matrix.multiply_array(x.numpy())).all()


def make_lm_head(weight, scale=1.0, softcap=0.0, bias=None):
    decoder = SimpleNamespace(
        lm_head=SimpleNamespace(bias=bias), logit_scale=scale, logit_softcap=softcap
    )
    return NativeLmHead(decoder, planes(weight))


@pytest.fixture(autouse=True)
def small_heads_take_two_passes(monkeypatch):
    monkeypatch.setattr(lm_head, "_MIN_TWO_PASS_BYTES", 0)


def random_mask(generator, share):
    allowed = generator.random(32 * (VOCAB_SIZE // 32 + 1)) < share
    return np.packbits(allowed, bitorder="little").view(np.int32)


def random_metadata(generator):
    def sometimes(value):
        return value if generator.random() < 0.35 else None

    ids = generator.choice(VOCAB_SIZE + 5, 300, replace=False)
    offsets = generator.choice([-np.inf, -4, 4, 100], 300, p=[0.3, 0.4, 0.29, 0.01])
    sampled = TokenParams(1.3, int(generator.choice([2, 20, 64])), 0.95, 0, generator.random())
    mask = sometimes(random_mask(generator, generator.choice([0, 0.002, 0.5])))
    return SamplingMetadata(
        sometimes(sampled) or TokenParams(),
        sometimes((ids, generator.choice([0.5, 1.5]))),
        sometimes(((ids, offsets.astype(np.float32)),)) or (),
        mask,
        resample=None if mask is None else sometimes(Resample(mask, generator.random())),
    )


@pytest.mark.parametrize(("scale", "softcap"), [(1, 0), (0.25, 0), (1, 30), (1, 0.5)])
def test_any_sample_is_that_of_the_whole_lm_head(scale, softcap, monkeypatch):
    monkeypatch.setattr(lm_head, "_MAX_TILE_SHARE", 2)
    torch.manual_seed(0)
    weight = torch.randn(VOCAB_SIZE, HIDDEN_SIZE) / 5
    weight[2000:2500] = weight[:500]  # Tied logits must go the same way.
    head = make_lm_head(weight, scale, softcap, bias=torch.randn(VOCAB_SIZE) if softcap else None)

    @settings(max_examples=80)
    @given(st.integers(0, 2**32), st.integers(1, 4))
    def check(seed, num_rows):
        generator = np.random.default_rng(seed)
        hidden = generator.standard_normal((num_rows, HIDDEN_SIZE), np.float32)
        two_pass = head.logits(hidden)
        whole = CpuLogits(head.all_logits(hidden))
        for row in range(num_rows):
            metadata = [random_metadata(generator)]
            assert repr(two_pass.sample([row], metadata)) == repr(whole.sample([row], metadata))
        assert two_pass._all_logits is None

    check()


def test_what_needs_every_logit_gets_them_all():
    torch.manual_seed(0)
    head = make_lm_head(torch.randn(VOCAB_SIZE, HIDDEN_SIZE) / 5)
    hidden = torch.randn(1, HIDDEN_SIZE).numpy()
    for state, metadata in (
        (hidden, SamplingMetadata(TokenParams(), num_top_logprobs=2)),
        (hidden, SamplingMetadata(TokenParams(temperature=5, uniform=0.7))),
        (hidden * np.nan, SamplingMetadata(TokenParams())),
    ):
        expected = CpuLogits(head.all_logits(state)).sample([0], [metadata])
        assert repr(head.logits(state).sample([0], [metadata])) == repr(expected)


def test_loose_bounds_are_given_up_and_later_tried_again():
    head = make_lm_head(torch.ones(VOCAB_SIZE, HIDDEN_SIZE))  # Every token ties for the best.
    took_two_passes = []
    for _ in range(100):
        logits = head.logits(np.ones((1, HIDDEN_SIZE), np.float32))
        logits.sample([0], [SamplingMetadata(TokenParams())])
        took_two_passes.append(logits._all_logits is None)
    assert sum(took_two_passes) < 10
    assert any(took_two_passes[20:])


@pytest.mark.slow
def test_a_real_model_reads_few_tiles_for_the_same_text(load, monkeypatch):
    worker = load("ibm-granite/granite-4.0-350m", "int4", startup_checks=False, max_model_len=64)
    prompt = "The old well behind the farm"
    tile_counts = []
    monkeypatch.setattr(
        NativeLmHead, "record_second_pass", lambda *args: tile_counts.append(args[2])
    )
    actual = ids_of(start(worker, prompt, 30))
    assert len(tile_counts) > 20
    assert np.mean(tile_counts) < 0.1 * 100_352 / 16

    monkeypatch.setattr(TwoPassLogits, "_bounds_for", lambda *_: None)
    assert ids_of(start(worker, prompt, 30)) == actual
