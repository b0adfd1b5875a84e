"""This module gives the C kernels' structures the addresses of a decoder's weights."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from worker.kernels import structures
from worker.kernels.library import Kernels
from worker.lora.layers import LoRALayer, LoRAManager
from worker.lora.weights import LoRAWeights
from worker.model.spec import Norm, Projection, UnsupportedError, Vector
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.native import FLOAT_DTYPES, NativeMatrix, low_rank_tiles
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.scales import int8_scales


class NativeWeights:
    """This class converts weights for the C kernels, and keeps alive all that they point into."""

    def __init__(
        self, kernels: Kernels, adapters: LoRAManager | None, float_format: NativeFormat
    ) -> None:
        """LoRA weights are stored in `float_format`."""
        self._kernels = kernels
        self._adapters = adapters
        self._float_format = float_format
        self._keep_alive: list[object] = []

    def packed(self, projection: Projection) -> NativeMatrix:
        """Return a projection's weight in the kernels' format.

        Most weights were packed as they were loaded. Small ones, such as routers and position
        embeddings, were not, and are packed here.
        """
        weight = projection.weight
        if isinstance(weight, PackedTensor) and isinstance(weight.matrix, NativeMatrix):
            matrix = weight.matrix
        else:
            matrix = NativeMatrix(self._kernels, weight.detach())
        # The kernels trust these sizes.
        if matrix.shape != (projection.out_features, projection.in_features):
            raise UnsupportedError(
                f"{projection.name} does not have the shape that the code gives it"
            )
        self._keep_alive.append(matrix)
        return matrix

    def repacked(self, weights: Tensor, like: Projection) -> int:
        """Return the address of an array of matrices, for a stack that was cut from a projection.

        They are int8 if that projection is quantized, and otherwise have its float type.
        """
        dtype = FLOAT_DTYPES.get(self.packed(like).format)
        matrices = []
        for weight in weights:
            if dtype is None:
                values = weight.float().contiguous()
                matrices.append(NativeMatrix(self._kernels, values, int8_scales(values)))
            else:
                matrices.append(NativeMatrix(self._kernels, weight.to(dtype).contiguous()))
        self._keep_alive.append(matrices)
        return self.array([matrix.struct for matrix in matrices])

    def array(self, items: Sequence[ctypes.Structure]) -> int:
        """Return the address of a C array of these structures."""
        array = (type(items[0]) * len(items))(*items)
        self._keep_alive.append(array)
        return ctypes.addressof(array)

    def norm(self, norm: Norm | None) -> structures.Norm:
        if norm is None:
            return structures.Norm()
        return structures.Norm(
            weight=self.floats(norm.weight),
            bias=self.floats(norm.bias),
            size=len(norm.weight),
            group_size=norm.group_size,
            subtract_mean=norm.subtract_mean,
            epsilon=norm.epsilon,
        )

    def side_by_side(self, projections: tuple[Projection, ...]) -> tuple[structures.Matrix, ...]:
        """Return the matrices of projections that read the same input, such as q, k and v.

        They may differ in format. Neighbors that agree share one prepared input, but the kernels
        compare column orders (GPTQ's act-order) only by address, so equal orders get the same one.
        """
        matrices = tuple(map(self.matrix, projections))
        order_addresses: dict[bytes, int] = {}
        for matrix in matrices:
            if matrix.order is not None:
                order = ctypes.string_at(matrix.order, matrix.cols * ctypes.sizeof(ctypes.c_int32))
                matrix.order = order_addresses.setdefault(order, matrix.order)
        return matrices

    def matrix(self, projection: Projection) -> structures.Matrix:
        """Return a projection's matrix, with its bias and the LoRA weights of every adapter."""
        struct = structures.Matrix.from_buffer_copy(self.packed(projection).struct)
        struct.bias = self.floats(projection.bias)
        adapters = self._adapters
        if adapters and isinstance(projection.forward, LoRALayer):
            loras = (structures.LoRA * (adapters.last_id + 1))()  # Index 0 means no adapter.
            for index, weights in projection.forward.weights_by_adapter.items():
                loras[index] = self._build_lora(weights, adapters.names[index], projection.name)
            self._keep_alive.append(loras)
            struct.loras = ctypes.addressof(loras)
        return struct

    def _build_lora(
        self, weights: LoRAWeights, adapter_name: str, projection_name: str
    ) -> structures.LoRA:
        """Pack one adapter's weights for one projection. The kernels run only plain LoRA."""
        lora_a = weights.lora_a
        lora_b = weights.lora_b
        extras = (weights.output_scale, weights.output_bias, *weights.saved_tensors.values())
        has_extras = any(extra is not None for extra in extras)
        if lora_a is None or lora_b is None or len(lora_a) > structures.MAX_LORA_RANK or has_extras:
            raise UnsupportedError(
                f"the adapter {adapter_name} is not plain LoRA of a rank up to "
                f"{structures.MAX_LORA_RANK} in {projection_name}"
            )
        # A and B are scaled to the same magnitude, so that neither comes near float16's limits.
        magnitude_ratio = lora_b.abs().max() / lora_a.abs().max()
        balance = float(magnitude_ratio.sqrt().nan_to_num(nan=1, posinf=1)) or 1
        return structures.LoRA(
            a=self._pack_lora_matrix(lora_a * balance),
            b=self._pack_lora_matrix(lora_b / balance),
            format=self._float_format,
            rank=len(lora_a),
        )

    def _pack_lora_matrix(self, weight: Tensor) -> int:
        """Pack a LoRA matrix into tiles, and return their address."""
        if self._float_format == NativeFormat.F16:
            weight = weight.half()
        tiles = low_rank_tiles(self._kernels, weight)
        self._keep_alive.append(tiles)
        return tiles.data_ptr()

    def floats(self, values: Tensor | Vector | None) -> int | None:
        """Return the address of some values in float32, or None (NULL) for no values."""
        if isinstance(values, Vector):
            values = values.values
        return self._address(values, torch.float32)

    def ints(self, values: Tensor | None) -> int | None:
        """Return the address of some values in int32, or None (NULL) for no values."""
        return self._address(values, torch.int32)

    def _address(self, values: Tensor | None, dtype: torch.dtype) -> int | None:
        if values is None:
            return None
        converted = values.detach().to(dtype).contiguous()
        self._keep_alive.append(converted)
        return converted.data_ptr()
