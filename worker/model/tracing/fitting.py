"""Comparing tensors, and explaining one by others."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from worker.model.spec import UnsupportedError

T = TypeVar("T")

CLOSE = 1e-4  # relative; float32 leaves about 1e-6
EXACT = 3e-6
_NEAR = 1e-2


def error(expected: Tensor, actual: Tensor) -> float:
    if expected.numel() != actual.numel():
        return torch.inf
    wanted = expected.flatten()
    distance = float(torch.dist(wanted, actual.flatten())) / max(float(wanted.norm()), 1e-30)
    return math.inf if math.isnan(distance) else distance


def same(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and torch.equal(a.flatten(), b.flatten())


def coefficients(target: Tensor, terms: list[Tensor]) -> tuple[list[float], float]:
    """The least-squares weights of the terms, and the error that is left."""
    basis = torch.stack([term.flatten() for term in terms], 1).double()
    weights = torch.linalg.pinv(basis.T @ basis) @ (basis.T @ target.flatten().double())
    return weights.tolist(), error(target, basis @ weights)


def best(candidates: Iterable[T], miss: Callable[[T], float], what: str) -> T:
    """The first that is exact, or else the nearest: caps and clips are added to it later."""
    chosen, least = None, _NEAR
    for candidate in candidates:
        if (distance := miss(candidate)) < least:
            chosen, least = candidate, distance
        if least < EXACT:
            break
    if chosen is None:
        raise UnsupportedError(f"it has no part that computes {what}")
    return chosen
