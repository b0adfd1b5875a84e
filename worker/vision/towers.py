"""This module loads a multimodal model's vision tower, around the language model that is served.

The result is the checkpoint's whole model. Its forward shows what the language model is given for
an image, and is also the reference for the start-up check.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.introspection import find_lm_head, is_linear
from worker.loading.model import LoadedModel, build_model, build_skeleton, read_model_weights
from worker.loading.weight_loader import copy_out_of_mapped_files
from worker.loading.wrappers import find_towers, set_submodule
from worker.options import format_size
from worker.quantization.factory import NativeMatrixFactory
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.policy import WeightFormat
from worker.vision.cpu_layers import speed_up

_INT8_BYTES = 1.04


class _CapturedError(Exception):
    """This ends the wrapper's forward when it calls the language model."""


class _LanguageModelProxy(nn.Module):
    """This stands for the served language model. It can record its inputs and not run it."""

    def __init__(self, served: Any) -> None:
        super().__init__()
        # It is no submodule, so that nothing done to the wrapper reaches it.
        vars(self)["served"] = served
        self.captured: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["served"], name)

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return self._look_up

    def forward(self, **arguments: Any) -> Any:
        if self.captured is None:
            return self.served(**arguments)
        self.captured |= arguments
        raise _CapturedError

    def _look_up(self, token_ids: Tensor) -> Tensor:
        if self.captured is not None:
            self.captured["looked_up_ids"] = token_ids
        embeds: Tensor = self.served.get_input_embeddings()(token_ids)
        return embeds


class VisionTowers:
    """This holds the towers. They use the served model's embedding, so they run within a turn."""

    def __init__(self, checkpoint: Checkpoint, loaded: LoadedModel, max_bytes: int) -> None:
        """Raise LoadError if the towers would take more than `max_bytes`."""
        classes = ModelClasses(checkpoint, trusted=False, auto_class="AutoModelForImageTextToText")
        self.config = classes.config
        self._device = loaded.plan.device_of("")
        # A CPU computes faster in float32 than in 16 bits.
        self._dtype = torch.float32 if self._device.type == "cpu" else loaded.plan.activation_dtype
        kernels = loaded.kernels if loaded.plan.weight_format.is_quantized else None

        skeleton: Any = build_skeleton(classes)
        tower_names = [name for name in find_towers(skeleton) if "audio" not in name]
        towers = [skeleton.get_submodule(name) for name in tower_names]
        num_weights = sum(weight.numel() for tower in towers for weight in tower.parameters())
        self.nbytes = int(num_weights * (_INT8_BYTES if kernels else self._dtype.itemsize))
        if self.nbytes > max_bytes:
            raise LoadError(f"its towers take {format_size(self.nbytes)}, which do not fit")

        weights = read_model_weights(classes, skeleton)
        decoder_name = _name_of(skeleton, skeleton.get_decoder())
        lm_head_name = _name_of(skeleton, skeleton.get_output_embeddings())
        left_out = {decoder_name, lm_head_name, *find_towers(skeleton)} - set(tower_names)
        classes.model_class = _without_modules(classes.model_class, left_out)
        self.model: Any = build_model(classes, self._dtype, weights, lambda _: None)
        _convert_weights(self.model, NativeMatrixFactory(kernels) if kernels else None)
        if self._device.type != "cpu":
            self.model.to(self._device)
        self._towers = [self.model.get_submodule(name) for name in tower_names]
        for tower in self._towers:
            tower.forward = partial(_one_tile_at_a_time, tower.forward)
        self._blocks = [block for tower in self._towers for block in _blocks_of(tower)]
        if kernels:
            speed_up(self._blocks, kernels)

        served: Any = loaded.model
        self.language_model = _LanguageModelProxy(served.get_decoder())
        set_submodule(self.model, decoder_name, self.language_model)
        self._lm_head_name = lm_head_name
        self._lm_head = find_lm_head(served)

    def language_model_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that the language model would get, and `looked_up_ids`."""
        captured = self.language_model.captured = {}
        try:
            self.model(**self._on_device(inputs), use_cache=False)
        except _CapturedError:
            return captured
        finally:
            self.language_model.captured = None
        raise ValueError("its forward does not call the language model")

    def own_logits(self, inputs: dict[str, Any], num_positions: int) -> Tensor:
        """Return the last logits of the checkpoint's own forward."""
        set_submodule(self.model, self._lm_head_name, self._lm_head)
        try:
            output = self.model(
                **self._on_device(inputs), use_cache=False, logits_to_keep=num_positions
            )
        finally:
            set_submodule(self.model, self._lm_head_name, None)
        logits: Tensor = output.logits[0, -num_positions:].float().cpu()
        return logits

    @contextmanager
    def blocks_skipped(self) -> Iterator[None]:
        """Skip the towers' transformer blocks, for a quick check of all that comes after them."""
        for block in self._blocks:
            block.forward = _first_argument
        try:
            yield
        finally:
            for block in self._blocks:
                del block.forward

    @contextmanager
    def first_outputs_repeated(self) -> Iterator[None]:
        """Run each tower only once, for a caller that gives it the same image again."""
        forwards = [tower.forward for tower in self._towers]
        for tower in self._towers:
            tower.forward = partial(_run_once, tower.forward, [])
        try:
            yield
        finally:
            for tower, forward in zip(self._towers, forwards, strict=True):
                tower.forward = forward

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        moved = {}
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                value = value.to(self._device, self._dtype if value.is_floating_point() else None)
            moved[name] = value
        return moved


