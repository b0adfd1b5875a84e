"""This module spends a budget of bits: it chooses the matrices that are to stay in 8 bits.

A sample of each matrix's rows is quantized on part of the calibration text. Its error on the rest,
weighted by its sensitivity, estimates the KL divergence that the whole matrix would add. The
matrices that would add the most for their size are then left out of the quantization.
"""

import logging
from functools import partial

import torch
from torch import Tensor

from worker.calibration.hessian import Hessian
from worker.calibration.lazy_model import LazyModel, Passages, by_passage
from worker.calibration.nf4 import quantize_matrix
from worker.calibration.sensitivity import Sensitivities, token_weights
from worker.errors import LoadError
from worker.options import INT8_BITS, NF4_BITS

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 128
_MAX_PASSAGES = 16
_HOLD_OUT_INTERVAL = 4


def choose_int8_matrices(
    model: LazyModel, passages: Passages, sensitivities: Sensitivities, bits: float
) -> set[str]:
    """Return the matrices to leave out, so that a weight takes at most `bits` bits on average."""
    sizes = {name: matrix.weight.numel() for name, matrix in model.quantizable.items()}
    spare_weights = (bits - NF4_BITS) / (INT8_BITS - NF4_BITS) * sum(sizes.values())
    if spare_weights < min(sizes.values()):
        return set()
    if not sensitivities:
        raise LoadError("--bits needs the model's gradients, which its code does not allow.")

    log.info("Estimating what each matrix would lose in 4 bits")
    losses = _estimate_losses(model, passages[:_MAX_PASSAGES], sensitivities)
    chosen = set()
    for name in sorted(losses, key=lambda name: losses[name] / sizes[name], reverse=True):
        if sizes[name] <= spare_weights:
            chosen.add(name)
            spare_weights -= sizes[name]
    log.info("%d of %d matrices stay in 8 bits", len(chosen), len(sizes))
    return chosen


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
    _, dequantized = quantize_matrix(rows, hessian, torch.float32)
    squared_errors = (inputs[is_held_out] @ (dequantized - rows).T).square().mean(-1)
    return len(weight) * float((squared_errors * sensitivity[is_held_out]).sum())
