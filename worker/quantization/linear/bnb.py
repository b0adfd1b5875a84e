"""These matrices are held and multiplied by bitsandbytes, on any device that it supports."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from worker.quantization.linear.base import DeviceMatrix
from worker.quantization.linear.device_weight import (
    CodeFormat,
    CodeKind,
    DeviceWeight,
    WeightTensors,
)
from worker.quantization.linear.tensor import packed_tensors
from worker.quantization.scales import (
    INT8_MAX,
    QuantState,
    bitsandbytes_functions,
    dequantize_4bit,
    quantize_nf4,
)

# On CUDA an int8 matmul passes through float16, which ends at 65,504. The scales are therefore
# divided by this factor, and the result is multiplied by it afterwards.
_FLOAT16_HEADROOM = 64
_NUM_OUTLIERS = 32


class Nf4Matrix(DeviceMatrix):
    """This matrix holds 4-bit codes in bitsandbytes' layout."""

    def __init__(self, codes: Tensor, state: QuantState, compute_dtype: torch.dtype) -> None:
        bitsandbytes_functions()  # This makes the import below safe.
        from bitsandbytes import matmul_4bit

        self._matmul_4bit = matmul_4bit
        self._compute_dtype = compute_dtype
        self._hold(codes, state)

    @classmethod
    def from_floats(cls, weight: Tensor, compute_dtype: torch.dtype) -> "Nf4Matrix":
        """Quantize a float weight on the device where it lies."""
        codes, state = quantize_nf4(weight)
        return cls(codes, state, compute_dtype)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply_plainly(self, x: Tensor) -> Tensor:
        x = x.to(self._compute_dtype)
        if self.shape[1] % self._state.blocksize:
            # The matmul of bitsandbytes needs each row to consist of whole blocks.
            return x @ dequantize_4bit(self._codes, self._state).to(self._compute_dtype).T
        y: Tensor = self._matmul_4bit(x, self._codes, self._state)
        return y

    def device_weight(self) -> DeviceWeight | None:
        state = self._state
        num_outputs, num_inputs = self.shape
        if num_inputs % state.blocksize:
            return None
        tensors = WeightTensors(self._codes, scales=state.absmax)
        if state.state2 is not None:  # With double quantization, the scales are codes themselves.
            tensors = tensors._replace(
                scales=state.state2.absmax,
                sub_scales=state.absmax,
                sub_scale_values=state.state2.code,
                scale_offset=state.offset,
            )
        code_format = CodeFormat(
            CodeKind.CODEBOOK,
            num_inputs,
            row_stride=num_inputs // 2,
            codes_per_byte=2,
            high_nibble_first=True,
            codebook=tuple(state.code.tolist()),
            group_size=state.blocksize,
            groups_per_block=state.state2.blocksize if state.state2 else 1,
        )
        return DeviceWeight(code_format, num_outputs, tensors)

    def rows(self, ids: Tensor) -> Tensor:
        state = self._state
        num_rows, num_columns = self.shape
        if len(ids) >= num_rows or num_columns % state.blocksize:
            return dequantize_4bit(self._codes, state)[ids]

        # An embedding's lookup must not dequantize its whole table.
        blocks_per_row = num_columns // state.blocksize
        blocks = ids[:, None] * blocks_per_row + torch.arange(blocks_per_row, device=ids.device)
        scales = state.absmax[blocks]
        if state.state2 is not None and state.offset is not None:
            scales_of_scales = state.state2.absmax[blocks // state.state2.blocksize]
            scales = state.state2.code[scales.int()] * scales_of_scales + state.offset
        pairs = self._codes.view(num_rows, -1)[ids]
        codes = torch.stack([pairs >> 4, pairs & 0xF], -1).view(*blocks.shape, state.blocksize)
        return (state.code[codes.int()] * scales[..., None]).flatten(1).to(state.dtype)

    def assign(self, weight: Tensor) -> None:
        codes, state = quantize_nf4(weight)
        self._hold(codes, state)

    def _hold(self, codes: Tensor, state: QuantState) -> None:
        self.fast_matmul = None  # Any earlier one reads the codes that these replace.
        self._codes = codes
        self._state = state
        self.shape = (state.shape[0], state.shape[1])
        self.nbytes: int = codes.nbytes + state.absmax.nbytes


class Int8Matrix(DeviceMatrix):
    """This matrix multiplies as LLM.int8() does, but with a fixed number of outliers.

    Outliers are the input features that stay in floats. bitsandbytes takes all that exceed a
    threshold, so the host must wait to learn how many there are. This class takes the largest few.
    """

    def __init__(self, codes: Tensor, row_absmax: Tensor) -> None:
        self._functional = bitsandbytes_functions()
        self._hold(codes, row_absmax)

    @classmethod
    def from_floats(cls, weight: Tensor) -> "Int8Matrix":
        """Quantize a float weight on the device where it lies."""
        codes, row_absmax = _quantize_int8(weight)
        return cls(codes, row_absmax)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply_plainly(self, x: Tensor) -> Tensor:
        inputs = x.reshape(-1, self.shape[1])
        if len(inputs) == 0:
            return x.new_empty(*x.shape[:-1], self.shape[0])
        magnitudes = inputs.abs().nan_to_num_(0, 0).amax(0)
        outliers = magnitudes.topk(min(self.num_outliers, len(magnitudes)), sorted=False).indices

        without_outliers = inputs.index_fill(1, outliers, 0).half().contiguous()
        input_codes, input_absmax, _ = self._functional.int8_vectorwise_quant(without_outliers)
        y: Tensor = torch.ops.bitsandbytes.int8_scaled_mm.default(
            input_codes, self._codes, input_absmax, self._reduced_absmax, dtype=x.dtype
        )

        outlier_weights = (self._codes[:, outliers] * self._scales).to(x.dtype)
        y.addmm_(inputs[:, outliers], outlier_weights.T, beta=_FLOAT16_HEADROOM)
        return y.view(*x.shape[:-1], self.shape[0])

    def device_weight(self) -> DeviceWeight:
        num_outputs, num_inputs = self.shape
        code_format = CodeFormat(CodeKind.INT8, num_inputs, num_inputs, group_size=num_inputs)
        return DeviceWeight(code_format, num_outputs, WeightTensors(self._codes, self._scales))

    def rows(self, ids: Tensor) -> Tensor:
        return self._codes[ids] * self._scales[ids]

    def assign(self, weight: Tensor) -> None:
        codes, row_absmax = _quantize_int8(weight)
        self._hold(codes, row_absmax)

    def _hold(self, codes: Tensor, row_absmax: Tensor) -> None:
        self.fast_matmul = None  # Any earlier one reads the codes that these replace.
        self._codes = codes
        self._reduced_absmax = row_absmax.float() / _FLOAT16_HEADROOM
        self._scales = row_absmax.float()[:, None] / INT8_MAX
        self.num_outliers = _NUM_OUTLIERS
        self.shape = (codes.shape[0], codes.shape[1])
        self.nbytes: int = codes.nbytes


def _quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight's int8 codes, and the largest magnitude of each row."""
    functional = bitsandbytes_functions()
    codes, row_absmax, _ = functional.int8_vectorwise_quant(weight.half().contiguous())
    return codes, row_absmax


@contextlib.contextmanager
def int8_outliers_disabled(model: nn.Module) -> Iterator[None]:
    """Switch int8 outliers off, so that no row of a batch can change the result of another.

    Outliers are chosen over all the rows of a batch at once.
    """
    usual_counts: dict[Int8Matrix, int] = {}
    for weight in packed_tensors(model):
        if isinstance(weight.matrix, Int8Matrix):
            usual_counts[weight.matrix] = weight.matrix.num_outliers
    for matrix in usual_counts:
        matrix.num_outliers = 0
    try:
        yield
    finally:
        for matrix, count in usual_counts.items():
            matrix.num_outliers = count
