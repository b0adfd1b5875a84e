"""These dataclasses describe a decoder-only transformer, over the weights of a loaded model.

`tracing/` finds such a description, and `reference.py` defines what each part computes.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar, cast

import numpy as np
from torch import Tensor

from worker.lora.layers import LoRAManager
from worker.model.rope import Rotary, prompt_span
from worker.rope_regime import PositionSpan
from worker.sampling.params import FloatArray

RootT = TypeVar("RootT")
PartT = TypeVar("PartT")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class UnsupportedError(Exception):
    """The fused runner cannot serve a model. The message says why."""


@dataclass(frozen=True, eq=False)
class Projection:
    """A projection is a linear layer, or an embedding table."""

    name: str  # This is the name of its weight in the model.
    expert_index: int | None  # It is set if that weight is a stack of experts.
    in_features: int
    out_features: int
    weight: Tensor  # The shape is [out_features, in_features], unless `forward` is set.
    bias: Tensor | None
    # If this is set, it computes the layer in place of a plain matmul, as a LoRA layer does.
    forward: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Vector:
    """A vector is a parameter that belongs to no projection or norm."""

    name: str
    values: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm is a LayerNorm if it subtracts the mean, and otherwise an RMSNorm."""

    name: str  # This is the name of its module in the model.
    group_size: int  # This many values are normalized together. The weight may span several groups.
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    subtract_mean: bool
    offset: float = 0.0  # `weight` is the module's own plus this, which is 1 in Gemma.


