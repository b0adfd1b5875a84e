"""This module keeps what one sequence's forward pass changes in a model from reaching others.

With dynamic RoPE scaling, for example, a rotary module rewrites its tables once a sequence passes
the original context length. Shorter sequences must go on seeing the original tables.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn


class _ModuleSnapshot(NamedTuple):
    """A snapshot is a shallow copy of one module's attributes and buffers."""

    module: nn.Module
    attributes: dict[str, object]
    buffers: dict[str, Tensor | None]


class ModuleState:
    """This class holds one sequence's private version of the attributes of a model's modules."""

    def __init__(self) -> None:
        self._private_snapshots: list[_ModuleSnapshot] = []

    @contextlib.contextmanager
    def swap_in(self, model: nn.Module) -> Iterator[None]:
        """Give the model the private state for this block, and keep what the block changes."""
        shared_snapshots = _take_snapshots(model)
        _restore(self._private_snapshots)
        try:
            yield
            self._private_snapshots = _take_snapshots(model)
        finally:
            _restore(shared_snapshots)


def _take_snapshots(model: nn.Module) -> list[_ModuleSnapshot]:
    return [
        _ModuleSnapshot(module, dict(vars(module)), dict(module._buffers))
        for module in model.modules()
    ]


def _restore(snapshots: list[_ModuleSnapshot]) -> None:
    for module, attributes, buffers in snapshots:
        module.__dict__ = {**attributes, "_buffers": dict(buffers)}
