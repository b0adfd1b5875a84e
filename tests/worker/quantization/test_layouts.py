"""Each quantizer's layout is read exactly, and every kind of matrix can multiply by it."""

import pytest
import torch

from tests.quantizers import awq, chatglm, gptq
from worker.kernels.library import Kernels, library_path
from worker.quantization.layouts import take_matrix
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.linear.native_codes import native_format
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.scheme import Scheme

METHODS = {gptq: "GPTQ", awq: "AWQ", chatglm: "ChatGLM"}


@pytest.mark.parametrize(
    ("quantizer", "settings"),
    [
        (gptq, {}),
        (gptq, {"desc_act": True}),
        (gptq, {"desc_act": True, "group_size": 32}),
        (gptq, {"sym": True, "group_size": -1}),
        (gptq, {"checkpoint_format": "gptq_v2", "group_size": 96}),
        (gptq, {"group_size": 16}),
        (gptq, {"bits": 8}),
        (gptq, {"bits": 8, "sym": True}),
        (gptq, {"bits": 2, "group_size": 64}),
        (awq, {"group_size": 32}),
        (chatglm, {}),
        (chatglm, {"bits": 8}),
    ],
)
def test_every_layout_in_every_kernel(quantizer, settings):
    torch.manual_seed(0)
    values, tensors = quantizer(torch.randn(48, 288), **settings)
    is_first_gptq_format = "checkpoint_format" not in settings
    bits = settings.get("bits", 4)
    scheme = Scheme(METHODS[quantizer], bits, zeros_less_one=is_first_gptq_format)
    stored = take_matrix(scheme, tensors)
    codes = stored.read()
    assert stored.shape == (48, 288)
    torch.testing.assert_close(codes.all_values(), values)

    native_matrices = []
    if native_format(codes) is None:
        assert settings.get("group_size") == 16 or bits == 8
    else:
        for instruction_set in Kernels(library_path()).available:
            native_matrices.append(NativeMatrix(Kernels(library_path(), instruction_set, 2), codes))

    x = torch.randn(11, 288)
    expected = x @ values.T
    for matrix in [CodedMatrix(codes, torch.device("cpu"), torch.float32), *native_matrices]:
        torch.testing.assert_close(matrix.rows(torch.arange(48)), values, rtol=1e-3, atol=0)
        assert (matrix.multiply(x) - expected).norm() < 0.02 * expected.norm()
    for matrix in native_matrices:  # The C kernels are batch invariant.
        assert torch.equal(matrix.multiply(x)[5], matrix.multiply(x[5]))


def test_an_awq_module_of_more_bits_is_refused():
    _, tensors = awq(torch.randn(16, 128), bits=4)
    tensors["qweight"] = tensors["qweight"].repeat(1, 2)
    with pytest.raises(ValueError, match="not of 4 bits"):
        take_matrix(Scheme("AWQ", 4), tensors)
