"""This module loads the C kernels through ctypes, and allocates the memory that they work on."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from worker.errors import LoadError
from worker.kernels.structures import Batch, Codes, Context, Matrix, Model, TopKParams

Bytes = npt.NDArray[np.uint8]
Floats = npt.NDArray[np.float32]

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_MIN_ARENA_BYTES = 32 << 20


def library_path() -> Path | None:
    """Return the path of the compiled library, or None if the build found no C compiler."""
    for path in Path(__file__).parent.glob("_native.*"):
        if path.suffix in (".so", ".pyd"):
            return path
    return None


class Kernels:
    """Kernels are the C library's functions, set to one instruction set and a number of threads.

    csrc/tokenwell.h documents each function. ctypes releases the GIL during each call, except the
    brief ones: the engine would wait longer to get it back from the event loop than they take.
    """

    def __init__(self, path: Path, name: str = "auto", threads: int = 1) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library_with_gil = ctypes.PyDLL(str(path))
        self._bind_functions()

        instruction_sets = self._detect_instruction_sets()
        self.available = list(instruction_sets)
        self.name = self.available[0] if name == "auto" else name
        if self.name not in instruction_sets:
            choices = ", ".join([*instruction_sets, "torch", "bitsandbytes"])
            raise LoadError(f"--kernels {name} cannot run here: choose from {choices}.")
        self.context = Context(
            isa=instruction_sets[self.name], launch=_torch_openmp_launcher(), threads=threads
        )
        max_codebook_value = self._bind("tw_isa_max_codebook_value", [c_void_p], returns=c_int)
        self.max_codebook_value: int = max_codebook_value(self.context.isa)

        self._arena: Bytes = np.empty(0, np.uint8)
        self._workspace: Bytes = np.empty(0, np.uint8)
        self._workspace_address = 0

    def allocate(self, size: int) -> Bytes:
        """Return zeroed memory for weights. It is on huge pages if possible: they stream faster."""
        padded_size = size + -size % _CACHE_LINE_BYTES
        if padded_size > len(self._arena):
            arena_size = max(padded_size, _MIN_ARENA_BYTES)
            memory = anonymous_memory(arena_size + _HUGE_PAGE_BYTES, huge=True)
            first_aligned_byte = -memory.ctypes.data % _HUGE_PAGE_BYTES
            self._arena = memory[first_aligned_byte:]
        allocation = self._arena[:size]
        self._arena = self._arena[padded_size:]
        return allocation

    def workspace(self, size: int) -> int:
        """Return the address of scratch memory, which is valid until the next call.

        Only one thread may use it.
        """
        if size > len(self._workspace):
            self._workspace = anonymous_memory(2 * size, huge=False)
            self._workspace_address = self._workspace.ctypes.data
        return self._workspace_address

    def _bind_functions(self) -> None:
        context = POINTER(Context)
        matrix = POINTER(Matrix)
        model = POINTER(Model)
        address = c_void_p
        self.matrix_bytes = self._bind("tw_matrix_bytes", [matrix], returns=c_size_t)
        self.quantize = self._bind(
            "tw_quantize", [context, matrix, c_int, c_int, address, address, address, address]
        )
        self.pack_codes = self._bind("tw_pack_codes", [context, matrix, POINTER(Codes)])
        self.unpack_rows = self._bind("tw_unpack_rows", [matrix, address, c_int, address])
        self.unpack_few_rows = self._bind(
            "tw_unpack_rows", [matrix, address, c_int, address], is_brief=True
        )
        self.linear_workspace_bytes = self._bind(
            "tw_linear_workspace_bytes", [matrix, c_int], returns=c_size_t, is_brief=True
        )
        self.linear = self._bind("tw_linear", [context, matrix, address, c_int, address, address])
        self.linear_bounds = self._bind(
            "tw_linear_bounds", [context, matrix, address, c_int, c_float, address, address]
        )
        self.linear_top_k = self._bind(
            "tw_linear_top_k",
            [context, matrix, address, POINTER(TopKParams), address, address],
            returns=c_int,
        )
        self.gelu_tanh = self._bind("tw_gelu_tanh", [context, address, c_size_t, address])
        self.forward_workspace_bytes = self._bind(
            "tw_forward_workspace_bytes", [model, c_int], returns=c_size_t, is_brief=True
        )
        self.forward = self._bind("tw_forward", [context, model, POINTER(Batch), address])
        self.commit_drafts = self._bind(
            "tw_commit_drafts", [context, model, POINTER(Batch), address]
        )

    def _detect_instruction_sets(self) -> dict[str, int]:
        """Return the address of each instruction set that this CPU can run, by name, best first."""
        isa_at = self._bind("tw_isa_at", [c_int], returns=c_void_p)
        isa_name = self._bind("tw_isa_name", [c_void_p], returns=c_char_p)
        instruction_sets: dict[str, int] = {}
        while isa := isa_at(len(instruction_sets)):
            instruction_sets[isa_name(isa).decode()] = isa
        return instruction_sets

    def _bind(
        self,
        symbol: str,
        parameters: list[type],
        returns: type | None = None,
        *,
        is_brief: bool = False,
    ) -> Callable[..., Any]:
        """Return a function of the library, with its C signature declared."""
        function = (self._library_with_gil if is_brief else self._library)[symbol]
        function.argtypes = parameters
        function.restype = returns
        return function


def anonymous_memory(size: int, huge: bool) -> Bytes:
    """Return zeroed bytes that take no physical memory until they are written.

    On Linux, `huge` says whether they should lie on transparent huge pages.
    """
    if sys.platform == "win32":
        region = mmap.mmap(-1, size)
    else:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with suppress(OSError):  # Linux may be built without transparent huge pages.
            region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, np.uint8)


def _torch_openmp_launcher() -> int | None:
    """Return the address of GOMP_parallel in torch's OpenMP runtime, or None if it has none."""
    try:
        launcher = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    return ctypes.cast(launcher, c_void_p).value
