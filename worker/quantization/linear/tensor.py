"""These tensor subclasses put a `Matrix` in a parameter's place, so a model's code runs unchanged.

Torch offers two hooks to a subclass. `__torch_function__` sees the Python call, and is the cheaper
one. `__torch_dispatch__` sees the ATen operators that a call consists of.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from worker.quantization.linear.base import Matrix

aten = torch.ops.aten
_MATMUL_OPS = (aten.mm.default, aten.matmul.default)
_TRANSPOSE_OPS = (aten.t.default, aten.numpy_T.default)
_ALIAS_OPS = (aten.detach.default, aten.alias.default)
_SLICING_METHODS = ("__getitem__", "split", "chunk", "narrow", "select", "view", "unbind")
_PARTIAL_WRITE_ERROR = (
    "the model writes to part of a packed weight: try a float --dtype, with --kernels torch"
)


class PackedTensor(Tensor):
    """This tensor sends matmuls and embedding lookups to its `Matrix`.

    Any other operation sees the unpacked values, which is slow but right. Replacing the weight,
    and not its module, also covers tied embeddings, GPT-2's Conv1D, and code that reads `.weight`.
    """

    matrix: Matrix
    transposed: bool  # The tensor has the shape [inputs, outputs], as in Conv1D.

    @staticmethod
    def __new__(cls: type[Self], matrix: Matrix, dtype: torch.dtype, transposed: bool) -> Self:
        shape = matrix.shape[::-1] if transposed else matrix.shape
        with torch.inference_mode(False):  # Views are taken both in and out of inference mode.
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrix.device)
        tensor.matrix = matrix
        tensor.transposed = transposed
        return tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype, transposed: bool) -> None:
        """Do nothing, because `__new__` has built the tensor."""

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PackedTensor({tuple(self.shape)})"

    def unpack(self) -> Tensor:
        """Return all the values as a plain tensor."""
        ids = torch.arange(self.matrix.shape[0], device=self.matrix.device)
        values = self.matrix.rows(ids).to(self.dtype)
        return values.T if self.transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The hot path is caught here, where it costs least.
        is_linear = func is torch.nn.functional.linear and not kwargs
        if is_linear and _is_packed(args[1], transposed=False):
            return _linear(*args)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            weight, index, new_values = args
            values = weight.unpack()
            values[index] = new_values
            return weight.copy_(values)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func.__name__ in _SLICING_METHODS:
            return tree_map_only(Tensor, _as_read_only, result)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _MATMUL_OPS and _is_packed(args[1], transposed=True):
            return _linear(args[0], args[1])
        if func is aten.addmm.default and not kwargs and _is_packed(args[2], transposed=True):
            bias, x, weight = args
            return _linear(x, weight, bias)
        if func is aten.linear.default and _is_packed(args[1], transposed=False):
            return _linear(*args)

        tensor = args[0]
        if func is aten.embedding.default and _is_packed(tensor, transposed=False):
            return _embedding(tensor, ids=args[1])
        if func is aten.to.dtype and args[1].is_floating_point:  # MoE routers do so at each step.
            return cls(tensor.matrix, args[1], tensor.transposed)
        if func in _TRANSPOSE_OPS:
            return cls(tensor.matrix, tensor.dtype, not tensor.transposed)
        if func in _ALIAS_OPS:
            return cls(tensor.matrix, tensor.dtype, tensor.transposed)
        return cls._run_unpacked(func, args, kwargs or {})

    @classmethod
    def _run_unpacked(cls, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> object:
        """Run any operator on unpacked values, and pack them again if it works in place."""
        with _mode_for_unpacking(op):
            plain_args, plain_kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        target = args[0]
        alias_info = op._schema.arguments[0].alias_info
        if isinstance(target, cls) and alias_info and alias_info.is_write:
            # RWKV, for example, rescales its weights in place.
            new_values = plain_args[0].T if target.transposed else plain_args[0]
            target.matrix.assign(new_values)
            return target
        return result


class PackedStack(Tensor):
    """This tensor holds the matrices of all experts of a layer as one parameter.

    Code that indexes it reads only the experts that it needs.
    """

    experts: list[PackedTensor]

    @staticmethod
    def __new__(cls: type[Self], experts: list[PackedTensor]) -> Self:
        with torch.inference_mode(False):
            first = experts[0]
            shape = (len(experts), *first.shape)
            stack = Tensor._make_wrapper_subclass(
                cls, shape, dtype=first.dtype, device=first.device
            )
        stack.experts = experts
        return stack

    def __init__(self, experts: list[PackedTensor]) -> None:
        """Do nothing, because `__new__` has built the tensor."""

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PackedStack({tuple(self.shape)})"

    def unpack(self) -> Tensor:
        """Return the values of all experts as a plain tensor."""
        return torch.stack([expert.unpack() for expert in self.experts])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and _is_scalar_index(args[1]):
            return args[0].experts[args[1]]
        if func is torch.bmm and isinstance(args[1], cls):
            return _multiply_by_experts(args[0], args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _ALIAS_OPS:
            return cls(args[0].experts)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(_PARTIAL_WRITE_ERROR)
        with _mode_for_unpacking(func):
            plain_args, plain_kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return func(*plain_args, **plain_kwargs)


def packed_tensors(model: torch.nn.Module) -> list[PackedTensor]:
    """Return every packed weight of a model, with one entry for each expert."""
    weights: list[PackedTensor] = []
    for parameter in model.parameters():
        if isinstance(parameter, PackedStack):
            weights.extend(parameter.experts)
        elif isinstance(parameter, PackedTensor):
            weights.append(parameter)
    return weights


class _ReadOnlySlice(Tensor):
    """A slice of a packed weight is a copy. It refuses writes, because they would be lost."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        is_in_place = name.endswith("_") and not name.endswith("__")
        if (is_in_place or name == "__setitem__") and isinstance(args[0], cls):
            raise NotImplementedError(_PARTIAL_WRITE_ERROR)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _as_read_only(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(_ReadOnlySlice)


def _mode_for_unpacking(op: OpOverload) -> AbstractContextManager[None]:
    """Return a context that leaves inference mode if the operator makes a view.

    Torch ties a view to the version counter of its base, and an inference tensor has none.
    """
    return torch.inference_mode(torch.is_inference_mode_enabled() and not op.is_view)


def _is_packed(weight: object, *, transposed: bool) -> bool:
    return isinstance(weight, PackedTensor) and weight.transposed == transposed


def _is_scalar_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)


def _linear(x: Tensor, weight: PackedTensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.matrix.T + bias`, in the type of `x`."""
    y = weight.matrix.multiply(x.unpack() if isinstance(x, PackedTensor) else x)
    if bias is not None:
        if y.dtype.itemsize >= bias.dtype.itemsize:
            y.add_(bias)
        else:  # Adding in place would round the sum to the narrower type.
            y = y + bias
    if y.dtype is x.dtype:
        return y
    return y.to(x.dtype)


def _embedding(table: PackedTensor, ids: Tensor) -> Tensor:
    rows = table.matrix.rows(ids.flatten().long())
    return rows.to(table.dtype).reshape(*ids.shape, table.matrix.shape[1])


def _multiply_by_experts(inputs: Tensor, stack: PackedStack) -> Tensor:
    """Return `torch.bmm(inputs, stack)`. An expert that no token chose has inputs of zero."""
    outputs = []
    for x, expert in zip(inputs, stack.experts, strict=True):
        if x.any():
            outputs.append(x @ expert)
        else:
            outputs.append(x.new_zeros(len(x), expert.shape[1]))
    return torch.stack(outputs)
