"""From a loaded model to a proven decoder over its weights."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import reduce

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.errors import summary
from worker.loading.anatomy import (
    CausalModel,
    declared_context,
    expert_stacks,
    find_head,
    is_linear,
    original_context,
)
from worker.loading.model import Loaded
from worker.runners.fused.decoder import (
    Decoder,
    Experts,
    Heads,
    Norm,
    Projection,
    UnsupportedError,
    Vector,
    each,
    with_each,
)
from worker.runners.fused.structure.proof import Prover
from worker.runners.fused.structure.reading import Reader
from worker.runners.fused.structure.settings import Settings
from worker.runners.fused.structure.twin import Twin
from worker.runners.generic.model_calls import ModelCalls

log = logging.getLogger(__name__)

_TOKENS = 7
_QUIET = 0.25  # below any cap or clip


def find_structure(
    loaded: Loaded, new_cache: Callable[[], object], text: list[int], context: int
) -> tuple[Decoder, str]:
    """The decoder and how far it was tried. Raises UnsupportedError, which says why not."""
    model = loaded.model
    try:
        settings = Settings(loaded.config)
        settings.whole._attn_implementation = model.config._attn_implementation
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):  # said before
            twin = Twin(model, settings)
        prover = Prover(twin, settings, ModelCalls(twin.model, new_cache), text[:_TOKENS])
        proposed = Reader(twin, settings, prover.short(_QUIET)).decoder()
        _require_placed(twin, proposed, has_towers=settings.whole is not settings.config)
        _require_scaled(proposed, context, original_context(settings.config))
        decoder, reach = prover.prove(proposed, context)
        settings.require_accounted(_numbers(decoder, settings))
        return _over(model, decoder), f"in every layer, on large values and at {reach} tokens"
    except UnsupportedError:
        raise
    except Exception as error:
        log.debug("Finding the structure failed", exc_info=True)
        raise UnsupportedError(f"its code cannot be followed ({summary(error)})") from error


def _require_scaled(decoder: Decoder, context: int, original: int | None) -> None:
    # Code may choose its angles by a prompt's length, once, which no step after a past shows.
    if original and original < context and not any(r.original_context for r in decoder.rotaries):
        raise UnsupportedError(
            f"it has no part for what changes past {original} tokens, "
            f"which --max-model-len {original} would avoid"
        )


def _require_placed(twin: Twin, decoder: Decoder, has_towers: bool) -> None:
    """Towers for images or sound lie outside the language model, and text does not reach them."""
    within = twin.layers_name.rpartition(".")[0] if has_towers else ""
    projections = each(decoder, Projection)
    placed = {p.name for p in projections} | {v.name for v in each(decoder, Vector)}
    placed |= {p.name.removesuffix("weight") + "bias" for p in projections if p.bias is not None}
    placed |= {f"{n.name}.{key}" for n in each(decoder, Norm) for key in ("weight", "bias")}
    for name, _ in twin.model.named_parameters():
        if name.startswith(within) and name not in placed:
            raise UnsupportedError(f"it has no place for {name}")


def _numbers(d: Decoder, settings: Settings) -> set[float]:
    """Those that a setting may be, and have shown in the parts."""
    sizes = {size for p in each(d, Projection) for size in (p.inputs, p.outputs)}
    sizes |= {size for heads in each(d, Heads) for size in astuple(heads)[:3]}
    sizes |= {e.chosen for e in each(d, Experts)} | {len(d.layers)}
    lengths = {declared_context(settings.config) or 0, original_context(settings.config) or 0}
    return {*sizes, *lengths, *(norm.epsilon for norm in each(d, Norm))}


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
            return replace(p, weight=weight, bias=None, own=module.forward)
        weight = weight if p.index is None else weight[p.index]
        transposed = isinstance(module, Conv1D) or expert_stacks(module).get(key)
        return replace(p, weight=weight.T if transposed else weight, bias=bias)

    def norm(n: Norm) -> Norm:
        own = getattr(find(n.name), "weight", None)
        weight = n.weight.to(_device_near(model, n.name)) if own is None else own.flatten()
        weight = weight.float() + n.offset if n.offset else weight
        bias = None if n.bias is None else tensor(f"{n.name}.bias").flatten()
        return replace(n, weight=weight, bias=bias)

    decoder = with_each(with_each(decoder, Projection, projection), Norm, norm)
    return with_each(decoder, Vector, lambda v: replace(v, values=tensor(v.name)))


def _device_near(model: nn.Module, name: str) -> torch.device:
    """Of a module without weights: that of the nearest one around it that has some."""
    weight = next(model.get_submodule(name).parameters(), None)
    return _device_near(model, name.rpartition(".")[0]) if weight is None else weight.device
