"""Rounding one matrix to NF4 so that its products, rather than its weights, change least.

Each block gets the best of several scales, of either sign. Then the columns are rounded one by one,
the busiest inputs first, and each one's error is made up by those still to come (GPTQ's method).
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from worker.quantization import scales as quantize
from worker.quantization.scales import BLOCK, bitsandbytes_functions, slabs

_FACTORS = (1.0, 0.93, 0.86, 0.78, 0.68, 1.08, -1.0, -0.93, -0.86, -0.78, -0.68, -1.08)
_DAMPING = 0.05  # of the mean energy, so that inputs which calibration missed still count
_COLUMNS = 128  # whose errors reach the rest in one product
_NESTED = 256  # scales that share a scale of their own
_STEPS = 1024  # of the table that finds the nearest level, between 0 and 1


@dataclass(frozen=True)
class Rounded:
    codes: Tensor  # two in a byte
    state: Any  # bitsandbytes' QuantState

    def tensors(self, name: str) -> dict[str, Tensor]:
        """As transformers saves them."""
        parts = self.state.as_dict(packed=True)
        return {name: self.codes} | {f"{name}.{key}": part.clone() for key, part in parts.items()}


class Inputs:
    """What a matrix is given. Matrices with the same inputs share this."""

    def __init__(self, x: Tensor) -> None:
        moments = x.T @ x
        self.energy = moments.diagonal().clone()
        if not self.energy.isfinite().all():
            raise ValueError("the model gives NaN or infinite values")
        damping = _DAMPING * float(self.energy.mean()) + 1e-20
        self.energy += damping
        self.order = self.energy.argsort(descending=True)
        # The moments as U @ U.T, with U upper triangular, from the reversed matrix.
        back = self.order.flip(0)
        moments = moments[back][:, back]
        moments.diagonal().add_(damping)
        lower = torch.linalg.cholesky(moments)
        del moments
        self.feedback = lower.flip(0, 1)
        self.feedback /= self.feedback.diagonal().clone()


def round_plainly(weight: Tensor) -> Tensor:
    """The values that --dtype int4 keeps."""
    if weight.shape[1] % BLOCK:
        return quantize.rounded_to_nf4(weight)
    how, levels = quantize.nf4(weight), _levels()
    ratios = weight.float().reshape(len(weight), -1, BLOCK) / how.ranges[..., None].clamp(min=1e-30)
    codes = torch.bucketize(ratios, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return levels[codes].mul_(how.scales[..., None]).view(weight.shape)


def round_with_care(
    weight: Tensor, inputs: Inputs | None, dtype: torch.dtype
) -> tuple[Rounded, Tensor]:
    """The matrix as it is saved, and its values. Without `inputs`, only the scales are chosen."""
    weight = weight.float()
    energy = inputs.energy if inputs else torch.ones(weight.shape[1])
    state = _state(weight, energy, dtype)
    # Blocks follow the flat order, so may cross rows.
    scales = _scales(state).repeat_interleave(BLOCK)[: weight.numel()].view_as(weight)
    codes = _with_feedback(weight, scales, inputs) if inputs else _nearest(weight / scales)
    pairs = torch.nn.functional.pad(codes.flatten().byte(), (0, weight.numel() % 2)).view(-1, 2)
    return Rounded(pairs[:, :1] << 4 | pairs[:, 1:], state), _levels()[codes.int()].mul_(scales)


def _state(weight: Tensor, energy: Tensor, dtype: torch.dtype) -> Any:
    functional = bitsandbytes_functions()
    best = torch.cat([_best_scales(slab, energy) for _, slab in slabs(weight)])
    codes, nested = functional.quantize_blockwise(best, blocksize=_NESTED)
    return functional.QuantState(
        *(codes, weight.shape, _levels(), BLOCK, "nf4", dtype),
        offset=torch.zeros(()),
        state2=nested,
    )


def _scales(state: Any) -> Tensor:
    scales: Tensor = bitsandbytes_functions().dequantize_blockwise(state.absmax, state.state2)
    return scales.masked_fill_(scales == 0, 1e-30)


def _best_scales(slab: Tensor, energy: Tensor) -> Tensor:
    def blocks(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.flatten(), (0, -slab.numel() % BLOCK)).view(-1, BLOCK)

    values, weights = blocks(slab), blocks(energy.expand_as(slab))
    ranges = values.abs().amax(1, keepdim=True).clamp(min=1e-30)
    values = values / ranges
    weighted, best, most = weights * values, torch.ones(len(values)), torch.zeros(len(values))
    for factor in _FACTORS:
        levels = _levels()[_nearest(values / factor)]
        # Given the codes, least squares has the best scale, and says how much it explains.
        along, size = (weighted * levels).sum(1), (weights * levels * levels).sum(1) + 1e-30
        scale = along / size
        best, most = torch.where(scale * along > most, scale, best), most.maximum(scale * along)
    return best * ranges[:, 0]


def _with_feedback(weight: Tensor, scales: Tensor, inputs: Inputs) -> Tensor:
    """Column k aims at its weight plus `feedback[j, k]` of what each earlier column j has lost."""
    levels, feedback = _levels(), inputs.feedback
    lost, scales = weight.T[inputs.order], scales.T[inputs.order]
    codes = torch.empty(lost.shape, dtype=torch.uint8)
    for first in range(0, len(lost), _COLUMNS):
        last = min(first + _COLUMNS, len(lost))
        aims = torch.addmm(lost[first:last], feedback[:first, first:last].T, lost[:first])
        within = feedback[first:last, first:last].T.contiguous()
        for at, k in enumerate(range(first, last)):
            aim = aims[at].addmv_(lost[first:k].T, within[at, :at])
            codes[k] = nearest = _nearest(aim.div_(scales[k]))
            lost[k].addcmul_(levels[nearest], scales[k], value=-1)
    return codes[inputs.order.argsort()].T.contiguous()


@cache
def _levels() -> Tensor:
    levels: Tensor = bitsandbytes_functions().get_4bit_type("nf4", "cpu")
    return levels


@cache
def _table() -> Tensor:
    points = (torch.arange(2 * _STEPS + 1) + 0.5) / _STEPS - 1
    return torch.bucketize(points, (_levels()[:-1] + _levels()[1:]) / 2, out_int32=True)


def _nearest(ratios: Tensor) -> Tensor:
    """It uses up `ratios`."""
    steps = ratios.clamp_(-1, 1).add_(1).mul_(_STEPS).int()
    return _table().index_select(0, steps.flatten()).view_as(steps)