def _blocks_of(tower: nn.Module) -> Iterator[nn.Module]:
    for name, module in tower.named_modules():
        if isinstance(module, nn.ModuleList) and name.endswith(("layers", "blocks")):
            yield from module


def _run_once(forward: Callable[..., Any], kept: list[Any], *arguments: Any, **options: Any) -> Any:
    if not kept:
        kept.append(forward(*arguments, **options))
    return copy.copy(kept[0])  # A wrapper assigns to the fields of its tower's output.


def _first_argument(*arguments: Any, **options: Any) -> Any:
    return arguments[0] if arguments else options["hidden_states"]


def _one_tile_at_a_time(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Run a batch of tiles singly, so that no operation is long enough to stall other streams."""
    pixels = options.get("pixel_values")
    if arguments or not isinstance(pixels, Tensor) or pixels.dim() != 4 or len(pixels) == 1:
        return forward(*arguments, **options)
    outputs = []
    for index in range(len(pixels)):
        own_options = dict(options)
        for name, value in options.items():
            if isinstance(value, Tensor) and value.shape[:1] == pixels.shape[:1]:
                own_options[name] = value[index : index + 1]
        outputs.append(forward(**own_options))
    joined = {name: _concatenate([output[name] for output in outputs]) for name in outputs[0]}
    return type(outputs[0])(**joined)


def _concatenate(values: list[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    return tuple(map(torch.cat, zip(*values, strict=True)))  # It has each layer's hidden states.


def _without_modules(wrapper_class: Any, names: set[str]) -> type:
    class TowersOnly(wrapper_class):  # type: ignore[misc]
        def __init__(self, config: object) -> None:
            super().__init__(config)
            for name in names:
                set_submodule(self, name, None)
            self.all_tied_weights_keys: dict[str, str] = {}
            self._keys_to_ignore_on_load_unexpected = {".*"}

        def tie_weights(self, *arguments: object, **options: object) -> None:
            """Do nothing, since the embedding and the lm_head are gone."""

    # transformers looks up how to rename a checkpoint's weights by these.
    TowersOnly.__name__ = wrapper_class.__name__
    TowersOnly.__module__ = wrapper_class.__module__
    return TowersOnly


def _convert_weights(model: nn.Module, int8_factory: NativeMatrixFactory | None) -> None:
    """Give the linear layers floats, or int8 in the C kernels, whatever the checkpoint had."""
    for name, module in model.named_modules():
        for key, weight in module._parameters.items():
            if isinstance(weight, PackedTensor):
                module._parameters[key] = nn.Parameter(weight.unpack(), requires_grad=False)
        if int8_factory and is_linear(module):
            weight = module.get_parameter("weight")
            matrix = int8_factory.create(name, weight, WeightFormat.INT8, transposed=False)
            packed: Any = PackedTensor(matrix, weight.dtype, transposed=False)
            module._parameters["weight"] = packed
    copy_out_of_mapped_files(model, widen_to_float32=False)


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)
