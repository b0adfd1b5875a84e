"""An `EngineRequest` is a validated request for one sequence, with every default filled in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from worker.sampling.constraint import Constraint
from worker.sampling.params import SamplingParams, StopConditions
from worker.sequence import PlacedImage

# This turns token ids into text. Its second argument says whether to keep special tokens.
Decode = Callable[[list[int], bool], str]


class StopFinder(Protocol):
    """A stop finder looks for stop strings in a chat reply's answer, and not in its reasoning."""

    def feed(self, text: str) -> object:
        """Take the text of one token."""

    def finish(self, hit_token_limit: bool = False) -> object:
        """Take the end of the reply."""

    @property
    def matched(self) -> str | None:
        """Return the stop string that has ended the answer, if one has."""


@dataclass(frozen=True)
class EngineRequest:
    """An engine request is all that the engine needs to generate one sequence.

    The sequences of one client request share `sampling` and `stopping`, which may be large.
    """

    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stopping: StopConditions = field(default_factory=StopConditions)
    seed: int | None = None
    new_constraint: Callable[[], Constraint] | None = None
    new_stop_finder: Callable[[], StopFinder] | None = None
    logprobs: int | None = None  # Each token's log-probability comes with this many alternatives.
    score_prompt: bool = False  # The prompt's tokens get log-probabilities too.
    # A completion continues its prompt. A chat reply is a text of its own, with no leading space.
    continues_prompt: bool = True
    keep_special_tokens: bool = False
    cache_salt: bytes = b""  # Only requests with the same salt share cached prefixes.
    adapter: int = 0  # This is the index of the LoRA adapter, where 0 is the base model.
    adapter_lease: object = None  # An unloaded adapter keeps its weights while this object lives.
    images: tuple[PlacedImage, ...] = ()
    system_prompt_length: int = 0  # A model with recurrent layers keeps a snapshot after this.
    decode: Decode | None = None  # An adapter may bring its own tokenizer.
