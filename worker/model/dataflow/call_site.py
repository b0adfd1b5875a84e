"""The Python stack tells which code issued the operation that is being dispatched."""

import sys
from pathlib import Path
from types import FrameType

# These are prefixes of module names.
_OUTSIDE_THE_MODEL = ("torch.", "worker.")
_KERNELS = ("worker.kernels.", "worker.quantization.", "bitsandbytes.")


def call_site() -> str:
    """Return the file and line of the model's code that is running, as in `modeling.py:120`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OUTSIDE_THE_MODEL):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def is_inside_kernel() -> bool:
    """Return True within a quantized matmul, which may inspect values without the model knowing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_KERNELS):
            return True
        frame = frame.f_back
    return False