@dataclass(frozen=True)
class Heads:
    """This gives the numbers of attention heads, and where they lie in the QKV projection's output.

    KV head h has its queries at `h * q_stride`, its key at `k_offset + h * kv_stride`, and its
    value at `v_offset + h * kv_stride`.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    q_stride: int
    k_offset: int
    v_offset: int
    kv_stride: int

    @property
    def group_size(self) -> int:
        """Return how many query heads share one KV head."""
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True, eq=False)
class Attention:
    """This is causal self-attention, with grouped queries."""

    qkv: tuple[Projection, ...]  # The outputs of these one to three projections are concatenated.
    out: Projection
    heads: Heads
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rotary: Rotary | None = None
    alibi_slopes: Tensor | None = None
    clip_qkv: float = 0.0  # Unless this is 0, the projections' outputs are clamped to it.
    softcap: float = 0.0  # Unless this is 0, the attention scores are soft-capped to it.
    sliding_window: int = 0  # A query sees this many keys, its own included. 0 means all of them.


# A mixer is the part of a layer that moves information between positions. This alias is the union
# of their classes, and attention is the only one so far. Code that depends on the kind of mixer
# matches on it and ends in `assert_never`, so mypy lists every place that a new member must reach.
Mixer: TypeAlias = Attention


@dataclass(frozen=True, eq=False)
class MLP:
    """This is a feed-forward network, with or without a gate."""

    up: tuple[Projection, ...]  # The outputs of these one or two projections are concatenated.
    down: Projection
    activation: Activation
    # This half of the output (0 or 1) is activated, and multiplies the other. None means no gate.
    gate_half: int | None


@dataclass(frozen=True, eq=False)
class MoE:
    """This is a mixture of experts, with its router."""

    router: Projection
    experts: tuple[MLP, ...]
    top_k: int
    sigmoid: bool  # The router's scores go through a sigmoid, and otherwise through a softmax.
    renormalize: bool  # The weights of the chosen experts are scaled to sum to 1.
    bias: Vector | None = None  # This is added to the scores only for choosing the experts.
    scale: float = 1.0
    shared_gate: Projection | None = None  # Its sigmoid scales the layer's shared expert.


@dataclass(frozen=True, eq=False)
class Residual:
    """A residual connection computes `x + scale * post_norm(sublayer(pre_norm(x)))`."""

    pre_norm: Norm | None
    post_norm: Norm | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    """A decoder layer is a mixer and a feed-forward sublayer, each in a residual connection."""

    mixer: Mixer
    mixer_residual: Residual
    mlp: MLP | None  # Beside a mixture of experts, this is the shared expert.
    moe: MoE | None
    feed_forward_residual: Residual
    parallel: bool  # Both sublayers read the layer's input, as in GPT-J.


@dataclass(frozen=True, eq=False)
class Decoder:
    """This is a whole model, from the embedding to the lm_head."""

    embedding: Projection  # Its weight has a row for each token.
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    lm_head: Projection
    embedding_scale: float = 1.0
    position_embedding: Projection | None = None  # These are learned absolute positions.
    first_position: int = 0  # Position 0 uses this row of them.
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
        """Return each distinct RoPE, with the column at which it starts in a row of `angles`."""
        offsets: dict[Rotary, int] = {}
        offset = 0
        for attention in find_parts(self.layers, Attention):
            if attention.rotary is not None and attention.rotary not in offsets:
                offsets[attention.rotary] = offset
                offset += attention.rotary.dim
        return offsets

    def activate_adapters(self, adapters: list[int]) -> AbstractContextManager[None]:
        """Return a context in which each row is computed with the LoRA adapter of its index."""
        return self.adapters.activate(adapters) if self.adapters else nullcontext()

    def angles(self, spans: Sequence[PositionSpan]) -> FloatArray:
        """Return a row for each position, with the angles of all the RoPEs side by side."""
        if not self.rotaries:
            num_positions = sum(span.end - span.start for span in spans)
            return np.empty((num_positions, 0), np.float32)
        return np.concatenate([rotary.angles(spans) for rotary in self.rotaries], 1)

    def prompt_angles(self, start: int, end: int) -> FloatArray:
        """Return the angles of the positions from `start` on, in a prompt of `end` tokens."""
        return self.angles([prompt_span(start, end)])


_Composite = Decoder | Layer | Attention | Residual | MLP | MoE


def find_parts(root: object, kind: type[PartT]) -> list[PartT]:
    """Return every part of one class within a part, or within a tuple of parts."""
    if isinstance(root, kind):
        return [root]
    children = root if isinstance(root, tuple) else _children(root, kind).values()
    found = []
    for child in children:
        found.extend(find_parts(child, kind))
    return found


def map_parts(root: RootT, kind: type[PartT], transform: Callable[[PartT], PartT]) -> RootT:
    """Return a copy of `root` in which every part of one class has been transformed."""
    if isinstance(root, kind):
        return cast(RootT, transform(root))
    if isinstance(root, tuple):
        return cast(RootT, tuple(map_parts(child, kind, transform) for child in root))
    changes = {}
    for name, child in _children(root, kind).items():
        changes[name] = map_parts(child, kind, transform)
    if not changes:
        return root
    return replace(root, **changes)  # type: ignore[type-var]


def _children(part: object, kind: type) -> dict[str, object]:
    """Return the fields of a part that may hold something of this class."""
    if not isinstance(part, _Composite):
        return {}
    # A model has thousands of experts, so they are searched only for what they can contain.
    if isinstance(part, MoE) and kind not in (MLP, Projection, Vector):
        return {}
    if isinstance(part, MLP) and kind is not Projection:
        return {}
    children = {}
    for field in fields(part):
        value = getattr(part, field.name)
        if isinstance(value, (kind, tuple, _Composite)):
            children[field.name] = value
    return children


def describe(decoder: Decoder) -> str:
    """Summarize the architecture for the log and for /info."""
    attentions = find_parts(decoder, Attention)
    features = []
    for norm in find_parts(decoder, Norm):
        features.append("LayerNorm" if norm.subtract_mean else "RMSNorm")
    for mlp in find_parts(decoder, MLP):
        features.append(mlp.activation if mlp.gate_half is None else f"gated {mlp.activation}")
    for rotary in decoder.rotaries:
        features.append(f"{rotary.parameters['rope_type']} rotary".removeprefix("default "))
    if decoder.position_embedding is not None:
        features.append("learned positions")
    if any(attention.alibi_slopes is not None for attention in attentions):
        features.append("ALiBi")
    if any(layer.parallel for layer in decoder.layers):
        features.append("parallel residual")
    if any(attention.q_norm for attention in attentions):
        features.append("query and key norms")
    attention_is_capped = any(attention.softcap or attention.clip_qkv for attention in attentions)
    if decoder.logit_softcap or attention_is_capped:
        features.append("caps")
    for attention in attentions:
        if attention.sliding_window:
            features.append(f"a window of {attention.sliding_window}")
    for moe in find_parts(decoder, MoE):
        features.append(f"{moe.top_k} of {len(moe.experts)} experts")
    distinct_features = dict.fromkeys(features)
    return f"{len(decoder.layers)} layers: {', '.join(distinct_features)}"
