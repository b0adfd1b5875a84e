"""The norm reader finds which norm a module computes, by calling it on inputs of many sizes."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import Norm, UnsupportedError
from worker.model.tracing.fitting import (
    EXACT_TOLERANCE,
    TOLERANCE,
    best_candidate,
    relative_error,
    same_values,
)
from worker.model.tracing.noise import noise
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.trace import NormCall

_GROUP_COUNT_NAMES = "groups"  # This regex matches config fields such as mamba_n_groups.
_NEUTRAL_GATE = 1.2784645427610738  # The SiLU of this number is 1.
_MAX_EPSILON = 0.1
_USUAL_EPSILONS = [10.0**-exponent for exponent in range(3, 13)]
_INPUT_MEAN = 0.5  # A mean other than 0 tells LayerNorm from RMSNorm.

# The input is multiplied by these. Epsilon has no effect on large inputs, and rules small ones.
_LARGE_MAGNITUDES = (1e3,)
_SMALL_MAGNITUDES = (1e-3, 1e-5)
_EXTREME_MAGNITUDES = (1e-5, 1e4)
_FINAL_CHECK_MAGNITUDES = (1e-3, 1, 1e4)


class NormReader:
    """One norm reader reads all of a model's norms, and first tries the last one that it found."""

    def __init__(self, config: ConfigValues) -> None:
        configured = [number for number in config.numbers() if number < _MAX_EPSILON]
        self._epsilons = configured + _USUAL_EPSILONS
        self._group_counts = [int(number) for number in config.numbers(_GROUP_COUNT_NAMES)]
        self._previous: Norm | None = None

    def read(self, call: NormCall) -> Norm:
        """Return the norm that the call's module computes, or decline the model."""
        probe = _NormProbe(call)
        previous = self._previous
        if previous is not None:
            norm = probe.candidate(
                subtract_mean=previous.subtract_mean,
                offset=previous.offset,
                epsilon=previous.epsilon,
            )
            if probe.error(norm, _EXTREME_MAGNITUDES) < EXACT_TOLERANCE:
                return norm
        self._previous = self._search(probe, call.name)
        return self._previous

    def read_optional(self, call: NormCall | None) -> Norm | None:
        """Read a norm that the model may lack."""
        if call is None:
            return None
        return self.read(call)

    def _search(self, probe: "_NormProbe", name: str) -> Norm:
        """Find the norm's formula on large inputs, and then its epsilon on small ones."""
        formulas = []
        for offset in (0, 1):  # Some norms multiply by `1 + weight`.
            for subtract_mean in (False, True):
                formulas.append(
                    probe.candidate(subtract_mean=subtract_mean, offset=offset, epsilon=0.0)
                )
        # Mamba's norm divides its input into groups by itself.
        for formula, num_groups in itertools.product(list(formulas), self._group_counts):
            if num_groups > 1 and formula.group_size % num_groups == 0:
                formulas.append(replace(formula, group_size=formula.group_size // num_groups))
        formula = best_candidate(formulas, lambda norm: probe.error(norm, _LARGE_MAGNITUDES), name)
        norms = [replace(formula, epsilon=epsilon) for epsilon in self._epsilons]
        found = best_candidate(norms, lambda norm: probe.error(norm, _SMALL_MAGNITUDES), name)
        if probe.error(found, _FINAL_CHECK_MAGNITUDES) > TOLERANCE:
            raise UnsupportedError(f"the norm {name} is not supported")
        return found


def norm_with_output(output: Tensor, calls: list[NormCall]) -> NormCall | None:
    for call in calls:
        if same_values(call.output, output):
            return call
    return None


def norm_with_input(norm_input: Tensor, calls: list[NormCall]) -> NormCall | None:
    for call in calls:
        if same_values(call.input, norm_input):
            return call
    return None


class _NormProbe:
    """The probe compares one norm module with candidates, on noise of its input's shape."""

    def __init__(self, call: NormCall) -> None:
        self._call = call
        self._group_size = call.input.shape[-1]
        weight = getattr(call.module, "weight", None)
        bias = getattr(call.module, "bias", None)
        self._weight = torch.ones(self._group_size) if weight is None else weight.flatten()
        self._bias = bias.flatten() if isinstance(bias, Tensor) else None
        self._input = noise(call.name, *call.input.shape) + _INPUT_MEAN
        self._outputs_by_magnitude: dict[float, Tensor] = {}

    def candidate(self, *, subtract_mean: bool, offset: float, epsilon: float) -> Norm:
        """Return a norm with the module's weights. `offset` is added to the weight."""
        return Norm(
            name=self._call.name,
            group_size=self._group_size,
            weight=self._weight + offset,
            bias=self._bias,
            epsilon=epsilon,
            subtract_mean=subtract_mean,
            offset=offset,
        )

    def error(self, norm: Norm, magnitudes: tuple[float, ...]) -> float:
        """Return the candidate's largest error, over inputs of the given magnitudes."""
        rows = self._input.reshape(-1, len(self._weight))
        errors = []
        for magnitude in magnitudes:
            expected = self._module_output(magnitude)
            errors.append(relative_error(expected, reference.norm(norm, rows * magnitude)))
        return max(errors)

    def _module_output(self, magnitude: float) -> Tensor:
        if magnitude not in self._outputs_by_magnitude:
            # Calling `forward` directly bypasses the module's hooks, one of which records calls.
            arguments = [self._input * magnitude]
            if self._call.is_gated:
                arguments.append(torch.full_like(self._input, _NEUTRAL_GATE))
            output = self._call.module.forward(*arguments)
            self._outputs_by_magnitude[magnitude] = output
        return self._outputs_by_magnitude[magnitude]
