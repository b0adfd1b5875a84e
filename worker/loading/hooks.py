"""These hooks into transformers' loader see each parameter as the checkpoint fills it.

The loader's own report of missing keys leaves out whatever the model's class asks it to ignore,
which can be everything. Such a parameter would then be served from uninitialized memory.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from worker.loading.introspection import CausalModel
from worker.quantization.linear.tensor import PackedStack, PackedTensor


def with_loading_hooks(
    model_class: Any,
    folder: str,
    missing_names: set[str],
    prepare: Callable[[CausalModel], None],
) -> type:
    """Return a class to give to `from_pretrained` in place of `model_class`.

    It builds a plain `model_class`, and calls `prepare` with it just before the weights arrive.
    It adds the name of each parameter that the checkpoint did not fill to `missing_names`.
    """
    filled: list[Tensor] = []

    class Hooked(model_class):  # type: ignore[misc]
        """This subclass only overrides the steps of `from_pretrained`, and has no instances."""

        def __new__(cls, config: Any, *args: object, **kwargs: object) -> Any:
            config.name_or_path = folder  # Some custom code looks for its files there.
            return model_class(config, *args, **kwargs)

        @staticmethod
        def _load_pretrained_model(model: CausalModel, *args: object, **kwargs: object) -> object:
            prepare(model)
            placeholders = set(model.parameters())
            result = model_class._load_pretrained_model(model, *args, **kwargs)
            for parameter in model.parameters():
                if parameter not in placeholders:
                    filled.append(parameter)
            return result

        @staticmethod
        def _finalize_model_loading(model: CausalModel, *args: object, **kwargs: object) -> object:
            report = model_class._finalize_model_loading(model, *args, **kwargs)
            _remove_arrival_hooks(model)
            missing_names.update(_names_not_among(filled, model))
            filled.clear()  # A class is freed late, so it must not keep the weights alive.
            return report

    Hooked.__name__ = model_class.__name__
    Hooked.__module__ = model_class.__module__
    return Hooked


def convert_on_arrival(
    module: nn.Module, keys: Container[str], convert: Callable[[str, Tensor], Tensor]
) -> None:
    """Have the named parameters of a module converted as soon as the checkpoint fills them."""

    def register_parameter(key: str, weight: nn.Parameter) -> None:
        nn.Module.register_parameter(module, key, weight)
        is_from_checkpoint = getattr(weight, "_is_hf_initialized", False)
        if key in keys and is_from_checkpoint:
            converted = convert(key, weight)
            converted._is_hf_initialized = True  # type: ignore[attr-defined]
            module._parameters[key] = converted  # type: ignore[assignment]

    module.register_parameter = register_parameter  # type: ignore[method-assign, assignment]


def _remove_arrival_hooks(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("register_parameter", None)


def _names_not_among(filled: list[Tensor], model: nn.Module) -> list[str]:
    """Return the names of the parameters that share their memory with no tensor of `filled`.

    Names cannot be compared, because the class has tied its weights since, in any way it likes.
    """
    addresses = {_memory_address(tensor) for tensor in filled}
    names = []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.numel() > 0 and _memory_address(parameter) not in addresses:
            names.append(name)
    return names


def _memory_address(tensor: Tensor) -> tuple[torch.device, int]:
    if isinstance(tensor, PackedStack | PackedTensor):  # These have no storage of their own.
        return tensor.device, id(tensor)
    return tensor.device, tensor.data_ptr()
