"""This module builds a model whose buffers are real, and whose parameters take no memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode

# No buffer has three axes and this many elements, but a stack of experts may have billions.
_HUGE_STACK_ELEMENTS = 1 << 26


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Put the parameters of the modules that are built in this block on the meta device."""
    with init_empty_weights(include_buffers=False), _HugeStacksOnMeta():
        yield


class _HugeStacksOnMeta(TorchFunctionMode):
    """accelerate moves a parameter only after allocating it, which may fail for a huge one."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if len(shape) == 3 and math.prod(shape) >= _HUGE_STACK_ELEMENTS:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)
