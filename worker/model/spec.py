"""The parts that a decoder is made of. layers.py says what each one computes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, TypeVar, cast

import numpy as np
from torch import Tensor

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.kernels.library import Floats
from worker.lora.layers import LoRAManager
from worker.model.rope import Rotary

T = TypeVar("T")
P = TypeVar("P")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class UnsupportedError(Exception):
    """Why the fused runner cannot serve a model."""


@dataclass(frozen=True, eq=False)
class Projection:
    name: str  # of its weight in the model
    expert_index: int | None  # if that weight is a stack of experts
    in_features: int
    out_features: int
    weight: Tensor  # [outputs, inputs], unless it has a way of its `own`
    bias: Tensor | None
    forward: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Vector:
    name: str
    values: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    name: str  # of its module
    group_size: int  # values that are normed together; the weight may cover several spans
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    subtract_mean: bool
    offset: float = 0.0  # what `weight` has beyond the module's own


@dataclass(frozen=True)
class Heads:
    """In the projected row, KV head h has its queries at `h * q_stride`, its key at
    `k_offset + h * kv_stride` and its value at `v_offset + h * kv_stride`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    q_stride: int
    k_offset: int
    v_offset: int
    kv_stride: int

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True, eq=False)
class Attention:
    qkv: tuple[Projection, ...]  # their outputs lie side by side
    out: Projection
    heads: Heads
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rotary: Rotary | None = None
    alibi_slopes: Tensor | None = None  # ALiBi
    clip_qkv: float = 0.0  # of the projected row
    softcap: float = 0.0  # soft, of the scores
    sliding_window: int = 0  # keys that a query sees, itself included; 0 for all


@dataclass(frozen=True, eq=False)
class MLP:
    up: tuple[Projection, ...]  # their outputs lie side by side
    down: Projection
    activation: Activation
    gate_half: int | None  # which half of them gates the other; None if all are activated


@dataclass(frozen=True, eq=False)
class MoE:
    router: Projection
    experts: tuple[MLP, ...]
    top_k: int
    sigmoid: bool  # else softmax
    renormalize: bool  # over the chosen
    bias: Vector | None = None  # on the scores, only for choosing
    scale: float = 1.0
    shared_gate: Projection | None = None  # through a sigmoid, on the layer's `dense`


@dataclass(frozen=True, eq=False)
class Residual:
    """Around a part: `stream += scale * after(part(before(stream)))`."""

    pre_norm: Norm | None
    post_norm: Norm | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    mixer: Attention
    mixer_residual: Residual
    mlp: MLP | None  # beside experts, the shared one
    moe: MoE | None
    feed_forward_residual: Residual
    parallel: bool  # both branches read the layer's input


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Projection  # a row for each token
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    lm_head: Projection
    embedding_scale: float = 1.0
    position_embedding: Projection | None = None  # learned
    first_position: int = 0  # its row
    embedding_norm: Norm | None = None
    final_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    adapters: LoRAManager | None = None

    @property
    def hidden_size(self) -> int:
        return self.embedding.in_features

    @cached_property
    def rotaries(self) -> dict[Rotary, int]:
        """Where each one's cosines, and then its sines, start in a row of `angles`."""
        used = [r for r in dict.fromkeys(layer.mixer.rotary for layer in self.layers) if r]
        return dict(zip(used, accumulate((r.dim for r in used), initial=0), strict=False))

    def adapted(self, ids: list[int]) -> AbstractContextManager[None]:
        return self.adapters.applied(ids) if self.adapters else nullcontext()

    def prompt_angles(self, start: int, end: int) -> Floats:
        """Return the angles of the positions from `start` on, in a prompt of `end` tokens."""
        return self.angles([Chunk(Sequence([0] * end, prompt_length=end), start, end)])

    def angles(self, chunks: list[Chunk]) -> Floats:
        none = np.empty((sum(chunk.size for chunk in chunks), 0), np.float32)
        return np.concatenate([none, *(rotary.angles(chunks) for rotary in self.rotaries)], 1)


def map_parts(whole: T, kind: type[P], change: Callable[[P], P]) -> T:
    """A copy of some parts, with `change` of each part of one kind."""
    if isinstance(whole, kind):
        return cast(T, change(whole))
    if isinstance(whole, tuple):
        return cast(T, tuple(map_parts(part, kind, change) for part in whole))
    parts = {name: map_parts(part, kind, change) for name, part in _parts(whole, kind).items()}
    return cast(T, replace(cast(Any, whole), **parts)) if parts else whole


def find_parts(whole: object, kind: type[P]) -> list[P]:
    if isinstance(whole, kind):
        return [whole]
    parts = whole if isinstance(whole, tuple) else _parts(whole, kind).values()
    return [found for part in parts for found in find_parts(part, kind)]


_COMPOSITES = (Decoder, Layer, Attention, Residual, MLP, MoE)
_IN_FEED_FORWARD = (MLP, Projection, Vector)


def _parts(whole: object, kind: type) -> dict[str, object]:
    """Return the fields that may hold a part of this kind. A model has thousands of experts."""
    if not isinstance(whole, _COMPOSITES):
        return {}
    if isinstance(whole, MoE) and kind not in _IN_FEED_FORWARD:
        return {}
    if isinstance(whole, MLP) and kind is not Projection:
        return {}
    values = {field.name: getattr(whole, field.name) for field in fields(whole)}
    holders = (kind, tuple, *_COMPOSITES)
    return {name: value for name, value in values.items() if isinstance(value, holders)}


def describe(d: Decoder) -> str:
    """The parts, for people."""
    attentions, experts = find_parts(d, Attention), find_parts(d, MoE)
    features = {
        **{"LayerNorm" if norm.subtract_mean else "RMSNorm": True for norm in find_parts(d, Norm)},
        **{
            f"{'' if p.gate_half is None else 'gated '}{p.activation}": True
            for p in find_parts(d, MLP)
        },
        **{
            f"{r.parameters['rope_type']} rotary".removeprefix("default "): True for r in d.rotaries
        },
        "learned positions": d.position_embedding is not None,
        "ALiBi": any(a.alibi_slopes is not None for a in attentions),
        "parallel residual": any(layer.parallel for layer in d.layers),
        "query and key norms": any(a.q_norm for a in attentions),
        "caps": bool(d.logit_softcap) or any(a.softcap or a.clip_qkv for a in attentions),
        **{f"a window of {a.sliding_window}": True for a in attentions if a.sliding_window},
        **{f"{e.top_k} of {len(e.experts)} experts": True for e in experts},
    }
    return f"{len(d.layers)} layers: {', '.join(name for name in features if features[name])}"
