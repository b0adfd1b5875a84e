"""This module computes the recurrent mixers, for one sequence and one token after another.

A layer's state is one float32 vector. It starts with the convolution's past inputs, oldest first,
and the heads' matrices of linear attention follow those.
"""

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.reference.basics import Normalize, norm
from worker.model.spec import CausalConv, LinearAttention, Recurrent, ShortConv

L2_NORM_EPSILON = 1e-6


def conv_inputs(mixer: Recurrent, projected: Tensor) -> Tensor:
    """Return the convolution's input, given the concatenated outputs of the input projections."""
    if isinstance(mixer, ShortConv):
        input_gate, _, x = projected.chunk(3, 1)
        return input_gate * x
    return projected.index_select(1, mixer.conv_columns)


def recur(mixer: Recurrent, projected: Tensor, state: Tensor) -> Tensor:
    """Run the convolution and any scan over a sequence's next tokens, and update its state."""
    conv = mixer.conv
    past_inputs = state[: conv.state_size].view(-1, conv.num_channels)
    convolved = _convolve(conv, conv_inputs(mixer, projected).float(), past_inputs)
    if isinstance(mixer, ShortConv):
        return convolved
    matrices = state[conv.state_size :].view(mixer.num_heads, mixer.key_dim, mixer.value_dim)
    return _scan(mixer, convolved, projected, matrices)


def apply_gate(
    mixer: Recurrent, projected: Tensor, result: Tensor, normalize: Normalize = norm
) -> Tensor:
    """Turn the result of `recur` into the input of the output projection."""
    if isinstance(mixer, ShortConv):
        _, output_gate, _ = projected.chunk(3, 1)
        return output_gate * result.to(projected.dtype)
    gate = functional.silu(projected.index_select(1, mixer.gate_columns).float())
    if mixer.gate_before_norm:
        return normalize(mixer.norm, (result * gate).to(projected.dtype))
    return (normalize(mixer.norm, result.to(projected.dtype)) * gate).to(projected.dtype)


def decay_and_strength(mixer: LinearAttention, projected: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factor on the old state and that on the update, each as [tokens, heads]."""
    a = projected.index_select(1, mixer.a_columns).float()
    dt = functional.softplus(a + mixer.dt_bias.values.float())
    decay = torch.exp(-mixer.a_log.values.float().exp() * dt)
    if mixer.b_columns is None:
        return decay, dt
    return decay, projected.index_select(1, mixer.b_columns).float().sigmoid()


def _convolve(conv: CausalConv, x: Tensor, past_inputs: Tensor) -> Tensor:
    inputs = torch.cat([past_inputs, x])
    past_inputs.copy_(inputs[len(x) :])
    windows = inputs.unfold(0, conv.kernel_size, 1)
    output = (windows * conv.weight.values[:, 0].float()).sum(-1)
    if conv.bias is not None:
        output = output + conv.bias.values.float()
    return functional.silu(output) if conv.silu else output


def _scan(mixer: LinearAttention, convolved: Tensor, projected: Tensor, state: Tensor) -> Tensor:
    """Apply the recurrence in the docstring of `LinearAttention`, and return each token's `y`."""

    def by_head(offset: int) -> Tensor:
        selected = convolved.narrow(1, offset, mixer.num_key_heads * mixer.key_dim)
        heads = torch.unflatten(selected, 1, (mixer.num_key_heads, mixer.key_dim))
        return heads.repeat_interleave(mixer.num_heads // mixer.num_key_heads, 1)

    queries = by_head(mixer.q_offset)
    keys = by_head(mixer.k_offset)
    values = convolved.narrow(1, mixer.v_offset, mixer.out.in_features)
    values = torch.unflatten(values, 1, (mixer.num_heads, mixer.value_dim))
    if mixer.is_delta_rule:
        queries = _l2_normalize(queries) * mixer.key_dim**-0.5
        keys = _l2_normalize(keys)
    decay, strength = decay_and_strength(mixer, projected)

    outputs = []
    for token in range(len(values)):
        key = keys[token, :, None]
        update = values[token, :, None]
        state *= decay[token, :, None, None]
        if mixer.is_delta_rule:
            update = update - key @ state
        state += key.mT * (update * strength[token, :, None, None])
        outputs.append((queries[token, :, None] @ state)[:, 0])
    output = torch.stack(outputs)
    if mixer.skip is not None:
        output = output + mixer.skip.values.float()[:, None] * values
    return output.flatten(1)


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
