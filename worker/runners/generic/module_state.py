"""Past the original context, rotary modules rewrite their tables. Each sequence keeps its own."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

_Saved = list[tuple[nn.Module, dict[str, object], dict[str, Tensor | None]]]


class ModuleState:
    def __init__(self) -> None:
        self._own: _Saved = []

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        shared = _capture(model)
        _restore(self._own)
        try:
            yield
            self._own = _capture(model)
        finally:
            _restore(shared)


def _capture(model: nn.Module) -> _Saved:
    return [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]


def _restore(saved: _Saved) -> None:
    for module, attributes, buffers in saved:
        module.__dict__ = {**attributes, "_buffers": dict(buffers)}
