"""This module sends arrays to a device in one copy, for which the host does not wait."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Array = npt.NDArray[Any]
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is less aligned than this.


def packed_bytes(arrays: list[Array]) -> int:
    """Return the size of the buffer that `upload` needs for these arrays."""
    return _offsets(arrays)[-1]


def upload(arrays: list[Array], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Copy arrays to a device, and return them as views of one buffer of bytes.

    That buffer is `into` if it is given, and a new one otherwise.
    """
    *starts, total_bytes = _offsets(arrays)
    pinned = device.type == "cuda"
    # torch keeps pinned memory from being used again until the copy from it has ended.
    staging = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=pinned)
    staging_bytes = staging.numpy()
    for array, start in zip(arrays, starts, strict=True):
        staging_bytes[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)

    if into is None:
        on_device = staging.to(device, non_blocking=pinned)
    else:
        on_device = into[:total_bytes].copy_(staging, non_blocking=pinned)

    tensors = []
    for array, start in zip(arrays, starts, strict=True):
        dtype = getattr(torch, array.dtype.name)
        tensors.append(on_device[start : start + array.nbytes].view(dtype).view(array.shape))
    return tensors


def upload_ints(values: npt.ArrayLike, device: torch.device) -> Tensor:
    """Return integers as an int64 tensor on a device."""
    array = np.array(values, np.int64)
    if device.type == "cpu":
        return torch.from_numpy(array)
    return upload([array], device)[0]


def _offsets(arrays: list[Array]) -> list[int]:
    """Return where each array starts in the buffer, followed by where the buffer ends."""
    offsets = [0]
    for array in arrays:
        padding = -array.nbytes % _ALIGNMENT
        offsets.append(offsets[-1] + array.nbytes + padding)
    return offsets
