"""The reader of a token stream receives these types."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Usage counts the tokens of one sequence.

    `cached_tokens` is the number of prompt tokens that came from the prefix cache.
    """

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A score holds a token's log-probability under the model.

    `top` has the most likely tokens at the same position, as `(token_id, logprob)` pairs.
    """

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """An event reports one generated token."""

    token_id: int
    # This is the text that became certain with the token. It is empty in the middle of a
    # character, or of what may turn out to be a stop string.
    text: str
    # Only the last event of a stream has a finish reason and usage.
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    score: TokenScore | None = None
    # If the prompt was scored, the first event has its scores. They start at its second token.
    prompt_scores: tuple[TokenScore, ...] | None = None
    # The token's own text starts at this character of the output, even if `text` is held back.
    offset: int = field(default=0, compare=False)
    # This is the stop string that ended the sequence, if one did.
    stop: str | None = field(default=None, compare=False)
