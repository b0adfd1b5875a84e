"""Compile the kernels of real launches for a GPU that is not there, and read the result."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from worker.runners.backends.triton import cards

_CORES = 100
_CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z0-9]+)([^;]*);")


class CompiledKernel:
    """This reads what the assembler made of one kernel."""

    def __init__(self, kernel: Any) -> None:
        self.name: str = kernel.name
        self.shared_bytes: int = kernel.metadata.shared
        self.uses_mma = "mma." in kernel.asm["ptx"]
        self._cubin: bytes = kernel.asm["cubin"]

    def registers_and_spilled_bytes(self) -> tuple[int, int]:
        [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", self._dump("-res-usage"))
        return int(registers), int(stack)

    def main_loop(self) -> Counter[str]:
        """Count the instructions of the longest loop, by their names."""
        instructions = []
        longest: list[str] = []
        for digits, name, operands in _INSTRUCTION.findall(self._dump("-sass")):
            instructions.append((int(digits, 16), name))
            if name == "BRA" and (target := re.search(r"0x([0-9a-f]+)", operands)):
                loop = [each for address, each in instructions if address >= int(target[1], 16)]
                longest = max(longest, loop, key=len)
        return Counter(longest)

    def _dump(self, option: str) -> str:
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._cubin)
            file.flush()
            command = [str(_CUOBJDUMP), option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class OfflineCompiler:
    """While this exists, a launch only compiles its kernel, for an architecture such as 80."""

    def __init__(self, architecture: int) -> None:
        self.kernels: dict[str, CompiledKernel] = {}
        self.launched: list[CompiledKernel] = []
        target = GPUTarget("cuda", architecture, 32)
        driver = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=int, get_current_stream=int
        )
        triton.runtime.driver.set_active(driver)
        card = cards.GpuProperties(_CORES, divmod(architecture, 10))
        cards.card_of = lambda device: card  # type: ignore[assignment]
        launch = JITFunction.run

        def compile_only(function: JITFunction, *args: object, **options: object) -> None:
            kernel = launch(function, *args, **{**options, "warmup": True})
            self.launched.append(self.kernels.setdefault(kernel.hash, CompiledKernel(kernel)))

        JITFunction.run = compile_only
