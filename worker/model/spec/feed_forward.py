"""These parts of a decoder spec describe MLPs and mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

from worker.model.spec.weights import Norm, Projection, Vector

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """This is gpt-oss's variant of a gated SiLU: `gate * sigmoid(alpha * gate) * (up + 1)`.

    Before that, `gate` is clamped to at most `limit`, and `up` to within `limit` of zero.
    """

    alpha: float
    limit: float


@dataclass(frozen=True, eq=False)
class MLP:
    """This is a feed-forward network, with or without a gate."""

    up: tuple[Projection, ...]  # The outputs of these one or two projections are concatenated.
    down: Projection
    activation: Activation
    # This half of the output (0 or 1) is activated, and multiplies the other. None means no gate.
    gate_half: int | None
    interleaved: bool = False  # The two halves are the even and the odd columns.
    clamped: ClampedSwiglu | None = None


@dataclass(frozen=True)
class ExpertGroups:
    """Group-limited routing first picks the best groups of experts, and then routes within them."""

    num_groups: int
    top_groups: int
    scored_experts: int  # A group's score is the sum of this many of its highest scores.


@dataclass(frozen=True, eq=False)
class MoEBranches:
    """These norms make the shared expert, router and experts separate branches, as in Gemma 4.

    The router and the experts then start from the residual stream, and not from the sublayer's
    normalized input.
    """

    shared_post_norm: Norm
    router_norm: Norm
    router_scales: Vector  # These multiply the router's normalized input, channel by channel.
    router_scale: float  # So does this.
    experts_pre_norm: Norm
    experts_post_norm: Norm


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
    groups: ExpertGroups | None = None
    expert_scales: Vector | None = None  # Each expert's weight is multiplied by its entry.
    branches: MoEBranches | None = None
