"""The recurrent reader finds a short convolution, a gated delta rule or a Mamba-2 layer.

A recurrence cannot be inferred from noise. So this reader lists each known form that the sizes of
the module's weights allow, and keeps the one that gives the recorded result.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worker.model import reference
from worker.model.spec import (
    CausalConv,
    LinearAttention,
    Norm,
    Projection,
    Recurrent,
    ShortConv,
    Vector,
)
from worker.model.tracing.fitting import best_candidate, relative_error
from worker.model.tracing.trace import LinearCall


@dataclass(frozen=True)
class RecurrentCalls:
    """These are the recorded calls and the small weights of one recurrent module."""

    inputs: list[LinearCall]
    norms: list[Norm]
    out: LinearCall
    conv: CausalConv
    vectors: list[Vector]

    def error(self, candidate: Recurrent) -> float:
        """Return how far the candidate's result is from the output projection's recorded input."""
        projected = torch.cat([call.output for call in self.inputs], 1)
        result = reference.recur(candidate, projected, torch.zeros(candidate.state_size))
        return relative_error(self.out.input, reference.apply_gate(candidate, projected, result))


class _Columns(NamedTuple):
    """These are the fields of `LinearAttention` that say where its inputs lie."""

    conv_columns: Tensor
    gate_columns: Tensor
    a_columns: Tensor
    b_columns: Tensor | None
    q_offset: int
    k_offset: int
    v_offset: int


def find_conv(module_name: str, module: nn.Module) -> CausalConv | None:
    """Return the module's convolution, if it has exactly one and that is depthwise."""
    convs = {name: child for name, child in module.named_children() if isinstance(child, nn.Conv1d)}
    if len(convs) != 1:
        return None
    [(name, conv)] = convs.items()
    if conv.weight.shape[1] != 1:
        return None
    weight = Vector(f"{module_name}.{name}.weight", conv.weight)
    bias = None if conv.bias is None else Vector(f"{module_name}.{name}.bias", conv.bias)
    return CausalConv(weight, bias, silu=False)


class RecurrentReader:
    """One recurrent reader reads all of a model's layers, and first tries what fit the last one."""

    def __init__(self) -> None:
        self._previous_index = 0

    def read(self, calls: RecurrentCalls) -> Recurrent:
        """Return the mixer that explains the calls, or decline the model."""
        candidates = list(_candidates(calls))
        likeliest = candidates[self._previous_index : self._previous_index + 1]
        subject = f"the recurrence before {calls.out.projection.name}"
        mixer = best_candidate([*likeliest, *candidates], calls.error, subject)
        self._previous_index = candidates.index(mixer)
        return mixer


def _candidates(calls: RecurrentCalls) -> Iterator[Recurrent]:
    inputs = tuple(call.projection for call in calls.inputs)
    out = calls.out.projection
    input_size = sum(projection.out_features for projection in inputs)
    conv = calls.conv
    if not calls.norms and input_size == 3 * conv.num_channels == 3 * out.in_features:
        yield ShortConv(inputs, conv, out)
    if len(calls.norms) == 1 and len(calls.vectors) in (2, 3):
        yield from _linear_attentions(calls, inputs, input_size)


def _linear_attentions(
    calls: RecurrentCalls, inputs: tuple[Projection, ...], input_size: int
) -> Iterator[LinearAttention]:
    conv = CausalConv(calls.conv.weight, calls.conv.bias, silu=True)
    num_heads = len(calls.vectors[0].values)
    value_size = calls.out.projection.in_features
    key_size, remainder = divmod(conv.num_channels - value_size, 2)
    has_one_per_head = all(len(vector.values) == num_heads for vector in calls.vectors)
    if remainder or key_size <= 0 or value_size % num_heads or not has_one_per_head:
        return
    # Beside the convolution's channels and the gate, each head has `a`, and perhaps `b`.
    per_head_size = input_size - conv.num_channels - value_size

    for num_key_heads in range(num_heads, 0, -1):
        if num_heads % num_key_heads or key_size % num_key_heads:
            continue
        layouts = []
        if per_head_size == num_heads:
            layouts = [_mamba_columns(key_size, value_size, num_heads)]
        elif per_head_size == 2 * num_heads:
            layouts = [
                _delta_rule_columns(key_size, value_size, num_heads, num_blocks)
                for num_blocks in dict.fromkeys((1, num_key_heads))
            ]
        for columns, vectors in itertools.product(layouts, itertools.permutations(calls.vectors)):
            yield LinearAttention(
                inputs=inputs,
                conv=conv,
                out=calls.out.projection,
                num_heads=num_heads,
                num_key_heads=num_key_heads,
                key_dim=key_size // num_key_heads,
                **columns._asdict(),
                a_log=vectors[0],
                dt_bias=vectors[1],
                skip=vectors[2] if len(vectors) > 2 else None,
                norm=calls.norms[0],
                gate_before_norm=columns.b_columns is None,
            )


def _mamba_columns(key_size: int, value_size: int, num_heads: int) -> _Columns:
    """Return the layout `gate, x, B, C, dt`."""
    sizes = [value_size, value_size + 2 * key_size, num_heads]
    gate, conv, dt = torch.arange(sum(sizes)).split(sizes)
    return _Columns(
        conv, gate, dt, None, q_offset=value_size + key_size, k_offset=value_size, v_offset=0
    )


def _delta_rule_columns(
    key_size: int, value_size: int, num_heads: int, num_blocks: int
) -> _Columns:
    """Return the layout `q, k, v, gate` and then `b, a`.

    Each of those two is repeated in `num_blocks` blocks. Qwen3-Next has one for each key head.
    """

    def split_blocks(first: int, sizes: list[int]) -> list[Tensor]:
        blocks = torch.arange(first, first + sum(sizes)).view(num_blocks, -1)
        return [part.flatten() for part in blocks.split([size // num_blocks for size in sizes], 1)]

    queries, keys, values, gate = split_blocks(0, [key_size, key_size, value_size, value_size])
    b, a = split_blocks(2 * (key_size + value_size), [num_heads, num_heads])
    conv = torch.cat([queries, keys, values])
    return _Columns(conv, gate, a, b, q_offset=0, k_offset=key_size, v_offset=2 * key_size)
