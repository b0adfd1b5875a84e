"""From a loaded model to a proven decoder over its weights."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.errors import summary
from worker.loading.introspection import (
    CausalModel,
    declared_context,
    expert_stacks,
    find_embedding,
    find_head,
    has_custom_code,
    is_linear,
    original_context,
)
from worker.loading.model import LoadedModel
from worker.model.spec import (
    MLP,
    Decoder,
    Layer,
    Norm,
    Projection,
    UnsupportedError,
    Vector,
    find_parts,
    map_parts,
)
from worker.model.tracing.audit import Audit
from worker.model.tracing.config_values import ConfigValues
from worker.model.tracing.proof import Prover
from worker.model.tracing.reading import Reader
from worker.model.tracing.stepping import PROMPT, Stepper
from worker.model.tracing.tracing_model import TracingModel

log = logging.getLogger(__name__)

_QUIET = 0.25  # below any cap or clip


def find_structure(
    loaded: LoadedModel, new_cache: Callable[[], object], text: list[int], context: int
) -> tuple[Decoder, str]:
    """Return the decoder and how it was tried. UnsupportedError says why there is none."""
    try:
        decoder = prove_structure(loaded.model, loaded.config, new_cache, text, context)
        detail = f"in every kind of layer, on large values and at {context} tokens"
        return _over(loaded.model, decoder), detail
    except UnsupportedError:
        raise
    except Exception as error:
        log.debug("Finding the structure failed", exc_info=True)
        raise UnsupportedError(
            "its forward cannot be traced without its weights, as the search for its parts needs "
            f"({summary(error)})"
        ) from error


def prove_structure(
    model: CausalModel, config: Any, new_cache: Callable[[], object], text: list[int], context: int
) -> Decoder:
    """Return parts that are named after the model's weights. No weight is read."""
    settings = ConfigValues(config)
    twin = TracingModel(model, config, torch.float32)
    stepper = Stepper(twin, new_cache, text)
    quiet = stepper.short(_QUIET, PROMPT, "random", "taint")
    whole = Reader(twin, settings, quiet).decoder()
    _require_placed(twin, whole, has_towers=settings.whole is not settings.config)
    _require_scaled(whole, context, original_context(settings.config))
    stepper.learn_heads(whole)

    prover = Prover(stepper)
    decoder = replace(whole, layers=whole.layers[: twin.keep_one_of_each_kind()])
    decoder = prover.prove_short(decoder)
    audits = [Audit.of(stepper)]
    dtype = find_embedding(model).weight.dtype
    if dtype in (torch.float16, torch.bfloat16) and has_custom_code(model):
        narrow = Stepper(TracingModel(model, config, dtype), new_cache, text)
        narrow.twin.routers = twin.routers
        narrow.learn_heads(whole)
        audits.append(Audit.of(narrow))
        audits[0].require_same_arithmetic(audits[1], dtype)

    declared = declared_context(settings.config)
    untried = range(PROMPT + 1, context)
    thresholds = {rotary.original_context or 0 for rotary in decoder.rotaries}
    thresholds |= {threshold.length - 1 for threshold in audits[0].in_python}
    thresholds = {length for length in thresholds if length in untried}
    decoder = prover.prove_far(decoder, context, declared or context, thresholds)
    for audit in audits:
        audit.require_explained(decoder, untried, declared)

    whole = _with_options_of_each_kind(whole, decoder, twin.first_layers)
    prover.confirm(whole, quiet)
    return _with_repeated_blocks(twin, whole)


def _with_options_of_each_kind(whole: Decoder, proven: Decoder, first_layers: list[int]) -> Decoder:
    """Give each layer the cap, the clip and the window of the first layer of its kind."""
    layers = []
    for layer, first in zip(whole.layers, first_layers, strict=True):
        found = proven.layers[first].mixer
        attention = replace(
            layer.mixer,
            softcap=found.softcap,
            clip_qkv=found.clip_qkv,
            sliding_window=found.sliding_window,
        )
        layers.append(replace(layer, mixer=attention))
    return replace(whole, layers=tuple(layers))


def _require_scaled(decoder: Decoder, context: int, original: int | None) -> None:
    # Code may choose its angles by a prompt's length, once, which no step after a past shows.
    if original and original < context and not any(r.original_context for r in decoder.rotaries):
        raise UnsupportedError(
            f"it has no part for what changes past {original} tokens, "
            f"which --max-model-len {original} would avoid"
        )


