"""These are the causal convolution and the scan of linear attention, in Triton.

A program takes some channels of one sequence, or some columns of one head's state, and goes through
the sequence's tokens in order. The state stays in registers meanwhile. Everything is float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.model import reference
from worker.model.spec import CausalConv, LinearAttention, Recurrent
from worker.runners.backends.torch.recurrent import RecurrentMetadata

_CHANNEL_BLOCK = 256
_VALUE_BLOCK = 32
_L2_NORM_EPSILON = tl.constexpr(reference.L2_NORM_EPSILON)

# A run is one row of a table, with the fields of `RecurrentRun` as its columns.
_FIRST_ROW = tl.constexpr(0)
_NUM_TOKENS = tl.constexpr(1)
_STATE_SLOT = tl.constexpr(2)
_IS_FIRST = tl.constexpr(3)
_UPDATES_STATE = tl.constexpr(4)
_RUN_COLUMNS = tl.constexpr(5)


def recur(
    mixer: Recurrent, projected: Tensor, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    """Run a recurrent layer for all of a step's sequences at once, in two kernels."""
    with torch.cuda.device_of(states):
        inputs = reference.conv_inputs(mixer, projected).contiguous()
        convolved = _launch_convolution(mixer.conv, inputs, states, metadata.table)
        if isinstance(mixer, LinearAttention):
            return _launch_scan(mixer, convolved, projected, states, metadata.table)
        return convolved


def _launch_convolution(conv: CausalConv, inputs: Tensor, states: Tensor, runs: Tensor) -> Tensor:
    out = states.new_empty(inputs.shape)
    _convolve[len(runs), triton.cdiv(conv.num_channels, _CHANNEL_BLOCK)](
        inputs,
        conv.weight.values.contiguous(),
        conv.bias.values if conv.bias else None,
        states,
        runs,
        out,
        state_size=states.shape[1],
        num_channels=conv.num_channels,
        kernel_size=conv.kernel_size,
        silu=conv.silu,
        block=_CHANNEL_BLOCK,
    )
    return out


def _launch_scan(
    mixer: LinearAttention, convolved: Tensor, projected: Tensor, states: Tensor, runs: Tensor
) -> Tensor:
    decay, strength = reference.decay_and_strength(mixer, projected)
    out = states.new_empty(len(projected), mixer.out.in_features)
    _scan[len(runs), mixer.num_heads, triton.cdiv(mixer.value_dim, _VALUE_BLOCK)](
        convolved,
        decay.contiguous(),
        strength.contiguous(),
        mixer.skip.values if mixer.skip else None,
        states,
        runs,
        out,
        query_length=mixer.key_dim**-0.5,
        state_size=states.shape[1],
        matrices_offset=mixer.conv.state_size,
        num_channels=mixer.conv.num_channels,
        q_offset=mixer.q_offset,
        k_offset=mixer.k_offset,
        v_offset=mixer.v_offset,
        num_heads=mixer.num_heads,
        heads_per_key=mixer.num_heads // mixer.num_key_heads,
        key_dim=mixer.key_dim,
        value_dim=mixer.value_dim,
        is_delta_rule=mixer.is_delta_rule,
        key_block=triton.next_power_of_2(mixer.key_dim),
        value_block=_VALUE_BLOCK,
    )
    return out


