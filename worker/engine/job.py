"""A validated request for one sequence, with every default filled in.

The jobs of one request share their `Sampling` and `Stopping`, which may be large.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import numpy.typing as npt

Logits = npt.NDArray[np.float32]
Ids = npt.NDArray[np.intp]
Decode = Callable[[list[int], bool], str]  # ids, and whether to keep special tokens
Mask = npt.NDArray[np.int32]  # bit i % 32 of word i // 32 is set if token i may come next


class Constraint:
    """Restricts a sequence's tokens, as a grammar does. This base class allows everything."""

    def allowed(self) -> Mask | None:
        """Return the tokens that may come next, or None for all. Valid until the next call."""
        return None

    def kept(self) -> Mask | None:
        """Return a mask if the next token must first be drawn from the unmasked logits.

        That token stands if it is in this mask. Otherwise it is redrawn from the `allowed` ones.
        """
        return None

    def forced(self) -> list[int]:
        """Return the text that must come next, in the tokens that are likely to spell it."""
        return []

    def advance(self, token_id: int, redrawn: bool = False) -> None:
        """Take the next token, which was `redrawn` if the first draw was not `kept`."""

    @property
    def tentative(self) -> bool:
        """True if the last token's text must be held back. A redrawn token discards such text."""
        return False

    @property
    def complete(self) -> bool:
        """True if nothing can follow."""
        return False


class StopFinder(Protocol):
    """Reads a reply's text, to find a stop string that counts only in some parts of it."""

    def feed(self, text: str) -> object:
        """Take the text of one token."""

    def finish(self, cut: bool = False) -> object:
        """Take the end of the reply, which was `cut` if it reached its limit."""

    @property
    def matched(self) -> str | None: ...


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

    @cached_property
    def bias(self) -> tuple[Ids, Logits]:
        bias = self.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)


@dataclass(frozen=True)
class Stopping:
    ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    min_tokens: int = 0
    kept: frozenset[str] = frozenset()  # the strings that stay in the text

    @cached_property
    def ban(self) -> tuple[Ids, Logits]:
        return np.fromiter(self.ids, np.intp), np.full(len(self.ids), -np.inf, np.float32)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stopping: Stopping = field(default_factory=Stopping)
    seed: int | None = None
    new_constraint: Callable[[], Constraint] | None = None
    new_stop_finder: Callable[[], StopFinder] | None = None
    logprobs: int | None = None  # alternatives to report with each token's score
    score_prompt: bool = False
    continues_prompt: bool = True  # a chat reply is a text of its own, with no leading space
    keep_special_tokens: bool = False
    cache_salt: bytes = b""  # only jobs with the same one share cached prefixes
    adapter: int = 0
    decode: Decode | None = None  # an adapter may bring its own tokenizer
