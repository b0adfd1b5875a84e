"""The parts that a decoder is made of. layers.py says what each one computes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, TypeVar, cast

import numpy as np
from torch import Tensor

from worker.engine.step import Chunk
from worker.kernels.library import Floats
from worker.runners.adapters import Adapters
from worker.runners.fused.positions import Rotary

T = TypeVar("T")
P = TypeVar("P")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class UnsupportedError(Exception):
    """Why the fused runner cannot serve a model."""


@dataclass(frozen=True, eq=False)
class Projection:
    name: str  # of its weight in the model
    index: int | None  # if that weight is a stack of experts
    inputs: int
    outputs: int
    weight: Tensor  # [outputs, inputs], unless it has a way of its `own`
    bias: Tensor | None
    own: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Vector:
    name: str
    values: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    name: str  # of its module
    span: int  # values that are normed together; the weight may cover several spans
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool
    offset: float = 0.0  # what `weight` has beyond the module's own


@dataclass(frozen=True)
class Heads:
    """In the projected row, KV head h has its queries at `h * q_stride`, its key at
    `k_offset + h * kv_stride` and its value at `v_offset + h * kv_stride`."""

    count: int
    kv_count: int
    dim: int
    q_stride: int
    k_offset: int
    v_offset: int
    kv_stride: int

    @property
    def group(self) -> int:
        return self.count // self.kv_count


@dataclass(frozen=True, eq=False)
class Attention:
    qkv: tuple[Projection, ...]  # their outputs lie side by side
    out: Projection
    heads: Heads
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rotary: Rotary | None = None
    slopes: Tensor | None = None  # ALiBi
    clip: float = 0.0  # of the projected row
    cap: float = 0.0  # soft, of the scores
    window: int = 0  # keys that a query sees, itself included; 0 for all


@dataclass(frozen=True, eq=False)
class Dense:
    up: tuple[Projection, ...]  # their outputs lie side by side
    down: Projection
    activation: Activation
    activated: int | None  # which half of them gates the other; None if all are activated


@dataclass(frozen=True, eq=False)
class Experts:
    router: Projection
    each: tuple[Dense, ...]
    chosen: int
    sigmoid: bool  # else softmax
    normalised: bool  # over the chosen
    bias: Vector | None = None  # on the scores, only for choosing
    scale: float = 1.0
    shared_gate: Projection | None = None  # through a sigmoid, on the layer's `dense`


@dataclass(frozen=True, eq=False)
class Branch:
    """Around a part: `stream += scale * after(part(before(stream)))`."""

    before: Norm | None
    after: Norm | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    around_attention: Branch
    dense: Dense | None  # beside experts, the shared one
    experts: Experts | None
    around_feed_forward: Branch
    parallel: bool  # both branches read the layer's input


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Projection  # a row for each token
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Projection
    embedding_scale: float = 1.0
    positions: Projection | None = None  # learned
    first_position: int = 0  # its row
    first_norm: Norm | None = None
    final_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    adapters: Adapters | None = None

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @cached_property
    def rotaries(self) -> dict[Rotary, int]:
        """Where each one's cosines, and then its sines, start in a row of `angles`."""
        used = [r for r in dict.fromkeys(layer.attention.rotary for layer in self.layers) if r]
        return dict(zip(used, accumulate((r.dim for r in used), initial=0), strict=False))

    def adapted(self, ids: list[int]) -> AbstractContextManager[None]:
        return self.adapters.applied(ids) if self.adapters else nullcontext()

    def angles(self, chunks: list[Chunk]) -> Floats:
        none = np.empty((sum(chunk.size for chunk in chunks), 0), np.float32)
        return np.concatenate([none, *(rotary.angles(chunks) for rotary in self.rotaries)], 1)


def with_each(whole: T, kind: type[P], change: Callable[[P], P]) -> T:
    """A copy of some parts, with `change` of each part of one kind."""
    if isinstance(whole, kind):
        return cast(T, change(whole))
    if isinstance(whole, tuple):
        return cast(T, tuple(with_each(part, kind, change) for part in whole))
    parts = {name: with_each(part, kind, change) for name, part in _parts(whole, kind).items()}
    return cast(T, replace(cast(Any, whole), **parts)) if parts else whole


def each(whole: object, kind: type[P]) -> list[P]:
    if isinstance(whole, kind):
        return [whole]
    parts = whole if isinstance(whole, tuple) else _parts(whole, kind).values()
    return [found for part in parts for found in each(part, kind)]


_COMPOSITES = (Decoder, Layer, Attention, Branch, Dense, Experts)
_IN_FEED_FORWARD = (Dense, Projection, Vector)


def _parts(whole: object, kind: type) -> dict[str, object]:
    """Return the fields that may hold a part of this kind. A model has thousands of experts."""
    if not isinstance(whole, _COMPOSITES):
        return {}
    if isinstance(whole, Experts) and kind not in _IN_FEED_FORWARD:
        return {}
    if isinstance(whole, Dense) and kind is not Projection:
        return {}
    values = {field.name: getattr(whole, field.name) for field in fields(whole)}
    holders = (kind, tuple, *_COMPOSITES)
    return {name: value for name, value in values.items() if isinstance(value, holders)}


def describe(d: Decoder) -> str:
    """The parts, for people."""
    attentions, experts = each(d, Attention), each(d, Experts)
    features = {
        **{"LayerNorm" if norm.centred else "RMSNorm": True for norm in each(d, Norm)},
        **{
            f"{'' if p.activated is None else 'gated '}{p.activation}": True for p in each(d, Dense)
        },
        **{f"{r.settings['rope_type']} rotary".removeprefix("default "): True for r in d.rotaries},
        "learned positions": d.positions is not None,
        "ALiBi": any(a.slopes is not None for a in attentions),
        "parallel residual": any(layer.parallel for layer in d.layers),
        "query and key norms": any(a.q_norm for a in attentions),
        "caps": bool(d.logit_cap) or any(a.cap or a.clip for a in attentions),
        **{f"a window of {a.window}": True for a in attentions if a.window},
        **{f"{e.chosen} of {len(e.each)} experts": True for e in experts},
    }
    return f"{len(d.layers)} layers: {', '.join(name for name in features if features[name])}"
