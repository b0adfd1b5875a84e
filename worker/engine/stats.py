"""The engine reports its statistics through these types."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class EngineStats:
    """This is the engine's state at one moment."""

    running: int
    waiting: int
    cache_usage: float  # Running sequences hold this share of the KV cache.
    step_seconds: float  # The current step has taken this long so far.
    failure: str | None  # If the engine accepts no more work, this says why.
    died: bool


@dataclass(frozen=True)
class RequestStats:
    """These are the totals of a sequence that ran to its end."""

    prompt_tokens: int
    generated_tokens: int
    queued_seconds: float
    prefill_seconds: float
    decode_seconds: float


class StatLogger:
    """This base class ignores everything. Its methods run on the engine thread: keep them quick."""

    def started(self, queued_seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        """Log that a sequence has been scheduled for the first time."""

    def token(self, seconds: float, first: bool) -> None:
        """Log a time to first token, or else an inter-token latency."""

    def drafted(self, tokens: int, accepted: int) -> None:
        """Log how many draft tokens of a sequence a step verified, and how many it accepted."""

    def preempted(self) -> None:
        """Log that a running sequence went back to the queue."""

    def finished(self, outcome: Outcome, stats: RequestStats, /) -> None:
        """Log that a sequence generated its last token."""

    def ended(self, outcome: Outcome) -> None:
        """Log that a sequence left the engine, for whatever reason."""
