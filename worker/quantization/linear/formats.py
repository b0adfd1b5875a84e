"""This module names the weight layouts that the C kernels read. csrc/tokenwell.h shows them."""

from enum import IntEnum, auto

STRIP = 32  # A block format's spans are multiples of so many columns.


class NativeFormat(IntEnum):
    """A native format is one of those layouts. This enum mirrors the kernels' own."""

    F32 = 0
    F16 = auto()
    BF16 = auto()
    INT8 = auto()
    PLANES = auto()  # This is INT8 with its high and low nibbles apart, for the two-pass lm_head.
    NIBBLE = auto()  # Each 4-bit code is an index into a codebook, as in NF4.

    # The rest are the block formats, which hold a checkpoint's own codes and scales.
    AFFINE = auto()  # Each 4-bit code has a zero point subtracted, as in GPTQ and AWQ.
    W8 = auto()  # This is int8 with float32 scales.
    FP8 = auto()
    Q4_0 = auto()
    Q5_0 = auto()
    Q8_0 = auto()
    Q4_K = auto()
    Q5_K = auto()
    Q6_K = auto()
    IQ4_NL = auto()
    IQ4_XS = auto()
    MXFP4 = auto()
    NVFP4 = auto()

    @property
    def is_block_format(self) -> bool:
        return self > NativeFormat.NIBBLE

    @property
    def has_float32_scales(self) -> bool:
        return self in (NativeFormat.W8, NativeFormat.FP8, NativeFormat.MXFP4, NativeFormat.NVFP4)
