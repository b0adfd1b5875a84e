"""These tests compare the C matmuls, and the matrices packed for them, with torch."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from worker.kernels.library import Kernels, library_path
from worker.quantization import scales as quantize
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.linear.torch_int8 import TorchInt8Matrix

INSTRUCTION_SETS = Kernels(library_path()).available


def pack(kernels, weight, weight_format):
    """Return the packed matrix, and the values that it should hold."""
    if weight_format == "nf4":
        weight = functional.pad(weight, (0, -weight.shape[1] % 64))
        return NativeMatrix(kernels, weight, quantize.nf4_scales(weight)), quantize.rounded_to_nf4(
            weight
        )
    if weight_format == "int8":
        return NativeMatrix(kernels, weight, quantize.int8_scales(weight)), weight
    weight = weight.to(getattr(torch, weight_format))
    return NativeMatrix(kernels, weight), weight.float()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("weight_format", ["float32", "float16", "bfloat16", "int8", "nf4"])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@settings(max_examples=25)
@given(
    st.integers(1, 200), st.integers(1, 300), st.integers(1, 120), st.sampled_from([1e-3, 1, 50])
)
@example(1, 1, 1, 1)
def test_matmuls_agree_with_torch(isa, weight_format, rows, cols, num_inputs, magnitude):
    torch.manual_seed(rows)
    kernels = Kernels(library_path(), isa, threads=3)
    matrix, values = pack(kernels, torch.randn(rows, cols) * magnitude, weight_format)
    stored = matrix.rows(torch.arange(rows))
    max_errors = {"int8": 0.01, "nf4": 0.02 if isa == "avx2" else 0.01}
    assert relative_error(stored, values) <= max_errors.get(weight_format, 0)

    x = torch.randn(num_inputs, matrix.shape[1])
    y = matrix.multiply(x)
    rounds_inputs = weight_format in ("int8", "nf4") or (weight_format, isa) == (
        "bfloat16",
        "avx512-bf16",
    )
    bound = (0.03 if rounds_inputs else 1e-5) * x.norm(dim=1)[:, None] * stored.norm(dim=1)
    assert ((y - x @ stored.T).abs() <= bound * min(1, 2 / cols**0.5)).all()
    kernels.context.launch = None  # This uses our own pool, as when torch has no OpenMP.
    assert torch.equal(matrix.multiply(x[-1:]), y[-1:])


@pytest.mark.parametrize("cols", [32, 64, 65, 72, 96, 160])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile for a minute at odd sizes.
def test_nf4_blocks_that_cross_rows_keep_their_own_scales(cols):
    torch.manual_seed(0)
    weight = torch.randn(33, cols) * torch.rand(33, 1).mul(3).exp()
    x = torch.randn(8, cols)
    matrix = Nf4Matrix.from_floats(weight, torch.float32)
    for values in (quantize.rounded_to_nf4(weight), matrix.rows(torch.arange(33))):
        assert relative_error(values, weight) < 0.13
    assert relative_error(matrix.multiply(x), x @ weight.T) < 0.15


def test_a_lookup_in_nf4_dequantizes_only_its_rows(monkeypatch):
    torch.manual_seed(0)
    matrix = Nf4Matrix.from_floats(torch.randn(300, 128) * torch.rand(300, 1), torch.float32)
    all_rows = matrix.rows(torch.arange(300))
    monkeypatch.delattr("worker.quantization.linear.bnb.dequantize_4bit")
    ids = torch.tensor([299, 0, 128, 0])
    torch.testing.assert_close(matrix.rows(ids), all_rows[ids])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("weight_format", ["int8", "nf4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_only(isa, weight_format, value):
    matrix, _ = pack(Kernels(library_path(), isa), torch.randn(20, 128), weight_format)
    x = torch.randn(3, 128)
    x[1, 70] = value
    x[2] = 0
    y = matrix.multiply(x)
    assert y.isfinite().sum(1).tolist() == [20, 0, 20]
    assert y[2].abs().max() == 0


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("weight_format", ["int8", "nf4"])
def test_no_inputs_overflow_a_sum(isa, weight_format):
    """The weights are as large as can be, with the signs of the inputs or against them."""
    torch.manual_seed(0)
    sizes = torch.cat(
        [torch.ones(30, 64), torch.rand(30, 64) < torch.rand(30, 1), torch.rand(30, 64)]
    )
    signs = torch.cat([torch.ones(1, 64), torch.randn(2, 64).sign()]).repeat(30, 1)
    x = (sizes + 1e-3) * signs
    matrix, _ = pack(Kernels(library_path(), isa), torch.cat([signs, -signs]), weight_format)
    expected = x @ matrix.rows(torch.arange(180)).T
    assert ((matrix.multiply(x) - expected).abs() <= 0.1 * x.abs().sum(1, keepdim=True)).all()


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("weight_format", ["int8", "nf4"])
def test_inputs_that_all_round_up_are_corrected_exactly(isa, weight_format):
    """On AVX2, these round to a sum in each lane whose correction does not fit 16 bits."""
    x = torch.full((1, 64), 31.6)
    x[:, 0::16] = x[:, 2::16] = 32.8
    matrix, _ = pack(Kernels(library_path(), isa), torch.eye(64), weight_format)
    expected = x @ matrix.rows(torch.arange(64)).T
    tolerance = 0.03 if (isa, weight_format) == ("avx2", "nf4") else 0.02
    torch.testing.assert_close(matrix.multiply(x), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_rounding_the_codebook_adds_little_to_the_error_of_nf4(isa):
    torch.manual_seed(0)
    weight = torch.randn(256, 512)
    kernels = Kernels(library_path(), isa)
    matrix, exact_nf4 = pack(kernels, weight, "nf4")
    assert max(map(abs, matrix.struct.codebook)) <= kernels.max_codebook_value
    added_error = (matrix.rows(torch.arange(256)) - exact_nf4).square().sum()
    share = added_error / (exact_nf4 - weight).square().sum()
    assert share < (0.016 if isa == "avx2" else 0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_codes_and_scales_are_bitsandbytes_own(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(1100, 1024) * torch.rand(1100, 1)).to(dtype)
    quantization = quantize.nf4_scales(weight)
    bnb = quantize.bitsandbytes_functions()
    nibbles, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    codes = torch.stack([nibbles >> 4, nibbles & 15], -1).view(1100, 16, 64).long()
    scales = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset
    assert torch.equal(quantization.scales.flatten(), scales)
    dequantized = NativeMatrix(Kernels(library_path()), weight, quantization).rows(
        torch.arange(1100)
    )
    levels = dequantized.view(1100, 16, 64) / quantization.scales[..., None]
    assert torch.equal((levels[..., None] - quantization.levels).abs().argmin(-1), codes)


@pytest.mark.parametrize("num_inputs", [1, 100])
def test_torch_fallback(num_inputs):
    weight = torch.randn(37, 75)
    x = torch.randn(num_inputs, 75)
    assert relative_error(TorchInt8Matrix(weight).multiply(x), x @ weight.T) < 0.02


@torch.inference_mode()
def test_a_packed_weight_acts_as_the_tensor_it_replaces():
    weight = torch.randn(30, 50)
    x = torch.randn(4, 50)
    bias = torch.randn(30)
    packed_weight = PackedTensor(
        NativeMatrix(Kernels(library_path()), weight), torch.float32, False
    )
    for use in (
        lambda w: functional.linear(x, w, bias=bias),
        lambda w: torch.addmm(bias, x, w.t()),
        lambda w: x[None] @ w.T,
        lambda w: w @ x.T,
        lambda w: functional.embedding(torch.tensor([[29, 0]]), w),
        lambda w: functional.normalize(w)[3:],
    ):
        torch.testing.assert_close(use(packed_weight), use(weight))
    packed_weight.T.mul_(2)
    torch.testing.assert_close(x @ packed_weight.T, x @ weight.T * 2)
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([30]), packed_weight)


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "nf4"])
def test_rescaling_in_place_keeps_the_codes(weight_format):
    matrix, _ = pack(Kernels(library_path()), torch.randn(20, 128), weight_format)
    weight = PackedTensor(matrix, torch.float32, False)
    before = weight.unpack()
    weight.div_(4)
    assert relative_error(weight.unpack() * 4, before) < 0.005


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_part_of_a_packed_weight_is_never_lost(inference):
    weight = PackedTensor(
        NativeMatrix(Kernels(library_path()), torch.ones(4, 8)), torch.float32, False
    )
    with torch.inference_mode(inference):
        weight[1] = 5
        assert weight.unpack()[:, 0].tolist() == [1, 5, 1, 1]
        with pytest.raises(NotImplementedError, match="part of a packed weight"):
            weight.split(2)[0].mul_(2)
