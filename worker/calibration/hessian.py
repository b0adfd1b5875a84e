"""A Hessian says how an error in a matrix's weights shows in its outputs, on calibration text."""

import torch
from torch import Tensor

# This share of the mean diagonal is added to the diagonal, so that inputs which the calibration
# text missed still count.
_DAMPING = 0.01
_MIN_DAMPING = 1e-20
# Few tokens show correlations that other text does not have. So each entry of the diagonal grows by
# this multiple of itself, times the number of inputs over the number of tokens.
_GPTQ_SHRINKAGE = 3
_REGRESSION_SHRINKAGE = 10


def damping(diagonal: Tensor) -> float:
    """Return what is added to each entry of a Hessian's diagonal."""
    return _DAMPING * float(diagonal.mean()) + _MIN_DAMPING


def upper_cholesky(matrix: Tensor, order: Tensor) -> Tensor:
    """Return the upper triangular U for which `U @ U.T` is the matrix, with both axes in `order`.

    That is the Cholesky factor of the matrix in reverse. With it, GPTQ needs no inverse.
    """
    reverse = order.flip(0)
    lower: Tensor = torch.linalg.cholesky(matrix[reverse[:, None], reverse])
    return lower.flip(0, 1)


class Hessian:
    """This is the regularized `X.T @ X` of a matrix's calibration inputs, factored for GPTQ."""

    def __init__(
        self, inputs: Tensor, token_weights: Tensor | None = None, *, can_regress: bool = False
    ) -> None:
        """`inputs` is [tokens, in_features]. A token counts in proportion to its weight."""
        self._weighted_inputs = inputs if token_weights is None else inputs * token_weights[:, None]
        hessian = self._weighted_inputs.T @ inputs
        diagonal = hessian.diagonal().clone()
        if not diagonal.isfinite().all():
            raise ValueError("the model gives NaN or infinite values")
        damped = diagonal + damping(diagonal)
        shrinkage = diagonal * inputs.shape[1] / max(1, len(inputs))

        self._regression_factor = None
        if can_regress:
            hessian.diagonal().copy_(damped + _REGRESSION_SHRINKAGE * shrinkage)
            self._regression_factor = torch.linalg.cholesky(hessian)

        hessian.diagonal().copy_(damped + _GPTQ_SHRINKAGE * shrinkage)
        self.column_order = diagonal.argsort(descending=True)
        # Entry [j, k] is the share of column j's error that column k makes up, in `column_order`.
        self.error_feedback = upper_cholesky(hessian, self.column_order)
        pivots = self.error_feedback.diagonal().clone()
        self.error_feedback /= pivots
        # This is what a squared error in each column costs, once later columns have made up for it.
        self.column_importance = pivots.square()[self.column_order.argsort()]

    def regress(self, outputs: Tensor) -> Tensor:
        """Return the weight that best gives these outputs from the inputs, by ridge regression."""
        assert self._regression_factor is not None
        return torch.cholesky_solve(self._weighted_inputs.T @ outputs, self._regression_factor).T
