"""Triton's interpreter cannot run inline assembly. This runs the few instructions that we use.

Each is written from its definition in NVIDIA's PTX manual.
"""

import re

import numpy as np
import torch

_HALVES = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}


def run(program, constraints, inputs, pack):
    """Return the 32-bit results of a program that takes `pack` elements of each input at a time."""
    operands = [None] * pack
    for values in inputs:
        # Elements of fewer than 32 bits share registers.
        words = np.ascontiguousarray(values).reshape(-1, pack).view(np.uint32)
        operands.extend(words.T)
    assert constraints.split(",") == ["=r"] * pack + ["r"] * (len(operands) - pack)
    registers = {f"${index}": value for index, value in enumerate(operands)}

    def read(name):
        return np.uint32(int(name, 0)) if name[0].isdigit() else registers[name]

    for line in program.strip("{}").split(";")[:-1]:
        name, target, *sources = re.split(r"[\s,]+", line.strip())
        if name == ".reg":
            registers.update(dict.fromkeys(sources))
            continue
        assert target in registers, f"{target} is not declared"
        registers[target] = _execute(name, *map(read, sources))
    results = [registers[f"${index}"] for index in range(pack)]
    return np.stack(results, 1).reshape(inputs[0].shape)


def _execute(name, *sources):
    if name in _HALVES:
        a, b, c = (_floats(words, _HALVES[name]) for words in np.broadcast_arrays(*sources))
        return (a * b + c).to(_HALVES[name]).view(torch.uint32).numpy()
    return {
        "mov.b32": lambda a: a,
        "and.b32": np.bitwise_and,
        "shr.u32": np.right_shift,
        "lop3.b32": _lop3,
        "prmt.b32": _prmt,
    }[name](*sources)


def _floats(words, dtype):
    return torch.from_numpy(words.copy()).view(dtype).double()


def _lop3(a, b, c, table):
    result = np.uint32(0)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


def _prmt(a, b, selectors):
    eight_bytes = np.uint64(b) << np.uint64(32) | np.uint64(a)
    result = np.uint32(0)
    for place in range(4):
        selector = selectors >> 4 * place & 0xF
        byte = np.uint32(eight_bytes >> np.uint64(8 * (selector & 7)) & np.uint64(0xFF))
        # With its fourth bit set, a selector gives eight copies of the byte's sign.
        byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
        result = result | byte << 8 * place
    return result
