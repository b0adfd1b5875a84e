"""A packed matrix that stands in for a parameter, so that a model's own code runs unchanged."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from worker.kernels.matrix import Matrix

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.matmul.default)
_TRANSPOSES = (aten.t.default, aten.numpy_T.default)
_ALIASES = (aten.detach.default, aten.alias.default)


class PackedTensor(Tensor):
    """Products and row look-ups go to the kernels.

    Any other operation sees the unpacked values: slow, but right. Swapping the weight, not its
    module, also covers tied embeddings, GPT-2's Conv1D and code that reads `.weight` itself.
    """

    matrix: Matrix
    transposed: bool

    @staticmethod
    def __new__(cls: type[Self], matrix: Matrix, dtype: torch.dtype, transposed: bool) -> Self:
        shape = matrix.shape[::-1] if transposed else matrix.shape
        with torch.inference_mode(False):  # views of it are taken both inside and outside
            tensor = Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=torch.device("cpu")
            )
        tensor.matrix, tensor.transposed = matrix, transposed
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PackedTensor({tuple(self.shape)})"

    def unpack(self) -> Tensor:
        values = self.matrix.rows(torch.arange(self.matrix.shape[0])).to(self.dtype)
        return values.T if self.transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The hot path is caught here, where it costs least.
        if func is torch.nn.functional.linear and not kwargs and _plain(args[1], False):
            return _product(args[0], args[1], args[2] if len(args) > 2 else None)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in _PRODUCTS and _plain(args[1], True):
            return _product(first, args[1], None)
        if func is aten.addmm.default and not kwargs and _plain(args[2], True):
            return _product(args[1], args[2], first)
        if func is aten.linear.default and _plain(args[1], False):
            return _product(first, args[1], args[2] if len(args) > 2 else None)
        if func is aten.embedding.default and _plain(first, False):
            rows = first.matrix.rows(args[1].flatten().long())
            return rows.to(first.dtype).reshape(*args[1].shape, first.matrix.shape[1])
        if func in _TRANSPOSES or func in _ALIASES:
            return cls(first.matrix, first.dtype, first.transposed ^ (func in _TRANSPOSES))
        # torch ties a view to its base's version counter, which an inference tensor lacks.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view):
            args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        result = func(*args, **kwargs)
        target = func._schema.arguments[0].alias_info
        if isinstance(first, cls) and target and target.is_write:  # RWKV rescales its weights
            first.matrix.assign(args[0].T if first.transposed else args[0])
            return first
        return result


def _plain(weight: object, transposed: bool) -> bool:
    return isinstance(weight, PackedTensor) and weight.transposed == transposed


def _product(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    y = weight.matrix.multiply(x.unpack() if isinstance(x, PackedTensor) else x)
    return (y if bias is None else y.add_(bias)).to(x.dtype)
