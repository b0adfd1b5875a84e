"""GPTQ writes valid NF4, whose outputs are closer to the original's than plain NF4's are."""

import pytest
import torch

from worker.calibration.hessian import Hessian
from worker.calibration.nf4 import quantize_matrix, round_to_nearest
from worker.quantization.scales import bitsandbytes_functions, rounded_to_nf4


@pytest.mark.parametrize("columns", [192, 200])
def test_outputs_change_less_than_under_round_to_nearest(columns):
    torch.manual_seed(0)
    weight = torch.randn(70, columns)
    mixing = torch.randn(24, columns)
    correlated_inputs = torch.randn(2, 2000, 24) @ mixing + torch.randn(2, 2000, columns)
    calibration_inputs, held_out_inputs = correlated_inputs.unbind()

    quantized, dequantized = quantize_matrix(weight, Hessian(calibration_inputs), torch.float32)
    dequantize = bitsandbytes_functions().dequantize_4bit
    by_bitsandbytes = dequantize(quantized.packed_codes, quantized.quant_state)
    torch.testing.assert_close(by_bitsandbytes.view_as(dequantized), dequantized)
    plain = round_to_nearest(weight)
    torch.testing.assert_close(plain, rounded_to_nf4(weight))

    def output_error(approximation):
        return (held_out_inputs @ (approximation - weight).T).square().sum()

    assert output_error(dequantized) < 0.3 * output_error(plain)
