"""This module spends a budget of bits: it gives each matrix 4, 5 or 8 bits for a weight.

A sample of each matrix's rows is quantized to NF4 on part of the calibration text. Its error on the
rest, weighted by its sensitivity, estimates the KL divergence that the whole matrix would add.
Bits then go to the matrices where each one removes the most of that.
"""

import logging
from collections import Counter
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from worker.calibration.formats import NF4
from worker.calibration.gptq import quantize_matrix
from worker.calibration.hessian import Hessian
from worker.calibration.lazy_model import LazyModel, Passages, by_passage
from worker.calibration.sensitivity import Sensitivities, token_weights
from worker.errors import LoadError
from worker.options import NF4_BITS
from worker.quantization.scales import BLOCK_SIZE

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 128
_MAX_PASSAGES = 16
_HOLD_OUT_INTERVAL = 4
# With so many bits, a matrix adds about this share of the KL divergence that it adds in NF4.
_RELATIVE_LOSS = {4: 1.0, 5: 0.3, 8: 0.01}


class _Upgrade(NamedTuple):
    """An upgrade takes one matrix from one format to the next larger."""

    gain_per_bit: float
    name: str
    from_bits: int
    to_bits: int


def allocate_bits(
    model: LazyModel, passages: Passages, sensitivities: Sensitivities, average_bits: float
) -> dict[str, int]:
    """Return the bits of each matrix's codes. With their scales, they average at most so many."""
    sizes = {name: matrix.weight.numel() for name, matrix in model.quantizable.items()}
    bits = dict.fromkeys(sizes, 4)
    spare_bits = round((average_bits - NF4_BITS) * sum(sizes.values()))
    if spare_bits < min(sizes.values()):
        return bits
    if not sensitivities:
        raise LoadError("--bits needs the model's gradients, which its code does not allow.")

    log.info("Estimating what each matrix would lose in 4 bits")
    upgrades = []
    for name, loss in _estimate_losses(model, passages[:_MAX_PASSAGES], sensitivities).items():
        fits_int5 = model.quantizable[name].shape[1] % BLOCK_SIZE == 0
        for from_bits, to_bits in pairwise([4, 5, 8] if fits_int5 else [4, 8]):
            gain = loss * (_RELATIVE_LOSS[from_bits] - _RELATIVE_LOSS[to_bits])
            cost = sizes[name] * (to_bits - from_bits)
            upgrades.append(_Upgrade(gain / cost, name, from_bits, to_bits))

    for upgrade in sorted(upgrades, key=lambda upgrade: -upgrade.gain_per_bit):
        cost = sizes[upgrade.name] * (upgrade.to_bits - upgrade.from_bits)
        if bits[upgrade.name] == upgrade.from_bits and cost <= spare_bits:
            bits[upgrade.name] = upgrade.to_bits
            spare_bits -= cost
    counts = Counter(bits.values())
    log.info("%d matrices get 4 bits, %d get 5, and %d get 8", counts[4], counts[5], counts[8])
    return bits


def _estimate_losses(
    model: LazyModel, passages: Passages, sensitivities: Sensitivities
) -> dict[str, float]:
    losses = {}
    is_held_out = torch.arange(len(passages)) % _HOLD_OUT_INTERVAL == 0

    def multiply(name: str, x: Tensor) -> Tensor:
        matrix = model.quantizable[name]
        inputs = by_passage(x, len(passages), len(passages[0]))
        if inputs is not None:
            by_token, output_hessian = sensitivities[name]
            loss = _estimate_loss(matrix.weight, inputs, by_token[: len(passages)], is_held_out)
            losses[name] = loss * output_hessian.remaining_loss()
        return matrix.multiply_original(x)

    with model.overriding({name: partial(multiply, name) for name in sensitivities}):
        model.run_layers(passages)
    return losses


def _estimate_loss(
    weight: Tensor, inputs: Tensor, sensitivity: Tensor, is_held_out: Tensor
) -> float:
    """Return a value in proportion to the KL divergence that quantizing a matrix would add."""
    hessian = Hessian(inputs[~is_held_out].flatten(0, 1), token_weights(sensitivity[~is_held_out]))
    rows = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float()
    dequantized = quantize_matrix(rows, NF4, hessian, torch.float32).dequantize()
    squared_errors = (inputs[is_held_out] @ (dequantized - rows).T).square().mean(-1)
    return len(weight) * float((squared_errors * sensitivity[is_held_out]).sum())