@triton.jit
def _convolve(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_size: tl.constexpr,
    num_channels: tl.constexpr,
    kernel_size: tl.constexpr,
    silu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Convolve one block of channels of one run, and then keep its last inputs as the state."""
    run_ptr = runs_ptr + _RUN_COLUMNS * tl.program_id(0)
    num_tokens = tl.load(run_ptr + _NUM_TOKENS)
    channel = tl.program_id(1) * block + tl.arange(0, block)
    mask = channel < num_channels
    past_mask = channel < tl.where(tl.load(run_ptr + _IS_FIRST) == 0, num_channels, 0)
    run_offset = tl.load(run_ptr + _FIRST_ROW).to(tl.int64) * num_channels
    past_ptr = states_ptr + tl.load(run_ptr + _STATE_SLOT).to(tl.int64) * state_size
    # This is where the input of token 0 would lie, if the past inputs went on.
    past_end_ptr = past_ptr + (kernel_size - 1) * num_channels

    for token in range(num_tokens):
        total = tl.zeros([block], tl.float32)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + channel, mask=mask, other=0.0).to(tl.float32)
        for tap in tl.static_range(kernel_size):
            offset = (token + tap + 1 - kernel_size) * num_channels + channel
            x = _conv_input(inputs_ptr + run_offset, past_end_ptr, offset, mask, past_mask)
            weight = tl.load(weight_ptr + channel * kernel_size + tap, mask=mask, other=0.0)
            total += x * weight.to(tl.float32)
        if silu:
            total *= tl.sigmoid(total)
        tl.store(out_ptr + run_offset + token * num_channels + channel, total, mask=mask)

    if tl.load(run_ptr + _UPDATES_STATE) != 0:
        for past in tl.static_range(kernel_size - 1):
            offset = (num_tokens + past + 1 - kernel_size) * num_channels + channel
            x = _conv_input(inputs_ptr + run_offset, past_end_ptr, offset, mask, past_mask)
            tl.debug_barrier()  # No thread may still be reading the input that is overwritten.
            tl.store(past_ptr + past * num_channels + channel, x, mask=mask)


@triton.jit
def _conv_input(
    inputs_ptr: tl.tensor,
    past_end_ptr: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    past_mask: tl.tensor,
) -> tl.tensor:
    """Load one token's input. It comes from the state if its offset is negative."""
    new = tl.load(inputs_ptr + offset, mask=mask & (offset >= 0), other=0.0).to(tl.float32)
    return new + tl.load(past_end_ptr + offset, mask=past_mask & (offset < 0), other=0.0)


@triton.jit
def _scan(
    convolved_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    strength_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    states_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_length: tl.constexpr,
    state_size: tl.constexpr,
    matrices_offset: tl.constexpr,
    num_channels: tl.constexpr,
    q_offset: tl.constexpr,
    k_offset: tl.constexpr,
    v_offset: tl.constexpr,
    num_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    is_delta_rule: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """Run the recurrence of `LinearAttention` for one run, one head and one block of its values."""
    run_ptr = runs_ptr + _RUN_COLUMNS * tl.program_id(0)
    head = tl.program_id(1)
    key_index = tl.arange(0, key_block)
    value_index = tl.program_id(2) * value_block + tl.arange(0, value_block)
    key_mask = key_index < key_dim
    value_mask = value_index < value_dim
    key_channels = head // heads_per_key * key_dim + key_index
    value_channels = head * value_dim + value_index

    slot_ptr = states_ptr + tl.load(run_ptr + _STATE_SLOT).to(tl.int64) * state_size
    state_offsets = (head * key_dim + key_index)[:, None] * value_dim + value_index[None, :]
    state_ptr = slot_ptr + matrices_offset + state_offsets
    state_mask = key_mask[:, None] & value_mask[None, :]
    state = tl.zeros([key_block, value_block], tl.float32)
    if tl.load(run_ptr + _IS_FIRST) == 0:
        state = tl.load(state_ptr, mask=state_mask, other=0.0)

    first_row = tl.load(run_ptr + _FIRST_ROW).to(tl.int64)
    for token in range(tl.load(run_ptr + _NUM_TOKENS)):
        row = first_row + token
        row_ptr = convolved_ptr + row * num_channels
        query = tl.load(row_ptr + q_offset + key_channels, mask=key_mask, other=0.0)
        key = tl.load(row_ptr + k_offset + key_channels, mask=key_mask, other=0.0)
        value = tl.load(row_ptr + v_offset + value_channels, mask=value_mask, other=0.0)

        state *= tl.load(decay_ptr + row * num_heads + head)
        update = value
        if is_delta_rule:
            query *= query_length * tl.rsqrt(tl.sum(query * query, 0) + _L2_NORM_EPSILON)
            key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_NORM_EPSILON)
            update = value - tl.sum(state * key[:, None], 0)
        update = update * tl.load(strength_ptr + row * num_heads + head)
        state += key[:, None] * update[None, :]

        result = tl.sum(state * query[:, None], 0)
        if skip_ptr is not None:
            result += tl.load(skip_ptr + head).to(tl.float32) * value
        tl.store(out_ptr + row * num_heads * value_dim + value_channels, result, mask=value_mask)

    if tl.load(run_ptr + _UPDATES_STATE) != 0:
        tl.store(state_ptr, state, mask=state_mask)
