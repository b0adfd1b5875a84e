"""What a reader of a token stream receives."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one sequence. `cached_tokens` of the prompt were not computed again."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A token's log-probability under the model, and the likeliest `(id, logprob)` pairs."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One generated token.

    `text` is what became certain with it: empty in the middle of a character or of a possible
    stop string. The last event has `finish_reason` and `usage`. If the prompt was scored, the
    first has `prompt_scores`, which start at the prompt's second token. `offset` is where the
    token's own text starts in the output, in characters, whatever is held back.
    """

    token_id: int
    text: str
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    score: TokenScore | None = None
    prompt_scores: tuple[TokenScore, ...] | None = None
    offset: int = field(default=0, compare=False)
    stop: str | None = field(default=None, compare=False)  # the string that ended it
