"""Which norm a module computes."""

from dataclasses import replace
from functools import cache

import torch

from worker.model import reference
from worker.model.spec import Norm, UnsupportedError
from worker.model.tracing.config_values import ConfigValues
from worker.model.tracing.fitting import CLOSE, EXACT, best, error
from worker.model.tracing.noise import noise
from worker.model.tracing.trace import Normed


class NormReader:
    def __init__(self, settings: ConfigValues) -> None:
        named = [number for number in settings.numbers() if number < 0.1]
        self._epsilons = named + [10.0**-n for n in range(3, 13)]
        self._last: Norm | None = None

    def read(self, event: Normed) -> Norm:
        module, span = event.module, event.x.shape[-1]
        weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
        weight = torch.ones(span) if weight is None else weight.flatten()
        bias = bias.flatten() if isinstance(bias, torch.Tensor) else None
        x = noise(event.name, *event.x.shape) + 0.5

        @cache
        def theirs(size: float) -> torch.Tensor:
            output: torch.Tensor = module.forward(x * size)
            return output

        def miss(norm: Norm, *sizes: float) -> float:
            rows = x.reshape(-1, len(weight))
            return max(error(theirs(size), reference.norm(norm, rows * size)) for size in sizes)

        def candidate(centred: bool, offset: float, epsilon: float) -> Norm:
            return Norm(event.name, span, weight + offset, bias, epsilon, centred, offset)

        if last := self._last:  # most norms are like the one before
            norm = candidate(last.subtract_mean, last.offset, last.epsilon)
            if miss(norm, 1e-5, 1e4) < EXACT:
                return norm
        kinds = [candidate(centred, offset, 0.0) for offset in (0, 1) for centred in (False, True)]
        plain = best(kinds, lambda norm: miss(norm, 1e3), event.name)
        kinds = [replace(plain, epsilon=epsilon) for epsilon in self._epsilons]
        norm = best(kinds, lambda norm: miss(norm, 1e-3, 1e-5), event.name)
        if miss(norm, 1e-3, 1, 1e4) > CLOSE:
            raise UnsupportedError(f"it has no part that computes {event.name}")
        self._last = norm
        return norm
