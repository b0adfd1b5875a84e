"""Rotary frequencies and ALiBi slopes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.kernels.library import Floats


@dataclass(frozen=True, eq=False)
class Rotary:
    dim: int
    interleaved: bool  # pairs are neighbours, rather than half a rotation apart
    parameters: Mapping[str, object]  # transformers' rope_parameters
    declared_context: int
    original_context: int | None = None  # past it, the frequencies depend on the length
    _tables: dict[int, tuple[Floats, float]] = field(default_factory=dict)

    @property
    def is_dynamic(self) -> bool:
        """Dynamic NTK: a key keeps the frequencies of the length at which it was made."""
        return self.parameters["rope_type"] == "dynamic"

    def angles(self, chunks: list[Chunk]) -> Floats:
        """Cosines, then sines, for each token of the chunks: float32, as the models have them."""
        positions = [p for chunk in chunks for p in range(chunk.start, chunk.end)]
        frequencies, magnitude = self._table(0)
        if self.original_context:
            lengths = [
                self._length(chunk, p) for chunk in chunks for p in range(chunk.start, chunk.end)
            ]
            frequencies = np.stack([self._table(length)[0] for length in lengths])
        angles = np.array(positions, np.float32)[:, None] * frequencies
        both: Floats = np.concatenate([np.cos(angles), np.sin(angles)], 1)
        return both * np.float32(magnitude)

    def prompt_angles(self, start: int, end: int) -> Floats:
        """Return the angles of the positions from `start` on, in a prompt of `end` tokens."""
        return self.angles([Chunk(Sequence([0] * end, prompt_length=end), start, end)])

    def _length(self, chunk: Chunk, position: int) -> int:
        """0 within the original context."""
        sequence, limit = chunk.sequence, self.original_context or 0
        if not self.is_dynamic:
            return (limit + 1) * (len(sequence.tokens) > limit)
        length = max(sequence.prompt_length or len(sequence.tokens), position + 1)
        return length * (length > limit)

    def _table(self, length: int) -> tuple[Floats, float]:
        if length not in self._tables:
            if len(self._tables) > 256:
                self._tables.clear()
            frequencies, magnitude = self._compute(length)
            self._tables[length] = frequencies.float().numpy(), magnitude
        return self._tables[length]

    def _compute(self, length: int) -> tuple[Tensor, float]:
        if (kind := self.parameters["rope_type"]) == "default":
            theta = cast(float, self.parameters["rope_theta"])
            return 1 / theta ** (torch.arange(0, self.dim, 2).float() / self.dim), 1.0
        config = PreTrainedConfig(head_dim=self.dim, hidden_size=self.dim, num_attention_heads=1)
        config.rope_parameters = dict(self.parameters)
        config.max_position_embeddings = (
            self.original_context if self.is_dynamic else self.declared_context
        )
        table: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length or None)
        return table


def alibi_slopes(heads: int, steepness: float) -> Tensor:
    """Heads beyond a power of two take every other slope of the next power's series."""
    power = 2 ** int(math.log2(heads))
    exponents = [(i + 1) / power for i in range(power)]
    exponents += [(2 * i + 1) / (2 * power) for i in range(heads - power)]
    return torch.tensor([2 ** (-steepness * exponent) for exponent in exponents])
