"""This module measures how far a quantized checkpoint's predictions are from the original's."""

import statistics
from functools import partial

from torch import Tensor

from worker.calibration.formats import round_to_nearest
from worker.calibration.lazy_model import LazyModel, Passages
from worker.loading.weights import Weights
from worker.quantization.saved import SavedMatrix, saved_matrix
from worker.runners.checks import mean_kl


def measure_kl(model: LazyModel, written: Weights, held_out: Passages) -> tuple[float, float]:
    """Return the KL from the original model of the written weights, and that of plain NF4."""
    original_logits = model.logits(held_out)

    def kl_from_original() -> float:
        return statistics.fmean(map(mean_kl, original_logits, model.logits(held_out)))

    def by_plain_nf4(name: str, x: Tensor) -> Tensor:
        return x @ round_to_nearest(model.quantizable[name].weight).T

    with model.substituting(_quantized_matrices(model, written)):
        kl = kl_from_original()
    with model.overriding({name: partial(by_plain_nf4, name) for name in model.quantizable}):
        plain_kl = kl_from_original()
    return kl, plain_kl


def _quantized_matrices(model: LazyModel, written: Weights) -> dict[str, SavedMatrix]:
    """Return the matrices that were written quantized. A tied one has each of its names."""
    saved_by_address = {}
    for name, matrix in model.matrices.items():
        stack_name, _, index = name.rpartition(".")
        stack = written.get(stack_name)
        weight = stack[int(index)] if stack is not None else written.get(f"{name}.weight")
        if weight is not None and (saved := saved_matrix(weight)):
            saved_by_address[matrix.weight.data_ptr()] = saved

    saved_by_name = {}
    for name, matrix in model.matrices.items():
        if saved := saved_by_address.get(matrix.weight.data_ptr()):
            saved_by_name[name] = saved
    return saved_by_name
