"""This module describes llama.cpp's block types as `Codes`, without unpacking a single code.

A row is a sequence of blocks. Each reader below starts with a diagram of one block, in bytes. The
`gguf` package's dequantizers define these layouts, and the tests compare with them.
"""

from collections.abc import Callable
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

from worker.quantization.linear.codes import DOUBLED_FP4_LEVELS, INT8_LEVELS, Codes
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.stored import unpack_words

_IQ4_LEVELS = torch.tensor(IQ4_NL.kvalues, dtype=torch.float32)


class _Blocks:
    """This holds the blocks of a matrix, and reads the fields that each of them has."""

    def __init__(self, rows: Tensor, block_type: GGMLQuantizationType) -> None:
        """`rows` has the bytes of one row of the matrix in each of its rows."""
        self._type = block_type
        self._block_size, self._block_bytes = GGML_QUANT_SIZES[block_type]
        self._blocks = rows.view(len(rows), -1, self._block_bytes)
        self.columns = torch.arange(self._block_size)  # These are the columns of one block.

    def field(self, start: int, size: int) -> Tensor:
        """Return a copy of some bytes of each block, shaped [rows, blocks, size]."""
        return self._blocks[..., start : start + size].clone(memory_format=torch.contiguous_format)

    def halves(self, start: int) -> Tensor:
        """Return one float16 of each block."""
        return self.field(start, 2).view(torch.float16).flatten(1)

    def constant(self, value: float) -> Tensor:
        """Return the same value for each block."""
        return torch.tensor(value).expand(self._blocks.shape[:2])

    def bit_offsets(self, start: int, *, bits: int, run_bytes: int) -> Tensor:
        """Return where each column's field lies in a row, for fields that are packed in runs.

        The lowest bits of a run's bytes hold its first columns, the next bits the next, and so on.
        """
        columns_per_run = run_bytes * 8 // bits
        byte = start + self.columns // columns_per_run * run_bytes + self.columns % run_bytes
        return self.in_each_block(8 * byte + self.columns % columns_per_run // run_bytes * bits)

    def in_each_block(self, offsets: Tensor) -> Tensor:
        """Repeat the bit offsets of one block for all the blocks of a row."""
        block_starts = 8 * self._block_bytes * torch.arange(self._blocks.shape[1])
        return (block_starts[:, None] + offsets).flatten()

    def codes(self, column_offsets: Tensor, bits: int = 4, **fields: Any) -> Codes:
        num_rows, num_blocks, _ = self._blocks.shape
        fields.setdefault("group_size", self._block_size)
        return Codes(
            data=self._blocks.flatten(),
            bits=bits,
            row_offsets=torch.arange(num_rows) * num_blocks * self._block_bytes * 8,
            column_offsets=column_offsets,
            block_format=NativeFormat[self._type.name],
            **fields,
        )


def _read_q4_0(blocks: _Blocks) -> Codes:
    # | scale: 2 | nibbles: 16 |
    offsets = blocks.bit_offsets(2, bits=4, run_bytes=16)
    return blocks.codes(offsets, scales=blocks.halves(0), zeros=blocks.constant(8))


def _read_q5_0(blocks: _Blocks) -> Codes:
    # | scale: 2 | high bits: 4 | nibbles: 16 |
    return blocks.codes(
        blocks.bit_offsets(6, bits=4, run_bytes=16),
        high_bits=1,
        high_offsets=blocks.bit_offsets(2, bits=1, run_bytes=1),
        scales=blocks.halves(0),
        zeros=blocks.constant(16),
    )


def _read_q8_0(blocks: _Blocks) -> Codes:
    # | scale: 2 | int8 codes: 32 |
    offsets = blocks.bit_offsets(2, bits=8, run_bytes=1)
    return blocks.codes(offsets, bits=8, scales=blocks.halves(0), levels=INT8_LEVELS)


def _read_iq4_nl(blocks: _Blocks) -> Codes:
    # | scale: 2 | nibbles: 16 |
    offsets = blocks.bit_offsets(2, bits=4, run_bytes=16)
    return blocks.codes(offsets, scales=blocks.halves(0), levels=_IQ4_LEVELS)


def _read_mxfp4(blocks: _Blocks) -> Codes:
    # | exponent: 1 | nibbles: 16 |
    offsets = blocks.bit_offsets(1, bits=4, run_bytes=16)
    return blocks.codes(
        offsets,
        group_size=len(offsets),
        scales=blocks.constant(0.5)[:, :1],  # This undoes the doubling of the levels.
        sub_scales=blocks.field(0, 1).view(torch.float8_e8m0fnu).flatten(1),
        levels=DOUBLED_FP4_LEVELS,
    )


def _read_q4_k(blocks: _Blocks) -> Codes:
    # | scale: 2 | scale of the mins: 2 | sub-scales and mins: 12 | nibbles: 128 |
    return blocks.codes(blocks.bit_offsets(16, bits=4, run_bytes=32), **_scales_and_mins(blocks))


def _read_q5_k(blocks: _Blocks) -> Codes:
    # | scale: 2 | scale of the mins: 2 | sub-scales and mins: 12 | high bits: 32 | nibbles: 128 |
    return blocks.codes(
        blocks.bit_offsets(48, bits=4, run_bytes=32),
        high_bits=1,
        high_offsets=blocks.bit_offsets(16, bits=1, run_bytes=32),
        **_scales_and_mins(blocks),
    )


def _scales_and_mins(blocks: _Blocks) -> dict[str, Any]:
    """Read the eight sub-scales and eight mins of Q4_K and Q5_K, each of which has six bits.

    The first four of each kind have a byte to themselves. The last four have a nibble of the last
    four bytes, and the two bits that the first four leave free.
    """
    first_scales, first_mins, nibbles = blocks.field(4, 12).chunk(3, -1)
    sub_scales = [first_scales & 63, (nibbles & 15) | (first_scales >> 6 << 4)]
    mins = [first_mins & 63, (nibbles >> 4) | (first_mins >> 6 << 4)]
    return {
        "scales": blocks.halves(0),
        "min_scales": blocks.halves(2),
        "sub_scales": torch.cat(sub_scales, -1).view(torch.int8).flatten(1),
        "mins": torch.cat(mins, -1).view(torch.int8).flatten(1),
    }


def _read_q6_k(blocks: _Blocks) -> Codes:
    # | nibbles: 128 | high bits: 64 | int8 sub-scales: 16 | scale: 2 |
    return blocks.codes(
        blocks.bit_offsets(0, bits=4, run_bytes=64),
        high_bits=2,
        high_offsets=blocks.bit_offsets(128, bits=2, run_bytes=32),
        scales=blocks.halves(208),
        sub_scales=blocks.field(192, 16).view(torch.int8).flatten(1),
        zeros=blocks.constant(32),
    )


def _read_iq4_xs(blocks: _Blocks) -> Codes:
    # | scale: 2 | high bits of the sub-scales: 2 | their nibbles: 4 | nibbles: 128 |
    low = unpack_words(blocks.field(4, 4), bits=4, word_bits=8)
    high = unpack_words(blocks.field(2, 2), bits=2, word_bits=8)
    return blocks.codes(
        blocks.bit_offsets(8, bits=4, run_bytes=16),
        scales=blocks.halves(0),
        sub_scales=(low | high << 4).to(torch.int8) - 32,
        levels=_IQ4_LEVELS,
    )


_READERS: dict[GGMLQuantizationType, Callable[[_Blocks], Codes]] = {
    GGMLQuantizationType.Q4_0: _read_q4_0,
    GGMLQuantizationType.Q5_0: _read_q5_0,
    GGMLQuantizationType.Q8_0: _read_q8_0,
    GGMLQuantizationType.Q4_K: _read_q4_k,
    GGMLQuantizationType.Q5_K: _read_q5_k,
    GGMLQuantizationType.Q6_K: _read_q6_k,
    GGMLQuantizationType.IQ4_NL: _read_iq4_nl,
    GGMLQuantizationType.IQ4_XS: _read_iq4_xs,
    GGMLQuantizationType.MXFP4: _read_mxfp4,
}
KEPT_TYPES = frozenset(_READERS)  # A matrix of one of these types keeps its own codes.
HIGH_BITS = {  # The codes of these types have so many bits above their low nibble.
    GGMLQuantizationType.Q5_0: 1,
    GGMLQuantizationType.Q5_K: 1,
    GGMLQuantizationType.Q6_K: 2,
}


def read_blocks(rows: Tensor, block_type: GGMLQuantizationType) -> Codes:
    """Describe a matrix, whose rows are given as bytes, as `Codes`."""
    return _READERS[block_type](_Blocks(rows, block_type))
