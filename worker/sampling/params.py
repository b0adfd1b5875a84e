"""These are the sampling and stopping parameters of one request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

FloatArray = npt.NDArray[np.float32]
IdArray = npt.NDArray[np.intp]
# Bit i % 32 of word i // 32 is set if token i may come next.
TokenMask = npt.NDArray[np.int32]

# Prompt log-probabilities are computed this many positions at a time, to bound their memory.
PROMPT_LOGPROBS_ROWS = 32


@dataclass(frozen=True)
class SamplingParams:
    """The fields mean what they do in vLLM. A temperature of 0 is greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def bias(self) -> tuple[IdArray, FloatArray]:
        """Return `logit_bias` as an array of token ids and an array of values."""
        token_ids = np.fromiter(self.logit_bias, np.intp)
        return token_ids, np.fromiter(self.logit_bias.values(), np.float32)


@dataclass(frozen=True)
class StopConditions:
    """A sequence stops at one of these token ids or strings, once it has `min_tokens` tokens."""

    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    min_tokens: int = 0
    strings_to_keep: frozenset[str] = frozenset()  # These stop strings stay in the output.

    @cached_property
    def stop_token_bias(self) -> tuple[IdArray, FloatArray]:
        """Return the logit bias that rules out every stop token."""
        return np.fromiter(self.token_ids, np.intp), np.full(
            len(self.token_ids), -np.inf, np.float32
        )
