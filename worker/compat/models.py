"""Model classes as transformers 4 built and loaded them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization

from worker.compat.imports import CustomCode
from worker.compat.load_hooks import has_load_hooks, read_through_hooks
from worker.compat.shims import Shims


def adapt_model_class(cls: Any, code: CustomCode, shims: Shims) -> Any:
    """A subclass that today's `from_pretrained` loads correctly."""
    for own in code.subclasses(PreTrainedModel):
        _adapt_in_place(own, code, shims)

    class Adapted(cls):  # type: ignore[misc]
        _auto_class = "AutoModelForCausalLM"  # what marks a class as custom code

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            dtype = torch.get_default_dtype()
            with code.waiver.explaining():
                super().__init__(config, *args, **kwargs)
            _finish_construction(self, shims)
            _cast_parameters(self, dtype, shims)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with code.waiver.explaining():
                return super().__call__(*args, **kwargs)

        @classmethod
        def get_init_context(cls, *args: Any, **kwargs: Any) -> list[Any]:
            contexts: list[Any] = super().get_init_context(*args, **kwargs)
            if "register_buffer" in code.source or "torch.arange" in code.source:
                return _with_real_tensors(contexts) if shims.apply("buffers") else contexts
            return contexts

        @staticmethod
        def _load_pretrained_model(model: Any, weights: Any, *args: Any) -> Any:
            if has_load_hooks(model, code) and shims.apply("load hooks"):
                weights = read_through_hooks(model, weights, code)
            return cls._load_pretrained_model(model, weights, *args)

        def _move_missing_keys_from_meta_to_device(self, *args: Any, **kwargs: Any) -> None:
            computed = {name: b for name, b in self.named_buffers() if not b.is_meta}
            super()._move_missing_keys_from_meta_to_device(*args, **kwargs)
            for name, buffer in computed.items():  # the call above blanks those not loaded
                blank = self.get_buffer(name)
                if blank is not buffer:
                    blank.copy_(buffer)

        def _initialize_missing_keys(self, *args: Any, **kwargs: Any) -> None:
            if not shims.apply("_init_weights"):
                super()._initialize_missing_keys(*args, **kwargs)
                return
            # Code for transformers 5 fills its buffers here. Older code has nothing to do, and
            # may well fail trying.
            modern = re.search(r"transformers(\.| import .*\b)initialization\b", code.source)
            harmless = () if modern else (Exception,)
            with _loaded_tensors_hidden(self), contextlib.suppress(*harmless):
                super()._initialize_missing_keys(*args, **kwargs)

    Adapted.__name__, Adapted.__qualname__ = cls.__name__, cls.__qualname__
    Adapted.__module__ = cls.__module__
    return Adapted


def _adapt_in_place(cls: Any, code: CustomCode, shims: Shims) -> None:
    if isinstance(cls._tied_weights_keys, list | tuple | set) and shims.apply("tied weights"):
        cls._lists_ties = bool(cls._tied_weights_keys)
        cls._tied_weights_keys = None  # _finish_construction works them out
    tie = vars(cls).get("tie_weights")
    if tie and tie.__code__.co_argcount == 1 and shims.apply("tied weights"):
        cls.tie_weights = _accepting_arguments(tie)
    for name, method in _REMOVED_METHODS.items():
        if f"self.{name}(" in code.source and not hasattr(cls, name):  # noqa: SIM102
            if shims.apply("model methods"):
                setattr(cls, name, method)


def _accepting_arguments(tie: Any) -> Any:
    def tie_weights(self: Any, missing_keys: set[str] | None = None, **_: object) -> None:
        tie(self)
        if missing_keys:
            missing_keys -= self.all_tied_weights_keys.keys()

    return tie_weights


def _with_real_tensors(contexts: list[Any]) -> list[Any]:
    """Parameters stay on the meta device; whatever else the constructor computes is real."""
    real = [context for context in contexts if not isinstance(context, torch.device)]
    return [*real, initialization.no_init_weights(), init_empty_weights(include_buffers=False)]


@contextlib.contextmanager
def _loaded_tensors_hidden(model: nn.Module) -> Iterator[None]:
    hidden: list[tuple[Any, str, Tensor]] = [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)  # from construction, when nothing was set
    for table, name, tensor in hidden:
        table[name] = nn.Parameter(torch.empty(tensor.shape, device="meta"), requires_grad=False)
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor


def _finish_construction(model: Any, shims: Shims) -> None:
    inner_first = [m for m in reversed(list(model.modules())) if isinstance(m, PreTrainedModel)]
    for module in inner_first:
        if not hasattr(module, "all_tied_weights_keys") and shims.apply("post_init"):
            module.post_init()
    if not hasattr(model, "prepare_inputs_for_generation") and shims.apply("model methods"):
        type(model).prepare_inputs_for_generation = GenerationMixin.prepare_inputs_for_generation
    declared = model.all_tied_weights_keys
    ties = declared or _old_ties(model)
    ties = {k: v for k, v in _shared_parameters(model).items() if k not in ties.values()} | ties
    if ties != declared and shims.apply("tied weights"):
        model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def _shared_parameters(model: nn.Module) -> dict[str, str]:
    """transformers 4 loaded in place, so whatever the constructor had shared stayed shared."""
    first: dict[object, str] = {}
    sources = {
        name: first.setdefault((p.untyped_storage(), p.storage_offset(), p.shape, p.stride()), name)
        for name, p in model.named_parameters(remove_duplicate=False)
    }
    return {name: source for name, source in sources.items() if name != source}


def _old_ties(model: Any) -> dict[str, str]:
    """transformers 4 tied the head of any model that listed it, or had a getter for it."""
    own_getter = type(model).get_output_embeddings is not PreTrainedModel.get_output_embeddings
    ties = own_getter or getattr(model, "_lists_ties", False)
    if not ties or not getattr(model.config, "tie_word_embeddings", False):
        return {}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head is embedding:
        return {}
    names = {module: name for name, module in model.named_modules()}
    return {f"{names[head]}.weight": f"{names[embedding]}.weight"}


def _cast_parameters(model: nn.Module, dtype: torch.dtype, shims: Shims) -> None:
    """Half precision that is written into the code. float32 is taken as meant."""
    wrong = {torch.float16, torch.bfloat16} - {dtype}
    for module in model.modules():
        settings = [k for k, v in vars(module).items() if isinstance(v, torch.dtype) and v in wrong]
        parameters = [p for p in module.parameters(recurse=False) if p.dtype in wrong]
        buffers = [b for b in module.buffers(recurse=False) if b.dtype in wrong]
        if (parameters or buffers) and shims.apply("parameter dtype"):
            vars(module).update(dict.fromkeys(settings, dtype))
            for parameter in parameters:
                parameter.data = parameter.data.to(dtype)
            # A module that knows its output type narrows its tables itself, after working them
            # out: bfloat16 cannot count positions past 256.
            widen = settings and dtype == torch.bfloat16
            for buffer in buffers:
                buffer.data = buffer.data.to(torch.float32 if widen else dtype)


def _get_head_mask(self: Any, head_mask: None, layers: int, *_: object, **__: object) -> list[None]:
    return [None] * layers


def _invert_attention_mask(self: Any, mask: Tensor) -> Tensor:
    mask = mask[:, None] if mask.dim() == 3 else mask[:, None, None]
    return (1 - mask.to(self.dtype)) * torch.finfo(self.dtype).min


_REMOVED_METHODS = {
    "get_head_mask": _get_head_mask,
    "invert_attention_mask": _invert_attention_mask,
    "warn_if_padding_and_no_attention_mask": lambda *_: None,
}
