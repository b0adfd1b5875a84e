"""A matrix factory turns a weight and its format into the `Matrix` that a backend multiplies by."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from worker.errors import LoadError
from worker.kernels.library import Kernels
from worker.quantization import scales
from worker.quantization.linear.base import Matrix
from worker.quantization.linear.bnb import Int8Matrix, Nf4Matrix
from worker.quantization.linear.codes import Codes
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.linear.native_codes import native_format
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.linear.torch_int8 import TorchInt8Matrix
from worker.quantization.policy import WeightFormat
from worker.quantization.saved import SavedTensor, saved_matrix

_CPU = torch.device("cpu")


class MatrixFactory(ABC):
    """Each matmul backend has a subclass, which chooses among that backend's matrix classes."""

    def create(
        self,
        name: str,
        weight: Tensor,
        weight_format: WeightFormat,
        *,
        transposed: bool,
        device: torch.device = _CPU,
        is_lm_head: bool = False,
    ) -> Matrix:
        """Return a matrix that holds `weight`, which is [inputs, outputs] if it is `transposed`.

        A weight that was saved quantized keeps its own codes, and `weight_format` does not apply.
        `name` is for error messages.
        """
        saved = saved_matrix(weight)
        if saved is not None and isinstance(weight, SavedTensor):
            if weight.transposed == transposed:
                return self._from_codes(name, saved.codes(), device)
            weight = weight.unpack()  # Its groups run along the outputs, which no kernel reads.
        values = weight.detach().to(device)
        if transposed:
            values = values.T
        if is_lm_head:
            return self._lm_head_from_floats(name, values, weight_format)
        return self._from_floats(name, values, weight_format)

    def packs(self, weight_format: WeightFormat) -> bool:
        """True if a weight of this format becomes a `Matrix`, and does not stay a plain tensor."""
        return weight_format.is_quantized

    def _lm_head_from_floats(
        self, name: str, weight: Tensor, weight_format: WeightFormat
    ) -> Matrix:
        return self._from_floats(name, weight, weight_format)

    @abstractmethod
    def _from_floats(self, name: str, weight: Tensor, weight_format: WeightFormat) -> Matrix:
        """Convert a float weight of shape [outputs, inputs], on the device where it lies."""

    @abstractmethod
    def _from_codes(self, name: str, codes: Codes, device: torch.device) -> Matrix:
        """Copy the codes of a matrix that was saved quantized to `device`."""


class NativeMatrixFactory(MatrixFactory):
    """This factory packs matrices of every format for the C kernels."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def packs(self, weight_format: WeightFormat) -> bool:
        return True

    def _lm_head_from_floats(
        self, name: str, weight: Tensor, weight_format: WeightFormat
    ) -> Matrix:
        in_planes = weight_format is WeightFormat.INT8
        return self._from_floats(name, weight, weight_format, in_planes=in_planes)

    def _from_floats(
        self, name: str, weight: Tensor, weight_format: WeightFormat, *, in_planes: bool = False
    ) -> Matrix:
        if not weight_format.is_quantized:
            return NativeMatrix(self._kernels, weight)
        if weight_format is WeightFormat.INT8:
            quantization = scales.int8_scales(weight)
        elif weight.shape[1] % scales.BLOCK_SIZE == 0:
            quantization = scales.nf4_scales(weight)
        else:
            # NF4's blocks would cross rows, so the values that NF4 gives are kept in int8.
            weight = scales.rounded_to_nf4(weight)
            quantization = scales.int8_scales(weight)
        if not quantization.ranges.isfinite().all():
            raise LoadError(f"The checkpoint's {name}.weight holds NaN or infinite values.")
        return NativeMatrix(self._kernels, weight, quantization, in_planes=in_planes)

    def _from_codes(self, name: str, codes: Codes, device: torch.device) -> Matrix:
        if native_format(codes) is None:
            return self._from_floats(name, codes.all_values(), WeightFormat.INT8)
        return NativeMatrix(self._kernels, codes)


class TorchCpuMatrixFactory(MatrixFactory):
    """This factory serves a CPU without the C kernels. It holds every quantized format in int8."""

    def _from_floats(self, name: str, weight: Tensor, weight_format: WeightFormat) -> Matrix:
        if weight_format is WeightFormat.INT4:
            weight = scales.rounded_to_nf4(weight)
        return TorchInt8Matrix(weight)

    def _from_codes(self, name: str, codes: Codes, device: torch.device) -> Matrix:
        return TorchInt8Matrix(codes.all_values())


class BitsandbytesMatrixFactory(MatrixFactory):
    """This factory serves any device. Torch unpacks the codes that bitsandbytes cannot read."""

    def __init__(self, *, float_dtype: torch.dtype, nf4_compute_dtype: torch.dtype) -> None:
        self._float_dtype = float_dtype
        self._nf4_compute_dtype = nf4_compute_dtype

    def _from_floats(self, name: str, weight: Tensor, weight_format: WeightFormat) -> Matrix:
        if weight_format is WeightFormat.INT4:
            return Nf4Matrix.from_floats(weight, self._nf4_compute_dtype)
        return Int8Matrix.from_floats(weight)

    def _from_codes(self, name: str, codes: Codes, device: torch.device) -> Matrix:
        if codes.nf4_state is not None:
            data = codes.data.to(device, copy=True)
            codes.nf4_state.to(device)
            return Nf4Matrix(data[:, None], codes.nf4_state, self._nf4_compute_dtype)
        if codes.int8_absmax is not None:
            data = codes.data.to(device, copy=True)
            return Int8Matrix(data.view(torch.int8).view(codes.shape), codes.int8_absmax.to(device))
        return CodedMatrix(codes, device, self._float_dtype)
