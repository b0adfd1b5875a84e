"""A validated request for one sequence, with every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt

Logits = npt.NDArray[np.float32]


class Constraint(Protocol):
    """Restricts a sequence's tokens, as a grammar does."""

    def restrict(self, logits: Logits) -> None:
        """Set the logits of tokens that may not come next to minus infinity."""

    def advance(self, token_id: int) -> None: ...

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    logprobs: int | None = None  # alternatives to report with each token's score
    score_prompt: bool = False
    continues_prompt: bool = True  # a chat reply is a text of its own, with no leading space
    keep_special_tokens: bool = False