def _require_placed(twin: TracingModel, decoder: Decoder, has_towers: bool) -> None:
    """Towers for images or sound lie outside the language model, and text does not reach them."""
    within = twin.layers_name.rpartition(".")[0] if has_towers else ""
    # The layers of a repeated MoE block share its original's parts, which need only one visit.
    repeated = {block.layer for block in twin.repeats}
    layers = [
        replace(layer, moe=None) if index in repeated else layer
        for index, layer in enumerate(decoder.layers)
    ]
    decoder = replace(decoder, layers=tuple(layers))
    projections = find_parts(decoder, Projection)
    placed = {p.name for p in projections} | {v.name for v in find_parts(decoder, Vector)}
    placed |= {p.name.removesuffix("weight") + "bias" for p in projections if p.bias is not None}
    placed |= {f"{n.name}.{key}" for n in find_parts(decoder, Norm) for key in ("weight", "bias")}
    repeats = tuple(f"{block.name}." for block in twin.repeats)
    for name, _ in twin.model.named_parameters():
        if name.startswith(within) and name not in placed and not name.startswith(repeats):
            raise UnsupportedError(f"it has no place for {name}")


def _with_repeated_blocks(twin: TracingModel, decoder: Decoder) -> Decoder:
    """A MoE block that was not traced has the parts of its original, under its own names."""
    layers = list(decoder.layers)
    for block, original in twin.repeats.items():
        layers[block.layer] = _renamed(layers[block.layer], original.name, block.name)
    return replace(decoder, layers=tuple(layers))


def _renamed(layer: Layer, old: str, new: str) -> Layer:
    def projection(p: Projection) -> Projection:
        name = new + p.name.removeprefix(old)
        return Projection(name, p.expert_index, p.in_features, p.out_features, p.weight, p.bias)

    def dense(part: MLP) -> MLP:
        up = tuple(map(projection, part.up))
        return MLP(up, projection(part.down), part.activation, part.gate_half)

    experts = layer.moe
    assert experts is not None
    bias = experts.bias
    experts = replace(
        experts,
        router=projection(experts.router),
        experts=tuple(map(dense, experts.experts)),
        bias=Vector(new + bias.name.removeprefix(old), bias.values) if bias else None,
        shared_gate=projection(experts.shared_gate) if experts.shared_gate else None,
    )
    return replace(layer, mlp=dense(layer.mlp) if layer.mlp else None, moe=experts)


def _over(model: CausalModel, decoder: Decoder) -> Decoder:
    """The same parts, with the real model's weights in place of the twin's."""
    head = find_head(model)

    def find(name: str) -> object:
        return reduce(getattr, name.split("."), model)

    def tensor(name: str) -> Tensor:
        if not isinstance(value := find(name), Tensor):
            raise UnsupportedError(f"it has no place for {name}")
        return value

    def projection(p: Projection) -> Projection:
        path, _, key = p.name.rpartition(".")
        module, weight = model.get_submodule(path), tensor(p.name)
        bias = None if p.bias is None else tensor(f"{path}.bias")
        if module is head and not is_linear(module):
            return replace(p, weight=weight, bias=None, forward=module.forward)
        weight = weight if p.expert_index is None else weight[p.expert_index]
        transposed = isinstance(module, Conv1D) or expert_stacks(module).get(key)
        return replace(p, weight=weight.T if transposed else weight, bias=bias)

    def norm(n: Norm) -> Norm:
        own = getattr(find(n.name), "weight", None)
        weight = n.weight.to(_device_near(model, n.name)) if own is None else own.flatten()
        weight = weight.float() + n.offset if n.offset else weight
        bias = None if n.bias is None else tensor(f"{n.name}.bias").flatten()
        return replace(n, weight=weight, bias=bias)

    decoder = map_parts(map_parts(decoder, Projection, projection), Norm, norm)
    return map_parts(decoder, Vector, lambda v: replace(v, values=tensor(v.name)))


def _device_near(model: nn.Module, name: str) -> torch.device:
    """Of a module without weights: that of the nearest one around it that has some."""
    weight = next(model.get_submodule(name).parameters(), None)
    return _device_near(model, name.rpartition(".")[0]) if weight is None else weight.device
