"""Seeing which parameters a checkpoint really fills.

transformers' report leaves out whatever the class asks it to ignore, which can be everything, and
such a parameter is then served from uninitialised memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from worker.kernels.tensor import PackedStack


def watched(cls: Any, unfilled: set[str], prepare: Callable[[nn.Module], None]) -> Any:
    """A class to give `from_pretrained` in place of `cls`. It adds names to `unfilled`.

    `prepare` gets the model just before its weights arrive.
    """
    filled: list[Tensor] = []

    class Watched(cls):  # type: ignore[misc]
        def __new__(_, *args: Any, **kwargs: Any) -> Any:
            return cls(*args, **kwargs)

        @staticmethod
        def _load_pretrained_model(model: Any, *args: Any, **kwargs: Any) -> Any:
            prepare(model)
            placeholders = set(model.parameters())
            result = cls._load_pretrained_model(model, *args, **kwargs)
            filled.extend(p for p in model.parameters() if p not in placeholders)
            return result

        @staticmethod
        def _finalize_model_loading(model: Any, *args: Any, **kwargs: Any) -> Any:
            report = cls._finalize_model_loading(model, *args, **kwargs)
            # By memory, not by name: weights have been tied since, in whatever way the class has.
            places = set(map(_place, filled))
            filled.clear()  # a class is freed late, and must not keep the weights
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if parameter.numel() and _place(parameter) not in places:
                    unfilled.add(name)
            return report

    Watched.__name__, Watched.__module__ = cls.__name__, cls.__module__
    return Watched


def _place(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, id(tensor) if isinstance(tensor, PackedStack) else tensor.data_ptr()
