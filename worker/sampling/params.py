"""These are the sampling and stopping parameters of one request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

FloatArray = npt.NDArray[np.float32]
Ids = npt.NDArray[np.intp]
Mask = npt.NDArray[np.int32]  # bit i % 32 of word i // 32 is set if token i may come next

# Prompt log-probabilities are computed this many positions at a time, to bound their memory.
SCORE_ROWS = 32


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def bias(self) -> tuple[Ids, FloatArray]:
        bias = self.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)


@dataclass(frozen=True)
class StopConditions:
    ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    min_tokens: int = 0
    kept: frozenset[str] = frozenset()  # the strings that stay in the text

    @cached_property
    def ban(self) -> tuple[Ids, FloatArray]:
        return np.fromiter(self.ids, np.intp), np.full(len(self.ids), -np.inf, np.float32)
