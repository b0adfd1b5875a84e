"""Which norm a module computes."""

from dataclasses import replace

import torch

from worker.runners.fused import layers
from worker.runners.fused.decoder import Norm, UnsupportedError
from worker.runners.fused.structure.fitting import CLOSE, best, error
from worker.runners.fused.structure.settings import Settings
from worker.runners.fused.structure.twin import Normed, noise


def read_norm(event: Normed, settings: Settings) -> Norm:
    module, span = event.module, event.x.shape[-1]
    weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
    weight = torch.ones(span) if weight is None else weight.flatten()
    bias = bias.flatten() if isinstance(bias, torch.Tensor) else None
    x = noise(event.name, *event.x.shape) + 0.5

    def miss(norm: Norm, size: float) -> float:
        ours = layers.norm(norm, (x * size).reshape(-1, len(weight)))
        return error(module.forward(x * size), ours)

    kinds = [
        Norm(event.name, span, weight + offset, bias, 0.0, centred, offset)
        for offset in (0.0, 1.0)
        for centred in (False, True)
    ]
    plain = best(kinds, lambda norm: miss(norm, 1e3), event.name)
    epsilons = [n for n in settings.numbers() if n < 0.1] + [10.0**-n for n in range(3, 13)]
    kinds = [replace(plain, epsilon=epsilon) for epsilon in epsilons]
    norm = best(kinds, lambda norm: max(miss(norm, 1e-3), miss(norm, 1e-5)), event.name)
    if max(miss(norm, size) for size in (1e-3, 1, 1e4)) > CLOSE:
        raise UnsupportedError(f"it has no part that computes {event.name}")
    return norm
