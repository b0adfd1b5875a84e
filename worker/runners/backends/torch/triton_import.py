"""Triton may be missing, so its kernels are imported only within the checks that try them."""

from importlib import import_module
from typing import Any


def import_kernel(path: str) -> Any:
    """Return the function or class of a path such as "elementwise.add_norm"."""
    module, _, name = path.partition(".")
    return getattr(import_module(f"worker.runners.backends.triton.{module}"), name)
