"""This module watches the residual stream, and finds the matrices that add straight to it.

Such a matrix can make up for the error that the stream has gathered in all the layers before it.
The stream is seen wherever it enters a norm, so nothing depends on a model's names.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from worker.calibration.lazy_model import LazyModel

_MAX_RELATIVE_ERROR = 1e-3


class ResidualStream:
    """While it watches a model, this holds the latest input to any norm, for each width."""

    def __init__(self, model: LazyModel) -> None:
        self._model = model
        self._latest_by_width: dict[int, Tensor] = {}
        self._last_output: tuple[str, Tensor] | None = None
        # The stream grows by each of these matrices' outputs, times this factor.
        self.scale_by_matrix: dict[str, float] = {}

    def latest(self, width: int) -> Tensor | None:
        return self._latest_by_width.get(width)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._model.model.modules():
                weight = getattr(module, "weight", None)
                if isinstance(weight, Tensor) and weight.dim() == 1:
                    hooks.enter_context(module.register_forward_pre_hook(self._enter_norm))
            yield
        self._latest_by_width = {}
        self._last_output = None

    def find_writers(self, passage: list[int]) -> None:
        """Fill `scale_by_matrix`, from one forward pass."""
        with self.watching(), ExitStack() as hooks:
            for name, module in self._model.model.named_modules():
                if name in self._model.quantizable:
                    hook = partial(self._leave_matrix, name)
                    hooks.enter_context(module.register_forward_hook(hook))
            self._model.logits([passage])

    def _leave_matrix(self, name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        self._last_output = (name, output.clone())

    def _enter_norm(self, _module: nn.Module, inputs: tuple[object, ...]) -> None:
        if not inputs or not isinstance(stream := inputs[0], Tensor):
            return
        before = self.latest(stream.shape[-1])
        self._latest_by_width[stream.shape[-1]] = stream
        if self._last_output is None or before is None:
            return
        name, output = self._last_output
        self._last_output = None
        if before.shape == output.shape == stream.shape:
            change = stream - before
            scale = (change * output).sum() / output.square().sum()
            if (change - scale * output).norm() < _MAX_RELATIVE_ERROR * change.norm():
                self.scale_by_matrix[name] = float(scale)
