"""These functions compare tensors, fit one to others, and choose the candidate that fits best."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from worker.model.spec import UnsupportedError

T = TypeVar("T")

# These are relative errors. Rounding in float32 leaves about 1e-6.
TOLERANCE = 1e-4  # Two results within this error count as the same computation.
EXACT_TOLERANCE = 3e-6  # A candidate within this error ends a search at once.
_CANDIDATE_TOLERANCE = 1e-2  # A candidate within this error may still lack a soft cap or a clip.


def relative_error(expected: Tensor, actual: Tensor) -> float:
    """Return the L2 distance over the norm of `expected`, whatever the shapes.

    The error is infinite if the sizes differ, or if there is a NaN.
    """
    if expected.numel() != actual.numel():
        return math.inf
    expected = expected.flatten()
    distance = float(torch.dist(expected, actual.flatten()))
    error = distance / max(float(expected.norm()), 1e-30)
    if math.isnan(error):
        return math.inf
    return error


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return True if two tensors hold exactly the same values, whatever their shapes."""
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten())


@dataclass(frozen=True)
class LinearFit:
    """A linear fit has one coefficient for each term, and the relative error that remains."""

    coefficients: list[float]
    error: float


def fit_linear(target: Tensor, terms: list[Tensor]) -> LinearFit:
    """Fit `target` as a weighted sum of `terms`, by least squares."""
    basis = torch.stack([term.flatten() for term in terms], 1).double()
    coefficients = torch.linalg.pinv(basis.T @ basis) @ (basis.T @ target.flatten().double())
    return LinearFit(coefficients.tolist(), relative_error(target, basis @ coefficients))


def best_candidate(candidates: Iterable[T], error_of: Callable[[T], float], subject: str) -> T:
    """Return the first candidate that is exact, or else the one with the least error.

    A candidate need not be exact, because soft caps and clips are added during verification.
    If none comes near, the model is declined, and the reason names `subject`.
    """
    best = None
    least_error = _CANDIDATE_TOLERANCE
    for candidate in candidates:
        error = error_of(candidate)
        if error < least_error:
            best = candidate
            least_error = error
        if least_error < EXACT_TOLERANCE:
            break
    if best is None:
        raise UnsupportedError(f"no supported part computes {subject}")
    return best
