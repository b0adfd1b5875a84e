"""This module writes the PTX that dequantizes 4-bit codes to 16-bit floats, within registers.

At the speed of its memory, an H100 has time for about three integer instructions for each weight.
A table in memory takes more than that, and so does what Triton makes of the same arithmetic.

A program takes four bytes of codes, and returns one register for each. That holds the weight of the
byte's first code in its low half, and the weight of the second in its high half. Each of the other
inputs comes once for each byte, and a float among them fills both halves of its register.

`prmt d, a, b, s` numbers the eight bytes of `a` and `b`. Each of the four low nibbles of `s` then
names the byte that goes to its place in `d`.
"""

import functools

import numpy as np
import torch

from worker.engine.batch import Int32Array
from worker.quantization.linear.device_weight import CodeFormat, CodeKind

CODEBOOK_WORDS = 8
CODEBOOK_COPIES = 8

# These are the numbers of the operands. The four results come first.
_CODES = 4
_FIRST_SCALE = 5
_FIRST_ADDEND = 9  # This is added after the scaling.
_FIRST_SHIFT = 13  # Unsigned codes have this added before the scaling.
_FIRST_CODEBOOK_WORD = 13  # A codebook's words come in its place.

_PACKED_TYPE = {torch.float16: "f16x2", torch.bfloat16: "bf16x2"}
# From these numbers on, a type's floats are one apart. So a code in the low bits adds to them.
_INTEGER_BASE = {torch.float16: 1024, torch.bfloat16: 128}
_AND_THEN_OR = "0xea"  # This is the truth table of (a & b) | c, for `lop3`.


def constraints(kind: CodeKind) -> str:
    """Return the constraints of a program's operands, all of which are 32-bit registers."""
    num_other_inputs = 2 + (CODEBOOK_WORDS if kind is CodeKind.CODEBOOK else 1)
    return ",".join(["=r"] * 4 + ["r"] * (1 + 4 * num_other_inputs))


def level_offset(code_format: CodeFormat, dtype: torch.dtype) -> int:
    """Return what a program adds to each code, and its shift must therefore take away."""
    is_offset = code_format.kind is CodeKind.UNSIGNED and code_format.codes_per_byte == 2
    return _INTEGER_BASE[dtype] if is_offset else 0


def codebook_words(code_format: CodeFormat, dtype: torch.dtype) -> Int32Array:
    """Return [words, copies]. Four words have the levels' low bytes, and four their high bytes."""
    levels = torch.tensor(code_format.codebook, dtype=dtype)
    words = levels.view(torch.uint8).view(-1, 2).T.flatten().view(torch.int32)
    return np.repeat(words.numpy()[:, None], CODEBOOK_COPIES, 1)


@functools.cache
def dequantizing_ptx(code_format: CodeFormat, dtype: torch.dtype) -> str:
    """Return the program for a format, or nothing if its codes are not nibbles."""
    if code_format.codes_per_byte != 2:
        return ""
    # The results are written last, since one may share its register with an input.
    lines = [".reg .b32 pair0, pair1, pair2, pair3;"]
    if code_format.kind is CodeKind.CODEBOOK:
        lines += _look_up(code_format.high_nibble_first)
    else:
        lines += _shift(code_format.high_nibble_first, dtype)
    for byte in range(4):
        operands = f"pair{byte}, pair{byte}, ${_FIRST_SCALE + byte}, ${_FIRST_ADDEND + byte}"
        lines.append(f"fma.rn.{_PACKED_TYPE[dtype]} {operands};")
    for byte in range(4):
        lines.append(f"mov.b32 ${byte}, pair{byte};")
    return "\n".join(["{", *lines, "}"])


def _shift(high_nibble_first: bool, dtype: torch.dtype) -> list[str]:
    """Put each code in the low bits of a float's mantissa, and subtract the zero point."""
    first, second = ("high", "low") if high_nibble_first else ("low", "high")
    lines = [
        ".reg .b32 low, high, ones;",
        f"mov.b32 low, ${_CODES};",
        f"shr.u32 high, ${_CODES}, 4;",
        f"mov.b32 ones, {_in_both_halves(1, dtype)};",
    ]
    base = _in_both_halves(_INTEGER_BASE[dtype], dtype)
    for byte in range(4):
        pair = f"pair{byte}"
        lines += [
            f"prmt.b32 {pair}, {first}, {second}, 0x0{4 + byte}0{byte};",
            f"lop3.b32 {pair}, {pair}, 0x000f000f, {base}, {_AND_THEN_OR};",
            f"fma.rn.{_PACKED_TYPE[dtype]} {pair}, {pair}, ones, ${_FIRST_SHIFT + byte};",
        ]
    return lines


def _look_up(high_nibble_first: bool) -> list[str]:
    """Look the levels' low and high bytes up separately, four codes at a time.

    `prmt` chooses among eight bytes. So a code's low three bits pick a byte from each half of the
    codebook, and its fourth bit then picks the half.
    """
    words = [f"${_FIRST_CODEBOOK_WORD + 4 * index}" for index in range(CODEBOOK_WORDS)]
    tables = {"low": words[:4], "high": words[4:]}
    pairings = ("0x4051", "0x6273") if high_nibble_first else ("0x5140", "0x7362")
    lines = [
        ".reg .b32 index, half, lower, upper, low, high;",
        f"and.b32 index, ${_CODES}, 0x77777777;",
        f"shr.u32 half, ${_CODES}, 1;",
        f"lop3.b32 half, half, 0x44444444, 0x32103210, {_AND_THEN_OR};",
    ]
    for first_byte in (0, 2):
        if first_byte:
            lines += ["shr.u32 index, index, 16;", "shr.u32 half, half, 16;"]
        for name, table in tables.items():
            lines += [
                f"prmt.b32 lower, {table[0]}, {table[1]}, index;",
                f"prmt.b32 upper, {table[2]}, {table[3]}, index;",
                f"prmt.b32 {name}, lower, upper, half;",
            ]
        for byte, pairing in enumerate(pairings, first_byte):
            lines.append(f"prmt.b32 pair{byte}, low, high, {pairing};")
    return lines


def _in_both_halves(value: float, dtype: torch.dtype) -> str:
    word = torch.tensor([value, value], dtype=dtype).view(torch.int32)
    return hex(int(word))
