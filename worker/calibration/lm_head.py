"""This module quantizes the lm_head, and with it any embedding that is tied to it."""

import logging

from torch import nn

from worker.calibration.formats import QuantFormat
from worker.calibration.gptq import QuantizedMatrix, quantize_matrix
from worker.calibration.hessian import Hessian
from worker.calibration.lazy_model import LazyModel, Passages
from worker.errors import LoadError
from worker.loading.introspection import CausalModel, find_lm_head
from worker.quantization.linear.codes import is_finite
from worker.quantization.scales import BLOCK_SIZE

log = logging.getLogger(__name__)


def check_lm_head(skeleton: CausalModel) -> None:
    """Raise LoadError unless the model's lm_head can be stored in fewer than 8 bits."""
    lm_head = find_lm_head(skeleton)
    if type(lm_head) is not nn.Linear:
        raise LoadError("--head-bits needs an lm_head that is a plain linear layer.")
    if lm_head.in_features % BLOCK_SIZE:
        raise LoadError(f"--head-bits needs a hidden size that is a multiple of {BLOCK_SIZE}.")


def quantize_lm_head(
    model: LazyModel, passages: Passages, quant_format: QuantFormat
) -> QuantizedMatrix:
    """Quantize the lm_head by GPTQ. It is not refitted, because that would change an embedding."""
    assert model.lm_head is not None
    log.info("Rounding the lm_head")
    if not is_finite(model.lm_head.weight):
        raise LoadError("The checkpoint's lm_head holds NaN or infinite values.")
    hessian = Hessian(model.lm_head_inputs(passages))
    return quantize_matrix(model.lm_head.weight, quant_format, hessian, model.stored_dtype)
