"""GPTQ writes valid NF4, whose outputs are closer to the original's than plain NF4's are."""

import pytest
import torch

from worker.calibration.hessian import Hessian
from worker.calibration.nf4 import quantize_matrix, round_to_nearest
from worker.calibration.output_hessian import OutputHessian, choose_block_size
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


@pytest.mark.parametrize(("rows", "block_size"), [(96, 1024), (150, 64), (5, 64)])
def test_rows_make_up_for_each_other_where_gradients_are_correlated(rows, block_size):
    torch.manual_seed(0)
    weight = torch.randn(rows, 200)
    hessian = Hessian(torch.randn(2000, 200))
    correlated = torch.randn(2, 20_000, 2) @ torch.randn(2, rows) + torch.randn(2, 20_000, rows) / 5
    calibration_gradients, held_out_gradients = correlated.unbind()
    output_hessian = OutputHessian(rows, block_size)
    for gradients in calibration_gradients.split(256):
        output_hessian.add(gradients)

    def loss(*output_hessians):
        _, dequantized = quantize_matrix(weight, hessian, torch.float32, *output_hessians)
        return (held_out_gradients @ (dequantized - weight)).square().sum()

    share = float(loss(output_hessian) / loss())
    assert share < 0.8
    assert output_hessian.remaining_loss() == pytest.approx(share, abs=0.15)


def test_rows_without_gradients_are_rounded_as_by_gptq_alone():
    torch.manual_seed(0)
    weight = torch.randn(40, 128)
    hessian = Hessian(torch.randn(500, 128))
    output_hessian = OutputHessian(40, 64)
    output_hessian.add(torch.zeros(8, 40))
    _, actual = quantize_matrix(weight, hessian, torch.float32, output_hessian)
    _, expected = quantize_matrix(weight, hessian, torch.float32)
    assert (actual == expected).float().mean() > 0.99


def test_a_larger_model_gets_smaller_blocks():
    assert choose_block_size([960, 320, 320, 960, 2560, 2560, 960] * 32) == 1024
    assert choose_block_size([4096, 1024, 1024, 4096, 14336, 14336, 4096] * 32) == 128
