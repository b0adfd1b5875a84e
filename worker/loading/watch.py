"""Seeing which parameters a checkpoint really fills.

transformers' report leaves out whatever the class asks it to ignore, which can be everything, and
such a parameter is then served from uninitialised memory.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from worker.quantization.linear.tensor import PackedStack, PackedTensor


def watched(cls: Any, folder: str, unfilled: set[str], prepare: Callable[[nn.Module], None]) -> Any:
    """A class to give `from_pretrained` in place of `cls`. It adds names to `unfilled`.

    `prepare` gets the model just before its weights arrive.
    """
    filled: list[Tensor] = []

    class Watched(cls):  # type: ignore[misc]
        def __new__(_, config: Any, *args: Any, **kwargs: Any) -> Any:
            config.name_or_path = folder  # some code looks for its files there
            return cls(config, *args, **kwargs)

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
            for module in model.modules():
                vars(module).pop("register_parameter", None)
            # By memory, not by name: weights have been tied since, in whatever way the class has.
            places = set(map(_place, filled))
            filled.clear()  # a class is freed late, and must not keep the weights
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if parameter.numel() and _place(parameter) not in places:
                    unfilled.add(name)
            return report

    Watched.__name__, Watched.__module__ = cls.__name__, cls.__module__
    return Watched


def on_arrival(
    module: nn.Module, keys: Container[str], convert: Callable[[str, Tensor], Tensor]
) -> None:
    """Have some of a module's parameters converted as the checkpoint fills them."""

    def register(key: str, weight: nn.Parameter) -> None:
        nn.Module.register_parameter(module, key, weight)
        if key in keys and getattr(weight, "_is_hf_initialized", False):  # so not a placeholder
            converted = convert(key, weight)
            converted._is_hf_initialized = True  # type: ignore[attr-defined]
            module._parameters[key] = converted  # type: ignore[assignment]

    module.register_parameter = register  # type: ignore[method-assign, assignment]


def _place(tensor: Tensor) -> tuple[torch.device, int]:
    packed = isinstance(tensor, PackedStack | PackedTensor)
    return tensor.device, id(tensor) if packed else tensor.data_ptr()
