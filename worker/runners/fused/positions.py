"""Rotary frequencies and ALiBi slopes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.engine.step import Chunk
from worker.kernels.library import Floats


@dataclass(frozen=True)
class Rotary:
    frequencies: Floats  # [2, pairs]: within the original context, and past it
    adjacent: bool  # pairs are neighbours, rather than half a rotation apart
    magnitude: float = 1.0
    original_context: int | None = None

    @property
    def dim(self) -> int:
        return 2 * int(self.frequencies.shape[1])

    def angles(self, chunks: list[Chunk]) -> tuple[Floats, Floats]:
        """Cosines and sines for each token of the chunks, in float32 as the models have them."""
        limit = self.original_context or math.inf
        positions = [position for c in chunks for position in range(c.start, c.end)]
        long = [int(len(c.sequence.tokens) > limit) for c in chunks for _ in range(c.size)]
        angles = np.array(positions, np.float32)[:, None] * self.frequencies[long]
        magnitude = np.float32(self.magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude


def make_rotary(
    rope: dict[str, Any], dim: int, adjacent: bool, declared: int, original: int | None
) -> Rotary | None:
    """None for a kind of scaling that is not implemented."""
    powers = rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    kind, plain = rope["rope_type"], 1 / powers
    short = long = plain
    magnitude = 1.0
    if kind == "linear":
        short = long = plain / rope["factor"]
    elif kind == "llama3":
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        short = long = (1 - kept) * plain / rope["factor"] + kept * plain
    elif kind == "longrope" and original and "long_mscale" not in rope:
        short = 1 / (torch.tensor(rope["short_factor"]) * powers)
        long = 1 / (torch.tensor(rope["long_factor"]) * powers)
        stretch = max(rope.get("factor") or declared / original, 1)
        default = math.sqrt(1 + math.log(stretch) / math.log(original))
        magnitude = rope.get("attention_factor") or default
    elif kind not in ("default", "dynamic"):
        return None
    frequencies = torch.stack([short, long]).float().numpy()
    return Rotary(frequencies, adjacent, magnitude, original if kind == "longrope" else None)


def alibi_slopes(heads: int) -> Tensor:
    """Heads beyond a power of two take every other slope of the next power's series."""
    power = 2 ** int(math.log2(heads))
    exponents = [(i + 1) / power for i in range(power)]
    exponents += [(2 * i + 1) / (2 * power) for i in range(heads - power)]
    return torch.tensor([2 ** (-8 * exponent) for exponent in exponents])
