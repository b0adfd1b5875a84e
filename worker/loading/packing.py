"""These functions adapt the weight loader's interface for LoRA and for calibration."""

import torch
from torch import Tensor, nn

from worker.kernels.library import Kernels
from worker.loading.weight_loader import copy_out_of_mapped_files
from worker.quantization.factory import NativeMatrixFactory
from worker.quantization.linear.base import Matrix
from worker.quantization.policy import WeightFormat


def pack_matrix(
    name: str, weight: Tensor, transposed: bool, dtype: str, kernels: Kernels
) -> Matrix:
    weight_format = WeightFormat.FLOAT32 if dtype == "float" else WeightFormat(dtype)
    return NativeMatrixFactory(kernels).create(name, weight, weight_format, transposed=transposed)


def detach_the_rest(model: nn.Module, floats: torch.dtype | None) -> None:
    copy_out_of_mapped_files(model, widen_to_float32=floats == torch.float32)
