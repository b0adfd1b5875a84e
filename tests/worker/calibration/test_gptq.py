"""GPTQ writes valid NF4 and int5, whose outputs are closer to the original's than plain NF4's."""

import pytest
import torch

from worker.calibration import gptq
from worker.calibration.formats import INT5, NF4, round_to_nearest
from worker.calibration.gptq import quantize_matrix
from worker.calibration.hessian import Hessian
from worker.calibration.output_hessian import OutputHessian, choose_block_size
from worker.quantization.layouts import take_matrix
from worker.quantization.scales import bitsandbytes_functions, rounded_to_nf4
from worker.quantization.scheme import Scheme


def _stored_tensors(quantized):
    entries = quantized.state_dict_entries("layer")
    return {name.removeprefix("layer."): tensor for name, tensor in entries.items()}


@pytest.mark.parametrize("columns", [192, 200])
def test_outputs_change_less_than_under_round_to_nearest(columns):
    torch.manual_seed(0)
    weight = torch.randn(70, columns)
    mixing = torch.randn(24, columns)
    correlated_inputs = torch.randn(2, 2000, 24) @ mixing + torch.randn(2, 2000, columns)
    calibration_inputs, held_out_inputs = correlated_inputs.unbind()

    quantized = quantize_matrix(weight, NF4, Hessian(calibration_inputs), torch.float32)
    dequantized = quantized.dequantize()
    tensors = _stored_tensors(quantized)
    functional = bitsandbytes_functions()
    packed_codes = tensors.pop("weight")
    quant_state = functional.QuantState.from_dict(tensors, torch.device("cpu"))
    by_bitsandbytes = functional.dequantize_4bit(packed_codes, quant_state)
    torch.testing.assert_close(by_bitsandbytes.view_as(dequantized), dequantized)
    plain = round_to_nearest(weight)
    torch.testing.assert_close(plain, rounded_to_nf4(weight))

    def output_error(approximation):
        return (held_out_inputs @ (approximation - weight).T).square().sum()

    assert output_error(dequantized) < 0.3 * output_error(plain)


def test_int5_is_read_back_exactly_and_has_a_third_of_the_error():
    torch.manual_seed(0)
    weight = torch.randn(70, 192)
    weight[3] = 0
    hessian = Hessian(torch.randn(2000, 192))
    int5 = quantize_matrix(weight, INT5, hessian, torch.float32)
    nf4 = quantize_matrix(weight, NF4, hessian, torch.float32)

    stored = take_matrix(Scheme("bitsandbytes", bits=4), _stored_tensors(int5))
    assert 8 * stored.nbytes == 5.25 * weight.numel()
    assert torch.equal(stored.read().all_values(), int5.dequantize())
    share = (int5.dequantize() - weight).square().sum() / (nf4.dequantize() - weight).square().sum()
    assert float(share) == pytest.approx(0.3, abs=0.05)  # The bit budget relies on this.


def test_int5_has_the_stored_layout_of_its_first_release():
    codes = torch.zeros(1, 40, dtype=torch.uint8)
    codes[0, 0] = 0x3F  # These are the low bits of the first two codes.
    codes[0, 32] = 0b101  # These are the high bits of the first eight.
    tensors = {"weight": codes, "weight_scale_int5": torch.tensor([[0.5]]).bfloat16()}
    values = take_matrix(Scheme("bitsandbytes", bits=4), dict(tensors)).read().all_values()
    assert values[0, :4].tolist() == [7.5, -6.5, 0, -8]
    with pytest.raises(ValueError, match="do not fit 1 by 64"):
        take_matrix(Scheme("bitsandbytes", bits=4), tensors | {"weight": codes[:, :32]})


@pytest.mark.parametrize("columns", [128, 100])
def test_batches_of_rows_change_nothing(monkeypatch, columns):
    torch.manual_seed(0)
    weight = torch.randn(150, columns).bfloat16()
    hessian = Hessian(torch.randn(500, columns))
    expected = quantize_matrix(weight, NF4, hessian, torch.float32)
    monkeypatch.setattr(gptq, "_ROW_BATCH", 64)
    actual = quantize_matrix(weight, NF4, hessian, torch.float32)
    assert (actual.dequantize() == expected.dequantize()).float().mean() > 0.99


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
        quantized = quantize_matrix(weight, NF4, hessian, torch.float32, *output_hessians)
        return (held_out_gradients @ (quantized.dequantize() - weight)).square().sum()

    share = float(loss(output_hessian) / loss())
    assert share < 0.8
    assert output_hessian.remaining_loss() == pytest.approx(share, abs=0.15)


def test_rows_without_gradients_are_rounded_as_by_gptq_alone():
    torch.manual_seed(0)
    weight = torch.randn(40, 128)
    hessian = Hessian(torch.randn(500, 128))
    output_hessian = OutputHessian(40, 64)
    output_hessian.add(torch.zeros(8, 40))
    actual = quantize_matrix(weight, NF4, hessian, torch.float32, output_hessian).codes
    expected = quantize_matrix(weight, NF4, hessian, torch.float32).codes
    assert (actual == expected).float().mean() > 0.99


def test_a_larger_model_gets_smaller_blocks():
    assert choose_block_size([960, 320, 320, 960, 2560, 2560, 960] * 32) == 1024
    assert choose_block_size([4096, 1024, 1024, 4096, 14336, 14336, 4096] * 32) == 128
