"""What goes with an order into the intake, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass

from worker.engine.job import Job
from worker.replies.pieces import Parser


@dataclass(frozen=True)
class Terms:
    """What a server adds to an order."""

    reply_tokens: int | None = None  # the most that it will hold at once, alternatives included
    streamed: bool = False
    proceed: Callable[[], None] = lambda: None  # raises if the client has left
    # Told the estimated seconds of each slow piece of work beforehand. It may raise to prevent it.
    charge: Callable[[float], None] = lambda seconds: None


@dataclass(frozen=True)
class Prepared:
    prompts: list[list[int]]
    jobs: list[Job]  # prompt by prompt
    new_parser: Callable[[], Parser]
