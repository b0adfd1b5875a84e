"""This module multiplies by saved codes in plain torch, on any device."""

import torch
from torch import Tensor

from worker.quantization.linear.base import SAVED_CODES_ARE_READ_ONLY, DeviceMatrix
from worker.quantization.linear.codes import INT8_LEVELS, SCALE_FIELDS, Codes, select_rows
from worker.quantization.linear.device_weight import (
    CodeFormat,
    CodeKind,
    DeviceWeight,
    WeightTensors,
)
from worker.quantization.linear.formats import NativeFormat

_MAX_DEQUANTIZED_VALUES = 2**26  # A larger matrix, such as an lm_head, is multiplied in slabs.


class CodedMatrix(DeviceMatrix):
    """This matrix holds codes on any device. Its plain matmul dequantizes them all each time.

    A code of more than 4 bits takes a whole byte.
    """

    def __init__(self, codes: Codes, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = codes.shape
        self._dtype = dtype
        self._group_size = min(codes.group_size, codes.shape[1])
        self._two_codes_per_byte = codes.bits + codes.high_bits <= 4 and self._group_size % 2 == 0
        slabs = [self._repack(codes.integers(row_ids)).to(device) for row_ids in codes.row_slabs()]
        self._codes = torch.cat(slabs)
        self._zero_point = 0
        self._scales: dict[str, Tensor] = {}
        for name in SCALE_FIELDS:
            tensor = getattr(codes, name)
            if tensor is None:
                continue
            if name == "zeros":
                if tensor.min() == tensor.max():  # Symmetric formats have one zero point for all.
                    self._zero_point = int(tensor[0, 0])
                    continue
                tensor = tensor.to(torch.uint8)
            self._scales[name] = tensor.to(device, copy=True).contiguous()
        self._levels = None if codes.levels is None else codes.levels.to(device, dtype)
        self._input_order = None if codes.input_order is None else codes.input_order.to(device)
        self.nbytes: int = self._codes.nbytes + sum(t.nbytes for t in self._scales.values())
        self._format = self._code_format(codes)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply_plainly(self, x: Tensor) -> Tensor:
        if self._input_order is not None:
            x = x[..., self._input_order]
        x = x.to(self._dtype)
        rows, columns = self.shape
        slab_rows = max(1, _MAX_DEQUANTIZED_VALUES // columns)
        products = []
        for first_row in range(0, rows, slab_rows):
            products.append(x @ self._dequantize(slice(first_row, first_row + slab_rows)).T)
        return products[0] if len(products) == 1 else torch.cat(products, -1)

    def device_weight(self) -> DeviceWeight | None:
        if self._format is None:
            return None
        is_signed = self._format.kind in (CodeKind.INT8, CodeKind.FP8)
        codes = self._codes.view(torch.int8) if is_signed else self._codes
        tensors = WeightTensors(codes, input_order=self._input_order, **self._scales)
        if tensors.sub_scales is not None and tensors.sub_scales.is_floating_point():
            # Triton reads no E8M0, and E4M3 only on some GPUs.
            all_bytes = torch.arange(256, dtype=torch.uint8)
            values = all_bytes.view(tensors.sub_scales.dtype).float().to(self.device)
            indices = tensors.sub_scales.view(torch.uint8)
            tensors = tensors._replace(sub_scales=indices, sub_scale_values=values)
        return DeviceWeight(self._format, self.shape[0], tensors)

    def rows(self, ids: Tensor) -> Tensor:
        values = self._dequantize(ids)
        if self._input_order is None:
            return values
        return values[:, self._input_order.argsort()]

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError(SAVED_CODES_ARE_READ_ONLY)

    def _code_format(self, codes: Codes) -> CodeFormat | None:
        codebook: tuple[float, ...] = ()
        if codes.levels is None:
            kind = CodeKind.UNSIGNED
        elif codes.block_format is NativeFormat.FP8:
            kind = CodeKind.FP8
        elif torch.equal(codes.levels, INT8_LEVELS):
            kind = CodeKind.INT8
        elif codes.bits == 4 and self._two_codes_per_byte:
            kind = CodeKind.CODEBOOK
            codebook = tuple(codes.levels.tolist())
        else:
            return None
        group_size = self._group_size if codes.sub_scales is None else codes.sub_group_size
        return CodeFormat(
            kind,
            num_inputs=self.shape[1],
            row_stride=self._codes.shape[1],
            codes_per_byte=2 if self._two_codes_per_byte else 1,
            codebook=codebook,
            zero_point=self._zero_point,
            group_size=group_size,
            groups_per_block=self._group_size // group_size,
        )

    def _repack(self, codes: Tensor) -> Tensor:
        """Pad rows of codes to whole groups, and put two codes in each byte if they fit."""
        codes = torch.nn.functional.pad(codes, (0, -self.shape[1] % self._group_size))
        if not self._two_codes_per_byte:
            return codes
        return codes[:, ::2] | (codes[:, 1::2] << 4)

    def _dequantize(self, rows: Tensor | slice) -> Tensor:
        """Return the values of some rows, with their columns in the stored order."""
        values = self._codes[rows]
        if self._two_codes_per_byte:
            values = torch.stack([values & 0xF, values >> 4], -1)
        # The axes are the row, the group, the sub-group and the column.
        values = values.view(len(values), -1, 1, self._group_size)
        fields = {}
        for name, tensor in self._scales.items():
            fields[name] = select_rows(tensor, rows).float().view(*values.shape[:2], -1, 1)

        values = values.to(self._dtype) if self._levels is None else self._levels[values.int()]
        if "zeros" in fields:
            values = values - fields["zeros"].to(self._dtype)
        elif self._zero_point:
            values = values - self._zero_point
        scales = fields["scales"]
        if "sub_scales" in fields:
            scales = scales * fields["sub_scales"]
        values = values.view(*scales.shape[:3], -1) * scales.to(self._dtype)
        if "mins" in fields:
            values = values - (fields["min_scales"] * fields["mins"]).to(self._dtype)
        return values.flatten(1)[:, : self.shape[1]]
