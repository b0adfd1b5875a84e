"""This module compares a kernel's result with that of plain torch."""

import torch
from torch import Tensor

# The tolerances are relative to the norm of a row.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2, torch.int8: 3e-2}
# bitsandbytes may round a matmul's inputs to bfloat16 or to int8, whatever their own type is.
QUANTIZED_TOLERANCE = 3e-2


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    errors = (actual.float() - expected.float()).norm(dim=-1)
    worst = float((errors / expected.float().norm(dim=-1).clamp(min=1e-3)).max())
    if not worst <= tolerance:
        raise ValueError(f"a row has a relative L2 error of {worst:.1e}")
