"""A packed matrix that stands in for a parameter, so that a model's own code runs unchanged."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from worker.quantization.linear.matrix import Matrix

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.matmul.default)
_TRANSPOSES = (aten.t.default, aten.numpy_T.default)
_ALIASES = (aten.detach.default, aten.alias.default)
_READ_ONLY = (
    "the model writes to part of a packed weight: try a float --dtype, with --kernels torch"
)
_SLICING = ("__getitem__", "split", "chunk", "narrow", "select", "view", "unbind")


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
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrix.device)
        tensor.matrix, tensor.transposed = matrix, transposed
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PackedTensor({tuple(self.shape)})"

    def unpack(self) -> Tensor:
        ids = torch.arange(self.matrix.shape[0], device=self.matrix.device)
        values = self.matrix.rows(ids).to(self.dtype)
        return values.T if self.transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The hot path is caught here, where it costs least.
        if func is torch.nn.functional.linear and not kwargs and _plain(args[1], False):
            return _product(args[0], args[1], args[2] if len(args) > 2 else None)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            values = args[0].unpack()
            values[args[1]] = args[2]
            return args[0].copy_(values)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return _sealed(result) if func.__name__ in _SLICING else result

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
        if func is aten.to.dtype and args[1].is_floating_point:  # as routers do, at every step
            return cls(first.matrix, args[1], first.transposed)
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


class PackedStack(Tensor):
    """Experts' matrices as one parameter. Code that indexes it reads only those it needs."""

    each: list[PackedTensor]

    @staticmethod
    def __new__(cls: type[Self], each: list[PackedTensor]) -> Self:
        with torch.inference_mode(False):
            shape, dtype = (len(each), *each[0].shape), each[0].dtype
            stack = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=each[0].device)
        stack.each = each
        return stack

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PackedStack({tuple(self.shape)})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        index = args[1] if func is Tensor.__getitem__ else None
        if isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0):
            return args[0].each[index]
        if func is torch.bmm and isinstance(args[1], cls):  # unchosen experts are given zeros
            pairs = zip(args[0], args[1].each, strict=True)
            return torch.stack(
                [x @ w if x.any() else x.new_zeros(len(x), w.shape[1]) for x, w in pairs]
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _ALIASES:
            return cls(args[0].each)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(_READ_ONLY)
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view):
            args, kwargs = tree_map_only(
                cls,
                lambda stack: torch.stack([w.unpack() for w in stack.each]),
                (args, kwargs or {}),
            )
        return func(*args, **kwargs)


def packed_tensors(model: torch.nn.Module) -> list[PackedTensor]:
    weights = (
        w for p in model.parameters() for w in (p.each if isinstance(p, PackedStack) else [p])
    )
    return [weight for weight in weights if isinstance(weight, PackedTensor)]


class _Slice(Tensor):
    """Part of a packed weight. It is a copy, so a write to it would be lost."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(args[0], cls):
            raise NotImplementedError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _sealed(result: object) -> object:
    return tree_map_only(Tensor, lambda part: part.as_subclass(_Slice), result)


def _plain(weight: object, transposed: bool) -> bool:
    return isinstance(weight, PackedTensor) and weight.transposed == transposed


def _product(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    y = weight.matrix.multiply(x.unpack() if isinstance(x, PackedTensor) else x)
    if bias is not None:  # not in place if that would round it to a narrower type
        y = y.add_(bias) if y.dtype.itemsize >= bias.dtype.itemsize else y + bias
    return y if y.dtype is x.dtype else y.to(x.dtype)
