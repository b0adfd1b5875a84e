"""This module computes the rotary position embedding's (RoPE) angles, and ALiBi's slopes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.rope_regime import PositionSpan, RopeRegimes
from worker.sampling.params import FloatArray

_MAX_CACHED_LENGTHS = 256  # Dynamic NTK has other frequencies at every length.


class _Frequencies(NamedTuple):
    """These are what transformers calls `inv_freq` and `attention_scaling`."""

    inv_freq: FloatArray
    attention_scaling: float


@dataclass(frozen=True, eq=False)
class Rotary:
    """This is one RoPE configuration. Layers that rotate alike share one instance."""

    dim: int  # The first `dim` values of a head are rotated.
    interleaved: bool  # Pairs are neighbours, as in GPT-J, and not half of `dim` apart, as in NeoX.
    parameters: Mapping[str, object]  # These are transformers' `rope_parameters`.
    declared_context: int
    original_context: int | None = None  # Past this length, the frequencies depend on the length.
    _frequencies_by_length: dict[int, _Frequencies] = field(default_factory=dict)

    @property
    def is_dynamic(self) -> bool:
        """Return True for dynamic NTK scaling."""
        return self.parameters["rope_type"] == "dynamic"

    @cached_property
    def regimes(self) -> RopeRegimes:
        return RopeRegimes(self.original_context or None, self.is_dynamic)

    def angles(self, spans: Sequence[PositionSpan]) -> FloatArray:
        """Return a row for each position: its cosines, and then its sines.

        They are computed in float32, as the models compute them.
        """
        positions: list[int] = []
        for span in spans:
            positions.extend(range(span.start, span.end))
        inv_freq, attention_scaling = self._frequencies(0)
        if self.original_context:
            inv_freq = self._inv_freq_by_position(spans)
        angles = np.array(positions, np.float32)[:, None] * inv_freq
        first_row = 0
        for span in spans:
            rows = slice(first_row, first_row + span.end - span.start)
            first_row = rows.stop
            if span.rope_positions is not None:
                frequencies = np.broadcast_to(inv_freq, angles.shape)[rows]
                angles[rows] = span.rope_positions.astype(np.float32) * frequencies
        cos_sin: FloatArray = np.concatenate([np.cos(angles), np.sin(angles)], 1)
        return cos_sin * np.float32(attention_scaling)

    def prompt_angles(self, start: int, end: int) -> FloatArray:
        """Return the angles of the positions from `start` on, in a prompt of `end` tokens."""
        return self.angles([prompt_span(start, end)])

    def _inv_freq_by_position(self, spans: Sequence[PositionSpan]) -> FloatArray:
        rows = []
        for span in spans:
            for position in range(span.start, span.end):
                length = self.regimes.frequency_length(span, position)
                rows.append(self._frequencies(length).inv_freq)
        return np.stack(rows)

    def _frequencies(self, length: int) -> _Frequencies:
        """Return the frequencies at a length, where 0 stands for the original context."""
        cache = self._frequencies_by_length
        if length not in cache:
            if len(cache) > _MAX_CACHED_LENGTHS:
                cache.clear()
            inv_freq, attention_scaling = self._compute_frequencies(length)
            cache[length] = _Frequencies(inv_freq.float().numpy(), attention_scaling)
        return cache[length]

    def _compute_frequencies(self, length: int) -> tuple[Tensor, float]:
        rope_type = self.parameters["rope_type"]
        if rope_type == "default":
            theta = cast(float, self.parameters["rope_theta"])
            exponents = torch.arange(0, self.dim, 2).float() / self.dim
            return 1 / theta**exponents, 1.0
        config = PreTrainedConfig(head_dim=self.dim, hidden_size=self.dim, num_attention_heads=1)
        config.rope_parameters = dict(self.parameters)
        if self.is_dynamic:
            config.max_position_embeddings = self.original_context
        else:
            config.max_position_embeddings = self.declared_context
        result: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[rope_type](
            config, seq_len=length or None
        )
        return result


def prompt_span(start: int, end: int) -> PositionSpan:
    """Return the positions from `start` on, in a prompt of `end` tokens."""
    return PositionSpan(start, end, sequence_length=end, prompt_length=end)


def alibi_slopes(num_heads: int, max_bias: float) -> Tensor:
    """Return each head's slope.

    The slopes of a power of two of heads form a geometric series. Any further heads take every
    other slope of the series for the next power of two.
    """
    power = 2 ** int(math.log2(num_heads))
    exponents = [(head + 1) / power for head in range(power)]
    exponents += [(2 * head + 1) / (2 * power) for head in range(num_heads - power)]
    return torch.tensor([2 ** (-max_bias * exponent) for exponent in exponents])
