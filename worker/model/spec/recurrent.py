"""These parts of a decoder spec describe the mixers that keep a state of fixed size."""

from dataclasses import dataclass

from torch import Tensor

from worker.model.spec.weights import Norm, Projection, Vector


@dataclass(frozen=True, eq=False)
class CausalConv:
    """This is a depthwise causal convolution. Its state is the inputs of the last few tokens."""

    weight: Vector  # The shape is [channels, 1, kernel_size], and the last tap is the newest token.
    bias: Vector | None
    silu: bool  # A SiLU follows the convolution.

    @property
    def num_channels(self) -> int:
        return len(self.weight.values)

    @property
    def kernel_size(self) -> int:
        return self.weight.values.shape[-1]

    @property
    def state_size(self) -> int:
        return (self.kernel_size - 1) * self.num_channels


@dataclass(frozen=True, eq=False)
class ShortConv:
    """This is LFM2's gated short convolution, which computes `C * conv(B * x)`."""

    inputs: tuple[Projection, ...]  # Their concatenated output is B, C and x, in that order.
    conv: CausalConv
    out: Projection

    @property
    def state_size(self) -> int:
        """Return how many numbers the layer keeps for each sequence."""
        return self.conv.state_size


@dataclass(frozen=True, eq=False)
class LinearAttention:
    """This is the gated delta rule (Gated DeltaNet) or Mamba-2, which differ in only a few steps.

    A convolution gives the queries, keys and values, which Mamba calls C, B and x. Each head has a
    state S of the shape [key_dim, value_dim], and each token does this:

        dt = softplus(a + dt_bias)
        S = S * exp(-exp(a_log) * dt)
        S = S + outer(k, sigmoid(b) * (v - k @ S))    under the delta rule
        S = S + outer(k, dt * v)                      in Mamba-2
        y = q @ S + skip * v

    The delta rule first scales k to unit length, and q to the length `key_dim ** -0.5`. Finally
    `y` goes through an RMSNorm, and is multiplied by the SiLU of a gate.
    """

    inputs: tuple[Projection, ...]  # The outputs of these one to four projections are concatenated.
    conv: CausalConv
    out: Projection
    num_heads: int
    num_key_heads: int  # Neighboring heads share a query and a key. Mamba calls these groups.
    key_dim: int

    # These are indices into the projections' output.
    conv_columns: Tensor  # There is one for each channel of the convolution.
    gate_columns: Tensor  # There is one for each value. Those of one head are consecutive.
    a_columns: Tensor  # There is one for each head.
    b_columns: Tensor | None  # Only the delta rule has these, with one for each head.
    # The queries, the keys and the values start at these channels of the convolution.
    q_offset: int
    k_offset: int
    v_offset: int

    a_log: Vector
    dt_bias: Vector
    skip: Vector | None  # This is Mamba's D.
    norm: Norm
    gate_before_norm: bool

    @property
    def is_delta_rule(self) -> bool:
        return self.b_columns is not None

    @property
    def value_dim(self) -> int:
        return self.out.in_features // self.num_heads

    @property
    def state_size(self) -> int:
        """Return how many numbers the layer keeps for each sequence."""
        return self.conv.state_size + self.num_heads * self.key_dim * self.value_dim


Recurrent = ShortConv | LinearAttention
