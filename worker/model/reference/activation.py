"""This module computes what lies between an MLP's up and down projections."""

import torch
from torch import Tensor

from worker.model.reference.basics import ACTIVATIONS, columns
from worker.model.spec import MLP


def activate(spec: MLP, up_outputs: list[Tensor]) -> Tensor:
    """Return the input of an MLP's down projection."""
    gate, multiplier = split_gate(spec, up_outputs)
    if multiplier is None:
        return ACTIVATIONS[spec.activation](gate)
    if spec.clamped is None:
        return ACTIVATIONS[spec.activation](gate) * multiplier
    limit = spec.clamped.limit
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(spec.clamped.alpha * gate) * (multiplier.clamp(-limit, limit) + 1)


def split_gate(spec: MLP, up_outputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Return the values to activate, and the values that the result multiplies, if any."""
    width = spec.down.in_features
    if spec.gate_half is None:
        return columns(up_outputs, 0, width), None
    if spec.interleaved:
        pairs = columns(up_outputs, 0, 2 * width)
        return pairs[:, spec.gate_half :: 2], pairs[:, 1 - spec.gate_half :: 2]
    gate = columns(up_outputs, spec.gate_half * width, width)
    return gate, columns(up_outputs, (1 - spec.gate_half) * width, width)
