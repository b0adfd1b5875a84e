"""What the engine reports as it works."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class EngineStats:
    running: int
    waiting: int
    cache_usage: float
    step_seconds: float  # how long the current step has taken so far
    failure: str | None  # why no more work is accepted
    died: bool


@dataclass(frozen=True)
class RequestStats:
    """Of a sequence that ran to its end."""

    prompt_tokens: int
    generated_tokens: int
    queued_seconds: float
    prefill_seconds: float
    decode_seconds: float


class StatLogger:
    """Hears nothing by default. Its methods run on the engine thread, so they must be quick."""

    def started(self, queued_seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        """A sequence got its first place in the batch."""

    def token(self, seconds: float, first: bool) -> None:
        """A token came this long after the one before it, or after submission."""

    def drafted(self, tokens: int, accepted: int) -> None:
        """A step computed this many guesses, of which some were right."""

    def preempted(self) -> None:
        """A running sequence went back to the queue."""

    def finished(self, outcome: Outcome, life: RequestStats) -> None:
        """A sequence made its last token."""

    def ended(self, outcome: Outcome) -> None:
        """A sequence left the engine."""
