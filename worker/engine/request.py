"""A validated request for one sequence, with every default filled in.

The jobs of one request share their `SamplingParams` and `StopConditions`, which may be large.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from worker.sampling.constraint import Constraint
from worker.sampling.params import SamplingParams, StopConditions

Decode = Callable[[list[int], bool], str]  # ids, and whether to keep special tokens


class StopFinder(Protocol):
    """Reads a reply's text, to find a stop string that counts only in some parts of it."""

    def feed(self, text: str) -> object:
        """Take the text of one token."""

    def finish(self, cut: bool = False) -> object:
        """Take the end of the reply, which was `cut` if it reached its limit."""

    @property
    def matched(self) -> str | None: ...


@dataclass(frozen=True)
class EngineRequest:
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stopping: StopConditions = field(default_factory=StopConditions)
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
