"""This module makes custom model classes build and load as they did in transformers 4."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, initialization

from worker.compat.imports import CustomCode
from worker.compat.load_hooks import apply_load_hooks, has_load_hooks
from worker.compat.shims import Shims
from worker.compat.tied_weights import adapt_tie_declarations, declare_ties

# Only code written for transformers 5 imports `transformers.initialization`, in either way.
_IMPORTS_INITIALIZATION = re.compile(r"transformers(\.| import .*\b)initialization\b")


def adapt_model_class(
    model_class: type[PreTrainedModel], code: CustomCode, shims: Shims
) -> type[PreTrainedModel]:
    """Return a subclass of a custom model class that today's `from_pretrained` loads correctly."""
    # The code builds its inner models itself, so their classes have to be changed in place.
    for custom_class in code.subclasses(PreTrainedModel):
        adapt_tie_declarations(custom_class, shims)
        _restore_removed_methods(custom_class, code, shims)

    class AdaptedModel(model_class):  # type: ignore[misc]
        """Apart from `__init__` and `__call__`, these methods are steps of `from_pretrained`."""

        _auto_class = "AutoModelForCausalLM"  # transformers tells custom code by this attribute.

        def __init__(self, config: PreTrainedConfig, *args: object, **kwargs: object) -> None:
            dtype = torch.get_default_dtype()
            with code.waiver.explain_missing_package():
                super().__init__(config, *args, **kwargs)
            _finish_construction(self, shims)
            _cast_hard_coded_dtypes(self, dtype, shims)

        def __call__(self, *args: object, **kwargs: object) -> object:
            with code.waiver.explain_missing_package():
                return super().__call__(*args, **kwargs)

        @classmethod
        def get_init_context(cls, *args: object, **kwargs: object) -> list[object]:
            """Return the context managers under which the model is constructed."""
            contexts: list[object] = super().get_init_context(*args, **kwargs)
            computes_tables = "register_buffer" in code.source or "torch.arange" in code.source
            if computes_tables and shims.apply("buffers"):
                return _with_only_parameters_on_meta(contexts)
            return contexts

        @staticmethod
        def _load_pretrained_model(
            model: PreTrainedModel, weights: dict[str, Tensor], *args: object
        ) -> object:
            """Load the weights, having first passed them through the code's load hooks."""
            if has_load_hooks(model, code) and shims.apply("load hooks"):
                weights = apply_load_hooks(model, weights, code)
            return model_class._load_pretrained_model(model, weights, *args)

        def _move_missing_keys_from_meta_to_device(self, *args: object, **kwargs: object) -> None:
            """Keep the buffers that the constructor computed, which the base method blanks."""
            computed = {name: buffer for name, buffer in self.named_buffers() if not buffer.is_meta}
            super()._move_missing_keys_from_meta_to_device(*args, **kwargs)
            for name, computed_buffer in computed.items():
                current_buffer = self.get_buffer(name)
                if current_buffer is not computed_buffer:
                    current_buffer.copy_(computed_buffer)

        def _initialize_missing_keys(self, *args: object, **kwargs: object) -> None:
            """Run the code's `_init_weights`, but keep it from overwriting the loaded weights."""
            if not shims.apply("_init_weights"):
                super()._initialize_missing_keys(*args, **kwargs)
                return
            with _hide_loaded_tensors(self):
                try:
                    super()._initialize_missing_keys(*args, **kwargs)
                except Exception:
                    # Code for transformers 5 fills its buffers here, so its errors matter. Older
                    # code has nothing left to do, and may well fail trying.
                    if _IMPORTS_INITIALIZATION.search(code.source):
                        raise

    AdaptedModel.__name__ = model_class.__name__
    AdaptedModel.__qualname__ = model_class.__qualname__
    AdaptedModel.__module__ = model_class.__module__
    return AdaptedModel


def _with_only_parameters_on_meta(contexts: list[object]) -> list[object]:
    """Return construction contexts that put parameters on the meta device, and nothing else.

    Whatever else the constructor computes, such as a RoPE table, then has real values.
    """
    without_meta_device = [context for context in contexts if not isinstance(context, torch.device)]
    return [
        *without_meta_device,
        initialization.no_init_weights(),
        init_empty_weights(include_buffers=False),
    ]


