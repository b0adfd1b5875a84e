"""Sending values to a device in one copy, for which the host does not wait."""

from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Array = npt.NDArray[Any]
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is less aligned


def packed_bytes(arrays: list[Array]) -> int:
    return _starts(arrays)[-1]


def upload(arrays: list[Array], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """The arrays lie one after another: in `into`, a tensor of bytes, if that is given."""
    starts, pinned = _starts(arrays), device.type == "cuda"
    # torch keeps pinned memory from being used again until the copy from it has ended.
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pinned)
    host = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        host[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    if into is None:
        there = staged.to(device, non_blocking=pinned)
    else:
        there = into[: len(staged)].copy_(staged, non_blocking=pinned)
    return [
        there[start : start + a.nbytes].view(getattr(torch, a.dtype.name)).view(a.shape)
        for a, start in zip(arrays, starts, strict=False)
    ]


def upload_ints(values: npt.ArrayLike, device: torch.device) -> Tensor:
    array = np.array(values, np.int64)
    return torch.from_numpy(array) if device.type == "cpu" else upload([array], device)[0]


def _starts(arrays: list[Array]) -> list[int]:
    return list(accumulate((a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays), initial=0))
