"""These parts of a decoder spec describe softmax attention, which keeps a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from worker.model.rope import Rotary
from worker.model.spec.weights import Norm, Projection, Vector
from worker.rope_regime import PositionSpan
from worker.sampling.params import FloatArray


@dataclass(frozen=True)
class Heads:
    """This gives the numbers of attention heads, and where they lie in the QKV projection's output.

    KV head h has its queries at `h * q_stride`, its key at `k_offset + h * kv_stride`, and its
    value at `v_offset + h * kv_stride`. The two offsets are equal if one projection gives both.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    q_stride: int
    k_offset: int
    v_offset: int
    kv_stride: int
    q_gap: int = 0  # Each query is followed by this many other values, such as its output gate.

    @property
    def group_size(self) -> int:
        """Return how many query heads share one KV head."""
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True)
class OutputGate:
    """An output gate multiplies each head's result by an activation of more projected values.

    Head h has its gate at `offset + h * stride` in the QKV projections' output.
    """

    offset: int
    stride: int
    size: int  # This is 1 for one gate for each head, or head_dim for one for each channel.
    softplus: bool = False  # The activation is a softplus, and otherwise a sigmoid.


@dataclass(frozen=True)
class QueryScale:
    """This multiplies each query by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int

    dim: ClassVar[int] = 1  # It takes this many columns beside the angles of the RoPEs.

    def angles(self, spans: Sequence[PositionSpan]) -> FloatArray:
        """Return a row for each position, which holds only its factor."""
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
        factors = 1 + self.beta * np.log1p(positions // self.period)
        return np.asarray(factors[:, None], np.float32)


@dataclass(frozen=True, eq=False)
class Attention:
    """This is causal self-attention, with grouped queries."""

    qkv: tuple[Projection, ...]  # The outputs of these one to four projections are concatenated.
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
    v_norm: Norm | None = None
    gate: OutputGate | None = None
    sinks: Vector | None = None  # Each head has one more score in its softmax, with no value.
    query_scale: QueryScale | None = None
    # With KV sharing, the layer projects only queries, and reads the cache of this earlier layer.
    kv_source: int | None = None


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """This is multi-head latent attention (MLA), as in DeepSeek.

    A token's keys and values are all projected from one latent vector. Each key also ends in a
    rotary part, which all heads share. Only the latent and that rotary key are cached.
    """

    # The first projection gives the queries or their low-rank form. The second gives the latent,
    # followed by the rotary key.
    down: tuple[Projection, Projection]
    q_norm: Norm | None
    q_up: Projection | None  # Each query has its rotary part last.
    kv_norm: Norm
    kv_up: Projection  # For each head, this gives the key's other part and then the value.
    out: Projection
    num_heads: int
    rotary: Rotary
    scale: float

    @property
    def rank(self) -> int:
        """Return the size of the latent."""
        return self.kv_up.in_features

    @property
    def value_dim(self) -> int:
        return self.out.in_features // self.num_heads

    @property
    def nope_dim(self) -> int:
        """Return the size of the part of a query or a key that is not rotated."""
        return self.kv_up.out_features // self.num_heads - self.value_dim

    @cached_property
    def expanded(self) -> Attention:
        """Return the multi-head attention that the model's own code runs, after `kv_up`."""
        head_dim = self.nope_dim + self.rotary.dim
        heads = replace(
            self.absorbed.heads, num_kv_heads=self.num_heads, head_dim=head_dim, q_stride=head_dim
        )
        return replace(self.absorbed, heads=heads)

    @cached_property
    def absorbed(self) -> Attention:
        """Return the multi-query attention that remains once `kv_up` has been absorbed.

        The keys' half of `kv_up` can be applied to the queries, and the values' half to the
        results. Every head then attends to the cached vectors directly, as both keys and values.
        """
        head_dim = self.rank + self.rotary.dim
        heads = Heads(
            num_heads=self.num_heads,
            num_kv_heads=1,
            head_dim=head_dim,
            q_stride=self.num_heads * head_dim,
            k_offset=0,
            v_offset=0,
            kv_stride=0,
        )
        return Attention(self.down, self.out, heads, self.scale, rotary=self.rotary)