@contextlib.contextmanager
def _hide_loaded_tensors(model: nn.Module) -> Iterator[None]:
    """Replace the parameters and persistent buffers by meta tensors, which ignore any write."""
    # An entry is a module's dictionary of parameters or of buffers, a name in it, and its tensor.
    hidden: list[tuple[dict[str, Any], str, Tensor]] = []
    for module in model.modules():
        # This mark was set during construction, when nothing was really initialized.
        vars(module).pop("_is_hf_initialized", None)
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    hidden.append((tensors, name, tensor))

    for owner, name, tensor in hidden:
        owner[name] = nn.Parameter(torch.empty(tensor.shape, device="meta"), requires_grad=False)
    try:
        yield
    finally:
        for owner, name, tensor in hidden:
            owner[name] = tensor


def _finish_construction(model: PreTrainedModel, shims: Shims) -> None:
    """Do what transformers 5 expects of a constructor, and an old one leaves undone."""
    # Inner models go first, because an outer model's `post_init` collects their settings.
    for module in reversed(list(model.modules())):
        if not isinstance(module, PreTrainedModel):
            continue
        has_run_post_init = hasattr(module, "all_tied_weights_keys")
        if not has_run_post_init and shims.apply("post_init"):
            module.post_init()
    if not hasattr(model, "prepare_inputs_for_generation") and shims.apply("model methods"):
        type(model).prepare_inputs_for_generation = GenerationMixin.prepare_inputs_for_generation
    declare_ties(model, shims)


def _cast_hard_coded_dtypes(model: nn.Module, dtype: torch.dtype, shims: Shims) -> None:
    """Cast to `dtype` the tensors for which the code hard-codes another 16-bit type.

    A hard-coded float32 is taken to be deliberate, and stays.
    """
    unwanted = {torch.float16, torch.bfloat16} - {dtype}
    for module in model.modules():
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(tensor.dtype in unwanted for tensor in tensors) and shims.apply("parameter dtype"):
            _cast_module(module, unwanted, dtype)


def _cast_module(module: nn.Module, unwanted: set[torch.dtype], dtype: torch.dtype) -> None:
    has_dtype_attribute = False
    attributes = vars(module)
    for name, value in attributes.items():
        if isinstance(value, torch.dtype) and value in unwanted:
            attributes[name] = dtype
            has_dtype_attribute = True

    for parameter in module.parameters(recurse=False):
        if parameter.dtype in unwanted:
            parameter.data = parameter.data.to(dtype)

    # A module that knows its output dtype narrows its tables itself, after computing them. Its
    # buffers get float32, because bfloat16 cannot count positions past 256.
    buffer_dtype = dtype
    if has_dtype_attribute and dtype == torch.bfloat16:
        buffer_dtype = torch.float32
    for buffer in module.buffers(recurse=False):
        if buffer.dtype in unwanted:
            buffer.data = buffer.data.to(buffer_dtype)


def _restore_removed_methods(
    model_class: type[PreTrainedModel], code: CustomCode, shims: Shims
) -> None:
    """Give a class those removed methods of `PreTrainedModel` that the code calls."""
    for name, method in _REMOVED_METHODS.items():
        is_missing = f"self.{name}(" in code.source and not hasattr(model_class, name)
        if is_missing and shims.apply("model methods"):
            setattr(model_class, name, method)


def _get_head_mask(
    self: PreTrainedModel, head_mask: None, num_layers: int, *_: object, **__: object
) -> list[None]:
    return [None] * num_layers


def _invert_attention_mask(self: PreTrainedModel, mask: Tensor) -> Tensor:
    """Turn a mask of ones and zeros into a 4-D mask to add to attention scores."""
    mask = mask[:, None] if mask.dim() == 3 else mask[:, None, None]
    return (1 - mask.to(self.dtype)) * torch.finfo(self.dtype).min


_REMOVED_METHODS = {
    "get_head_mask": _get_head_mask,
    "invert_attention_mask": _invert_attention_mask,
    "warn_if_padding_and_no_attention_mask": lambda *_: None,
}
