"""The C library, through ctypes."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from worker.errors import LoadError
from worker.kernels.structures import Batch, Codes, Context, Matrix, Model

Bytes = npt.NDArray[np.uint8]
Floats = npt.NDArray[np.float32]

_HUGE_PAGE = 2 << 20
_ARENA = 32 << 20


def library_path() -> Path | None:
    """Where the build left the library; nowhere if there was no compiler."""
    built = (p for p in Path(__file__).parent.glob("_native.*") if p.suffix in (".so", ".pyd"))
    return next(built, None)


class Kernels:
    """The library, set to one instruction set. ctypes releases the GIL for each call."""

    def __init__(self, path: Path, name: str = "auto", threads: int = 1) -> None:
        self._library = ctypes.CDLL(str(path))
        context, matrix = POINTER(Context), POINTER(Matrix)
        model, batch = POINTER(Model), POINTER(Batch)
        self.matrix_bytes = self._bind("matrix_bytes", c_size_t, matrix)
        self.quantize = self._bind("quantize", None, context, matrix, c_int, c_int, *[c_void_p] * 4)
        self.fill = self._bind("fill", None, context, matrix, POINTER(Codes))
        self.unpack = self._bind("unpack", None, matrix, c_void_p, c_int, c_void_p)
        self.linear_bytes = self._bind("linear_bytes", c_size_t, matrix, c_int)
        self.linear = self._bind("linear", None, context, matrix, c_void_p, c_int, *[c_void_p] * 2)
        self.step_bytes = self._bind("step_bytes", c_size_t, model, c_int)
        self.step = self._bind("step", None, context, model, batch, c_void_p)

        isa_at = self._bind("isa_at", c_void_p, c_int)
        isa_name = self._bind("isa_name", c_char_p, c_void_p)
        sets: dict[str, int] = {}
        while isa := isa_at(len(sets)):
            sets[isa_name(isa).decode()] = isa
        self.available = list(sets)
        self.name = self.available[0] if name == "auto" else name
        if self.name not in sets:
            choices = ", ".join([*sets, "torch", "bitsandbytes"])
            raise LoadError(f"--kernels {name} cannot run here: choose from {choices}.")
        self.context = Context(isa=sets[self.name], launch=_torch_launcher(), threads=threads)
        self._arena: Bytes = np.empty(0, np.uint8)
        self._workspace = self._workspace_size = 0

    def allocate(self, size: int) -> Bytes:
        """Zeroed memory for weights, on huge pages where there are any: they stream faster."""
        rounded = -(-size // 64) * 64
        if rounded > len(self._arena):
            self._arena = anonymous_memory(max(rounded, _ARENA) + _HUGE_PAGE, huge=True)
            self._arena = self._arena[-self._arena.ctypes.data % _HUGE_PAGE :]
        block, self._arena = self._arena[:size], self._arena[rounded:]
        return block

    def workspace(self, size: int) -> int:
        """The address of scratch memory, valid until the next call. For one thread only."""
        if size > self._workspace_size:
            self._scratch = anonymous_memory(2 * size, huge=False)
            self._workspace, self._workspace_size = self._scratch.ctypes.data, 2 * size
        return self._workspace

    def _bind(self, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        function = self._library[f"tw_{name}"]
        function.restype, function.argtypes = result, arguments
        return function


def anonymous_memory(size: int, huge: bool) -> Bytes:
    """Zeros that take no memory until they are written."""
    if sys.platform == "win32":
        region = mmap.mmap(-1, size)
    else:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without transparent huge pages
            region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, np.uint8)


def _torch_launcher() -> int | None:
    """GOMP_parallel of the OpenMP runtime that torch is linked to, if it has one."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, c_void_p).value
    except (OSError, AttributeError):
        return None
